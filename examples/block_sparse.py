"""Block-sparse attention on the activations of DINOv2 for a large image: the time that it saves, and its error.

Run `python examples/block_sparse.py` after `make build`. Only a GPU's times mean anything.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from kernels import get_kernel
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor
from transformers import AttentionInterface, AutoModel

os.environ.setdefault("LOCAL_KERNELS", f"org/attention={Path(__file__).parent.parent / 'build'}")
lib = get_kernel("org/attention", version=1)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATCH_PIXELS = 14
# A block's mean stands for its tokens only if they are alike, so each block is made a rectangle of the image.
BLOCK_HEIGHT, BLOCK_WIDTH = 8, 16
BLOCK = BLOCK_HEIGHT * BLOCK_WIDTH


@torch.no_grad()
def activations(model: str, patches: int) -> list[list[Tensor]]:
    """Return each layer's Q, K and V as (B, S, H, D), without the class token, and with the patches in blocks."""
    grid = torch.arange(patches**2, device=DEVICE).view(-1, BLOCK_HEIGHT, patches // BLOCK_WIDTH, BLOCK_WIDTH)
    order, layers = 1 + grid.transpose(1, 2).flatten(), []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        inputs = [x.transpose(1, 2) for x in (q, k, v)]
        layers.append([x[:, order].bfloat16() for x in inputs])
        return lib.attention(*inputs), None

    photograph = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((patches * PATCH_PIXELS,) * 2)
    pixels = torch.from_numpy(np.array(photograph)).permute(2, 0, 1)[None].to(DEVICE) / 255
    AttentionInterface.register("record", record)
    AutoModel.from_pretrained(model, attn_implementation="record", dtype=torch.float32).to(DEVICE)(
        (pixels - 0.45) / 0.225
    )
    return layers


def timed(calls: Sequence[Callable[[], Any]]) -> tuple[list[Any], float]:
    """Return the results, and the milliseconds of all calls once they are warm."""
    for _ in range(3 if DEVICE == "cuda" else 1):
        torch.get_device_module(DEVICE).synchronize()
        start, results = time.perf_counter(), [call() for call in calls]
        torch.get_device_module(DEVICE).synchronize()
    return results, 1e3 * (time.perf_counter() - start)


def choose_mask(q: Tensor, k: Tensor, keep: float) -> Any:
    return lib.prepare_mask(lib.select_blocks(q, k, BLOCK, keep=keep), block_size=BLOCK)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--patches", type=int, default=192 if DEVICE == "cuda" else 32, help="along a side, in 16s")
    arguments = parser.parse_args()
    layers = activations(arguments.model, arguments.patches)
    exact, dense_time = timed([partial(lib.attention, *x) for x in layers])
    print(f"{len(layers)} layers of {arguments.patches**2} tokens take {dense_time:.1f} ms with all blocks")
    for keep in (1 / 2, 1 / 4):
        masks, choosing_time = timed([partial(choose_mask, q, k, keep) for q, k, _ in layers])
        print(f"Keeping {keep:.0%} of the blocks; choosing and preparing them takes {choosing_time:.1f} ms")
        for name, calls in (
            ("attention", [partial(lib.attention, *x, mask=mask) for x, mask in zip(layers, masks)]),
            ("sageattn", [partial(lib.sageattn, *x, "NHD", attn_mask=mask) for x, mask in zip(layers, masks)]),
        ):
            results, own_time = timed(calls)
            errors = [((x - y).float().norm() / y.float().norm()).item() for x, y in zip(results, exact)]
            print(f"  {name:9} {own_time:6.1f} ms, error {statistics.median(errors):.3f}, at worst {max(errors):.3f}")


if __name__ == "__main__":
    main()
