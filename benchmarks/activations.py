"""The error of quantized attention on Q, K and V of pretrained models: `python -m benchmarks.activations`."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, scaled_dot_product_attention

from builder.local import load_build
from builder.manifest import ROOT

from .report import table

TEXT_MODEL, IMAGE_MODEL = "openai-community/gpt2", "google/vit-base-patch16-224"
FUNCTIONS = ("sageattn_qk_int8_pv_fp16_cuda", "sageattn_qk_int8_pv_fp8_cuda", "sageattn_qk_int8_pv_fp8_cuda_sm90")
# Keeping every third head of each layer makes the file small enough to move.
HEAD_STEP = 3

Layers = list[tuple[Tensor, ...]]


def capture() -> dict[str, Layers]:
    """GPT-2 reads 1024 tokens of the Apache licence, and ViT sees matplotlib's sample photograph."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    layers: Layers = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
        heads = slice(len(layers) % HEAD_STEP, None, HEAD_STEP)
        layers.append(tuple(x[:, heads].to(torch.bfloat16).contiguous() for x in (q, k, v)))
        return scaled_dot_product_attention(q, k, v, is_causal=module.is_causal).transpose(1, 2).contiguous(), None

    AttentionInterface.register("record", record)
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(TEXT_MODEL)(text, truncation=True, max_length=1024, return_tensors="pt")
    photograph = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((224, 224))
    pixels = torch.from_numpy(np.array(photograph)).permute(2, 0, 1)[None] / 127.5 - 1

    captured = {}
    for name, inputs in ((TEXT_MODEL, tokens["input_ids"]), (IMAGE_MODEL, pixels)):
        with torch.no_grad():
            AutoModel.from_pretrained(name, attn_implementation="record").eval()(inputs)
        captured[name] = layers.copy()
        layers.clear()
    return captured


def report(captured: dict[str, Layers], device: str) -> str:
    lib, rows = load_build(), []
    for model, layers in captured.items():
        for name in FUNCTIONS:
            cosines, errors = [], []
            for layer in layers:
                q, k, v = (x.to(device) for x in layer)
                causal = model == TEXT_MODEL
                exact = scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal).flatten()
                out = getattr(lib, name)(q, k, v, is_causal=causal).double().flatten()
                cosines.append(cosine_similarity(out, exact, dim=0).item())
                errors.append(((out - exact).abs().sum() / exact.abs().sum()).item())
            cosine = f"{statistics.mean(cosines):.5f} ({min(cosines):.5f})"
            rows.append([model, f"`{name}`", cosine, f"{statistics.mean(errors):.4f} ({max(errors):.4f})"])
    return table(["Model", "Function", "Cosine (worst layer)", "Relative L1 (worst layer)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.activations", description=__doc__)
    parser.add_argument("--cache", type=Path, help="read the activations from this file, or else save them there")
    cache = parser.parse_args().cache
    captured = torch.load(cache) if cache and cache.exists() else capture()
    if cache and not cache.exists():
        torch.save(captured, cache)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}:\n\n{report(captured, device)}")


if __name__ == "__main__":
    main()
