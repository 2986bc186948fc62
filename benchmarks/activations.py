"""The error of quantized attention inside pretrained models: `python -m benchmarks.activations`.

It runs on the CPU, which follows a Hopper GPU's recipe and guard, and quantizes at any length.
"""

import statistics
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM, AutoTokenizer

from builder.local import load_build

from .report import table

TEXT_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 8192,
    "EleutherAI/pythia-70m": 2048,
    "openai-community/gpt2": 1024,
}
IMAGE_MODEL, PATCHES, PATCH_PIXELS = "facebook/dinov2-small", 90, 14
COLUMNS = ["Model", "Tokens", "Heads quantized", "Worst layer", "Worst head", "Worst layer, unguarded", "End to end"]

# Takes bfloat16 Q, K and V, `causal` and the scale.
Attend = Callable[[Tensor, Tensor, Tensor, bool, float], Tensor]


class Layer(NamedTuple):
    """Errors are relative L2."""

    share: float
    error: float
    worst_head: float
    unguarded: float


def exact(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    return scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal, scale=scale, enable_gqa=True)


def compared(
    lib: ModuleType, layers: list[Layer], q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
) -> Tensor:
    """Exact attention, which notes how the quantized functions do on its inputs."""
    expected = exact(q, k, v, causal, scale)
    out, quantized = lib.sageattn(q, k, v, is_causal=causal, sm_scale=scale, return_quantized=True)
    unguarded = lib.sageattn_qk_int8_pv_fp8_cuda_sm90(q, k, v, is_causal=causal, sm_scale=scale)
    worst_head = max(map(_error, out[0], expected[0]))
    layers.append(
        Layer(quantized.float().mean().item(), _error(out, expected), worst_head, _error(unguarded, expected))
    )
    return expected


def _error(found: Tensor, expected: Tensor) -> float:
    error: float = ((found - expected).norm() / expected.norm()).item()
    return error


@torch.no_grad()
def _run(attend: Attend, auto: Any, name: str, **inputs: Any) -> Any:
    def function(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: object, **options: Any) -> tuple[Tensor, None]:
        out = attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), module.is_causal, options["scaling"])
        return out.float().transpose(1, 2).contiguous(), None

    AttentionInterface.register("probe", function)
    return auto.from_pretrained(name, attn_implementation="probe", dtype=torch.float32).eval()(**inputs)


def _both_ways(lib: ModuleType, auto: Any, name: str, **inputs: Any) -> tuple[list[str], Any, Any]:
    """The layers' figures, and the model's results with exact attention and with `sageattn`."""
    layers: list[Layer] = []
    before = _run(partial(compared, lib, layers), auto, name, **inputs)
    after = _run(lambda q, k, v, causal, scale: lib.sageattn(q, k, v, "HND", causal, scale), auto, name, **inputs)
    shares, *errors = zip(*layers)
    return [f"{statistics.mean(shares):.0%}", *(f"{max(x):.3f}" for x in errors)], before, after


def text_row(lib: ModuleType, name: str, length: int) -> list[str]:
    """The text is Python's language reference, as `help` shows it."""
    text = " ".join(topics["specialnames"].split())
    tokens = AutoTokenizer.from_pretrained(name)(
        text, truncation=True, max_length=length, return_tensors="pt"
    ).input_ids
    figures, before, after = _both_ways(lib, AutoModelForCausalLM, name, input_ids=tokens, labels=tokens)
    return [name, str(tokens.shape[1]), *figures, f"perplexity {before.loss.exp():.3f} to {after.loss.exp():.3f}"]


def image_row(lib: ModuleType) -> list[str]:
    """The image is matplotlib's sample photograph, enlarged."""
    photograph = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((PATCHES * PATCH_PIXELS,) * 2)
    pixels = torch.from_numpy(np.array(photograph)).permute(2, 0, 1)[None] / 255
    figures, before, after = _both_ways(lib, AutoModel, IMAGE_MODEL, pixel_values=(pixels - 0.45) / 0.225)
    change = _error(after.last_hidden_state, before.last_hidden_state)
    return [IMAGE_MODEL, str(1 + PATCHES**2), *figures, f"features change by {change:.3f}"]


def main() -> None:
    lib = load_build()
    print(table(COLUMNS, [*(text_row(lib, *model) for model in TEXT_MODELS.items()), image_row(lib)]))


if __name__ == "__main__":
    main()
