"""Throughput of the forward pass."""

import math
import statistics
from dataclasses import asdict, dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench

from .peers import BASELINE, Contender, available_peers, recorded_ratios

ROUNDS = 3
TOKENS = 32768
HIDDEN_SIZE = 2048


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool

    @property
    def operations(self) -> float:
        pairs = self.batch * self.heads * self.length**2 / (2 if self.causal else 1)
        return 2 * pairs * (self.head_dim + self.value_dim)

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        randn = partial(torch.randn, self.batch, self.length, device="cuda", dtype=torch.bfloat16)
        return (
            randn(self.heads, self.head_dim),
            randn(self.kv_heads, self.head_dim),
            randn(self.kv_heads, self.value_dim),
        )


GRID = [
    Shape(TOKENS // length, length, HIDDEN_SIZE // dim, HIDDEN_SIZE // dim, dim, dim, causal)
    for dim in (64, 128, 256)
    for causal in (False, True)
    for length in (1024, 4096, 16384)
]

# The other native head sizes, grouped heads, small batches, and lengths that are no multiple of a tile.
OFF_GRID = [
    Shape(8, 4096, 16, 16, 96, 96, True),
    Shape(8, 4096, 16, 16, 192, 192, False),
    Shape(2, 4096, 64, 64, 192, 128, True),
    Shape(1, 1000, 32, 8, 128, 128, True),
    Shape(1, 7000, 32, 8, 128, 128, True),
    Shape(1, 4608, 24, 24, 128, 128, False),
    Shape(8, 1500, 20, 20, 64, 64, False),
    Shape(128, 197, 12, 12, 64, 64, False),
]


def measure(lib: ModuleType, shape: Shape) -> dict[str, Any]:
    """One row: each contender's TFLOP/s, and the names of those that were carried over and not timed."""
    contenders = {"ours": Contender(lambda q, k, v, causal: lib.attention(q, k, v, causal=causal))}
    contenders |= available_peers()
    if shape.head_dim != shape.value_dim:
        del contenders["FA2"]
    q, k, v = shape.inputs()
    calls = {name: partial(contender.attend, q, k, v, shape.causal) for name, contender in contenders.items()}
    for name, call in calls.items():
        with contenders[name].setting():
            _check(name, call(), q, k, v, shape.causal)

    names = list(calls)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(ROUNDS):
        # The card throttles on power, so whoever runs first has an edge: rotate.
        for name in names[turn:] + names[:turn]:
            with contenders[name].setting():
                times[name].append(do_bench(calls[name], return_mode="median"))
    tflops = {name: shape.operations / statistics.median(times[name]) / 1e9 for name in names}

    comparable = shape in GRID and "H100" in torch.cuda.get_device_name()
    ratios = recorded_ratios(shape.head_dim, shape.causal, shape.length) if comparable else {}
    carried = {name: ratio * tflops[BASELINE] for name, ratio in ratios.items() if name not in tflops}
    return {**asdict(shape), "tflops": tflops | carried, "carried": list(carried)}


def _check(name: str, out: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> None:
    """Sampled rows of the first and the last head, against float64."""
    length = q.shape[1]
    rows = torch.linspace(0, length - 1, 256, device=q.device).long()
    for end in (0, -1):
        scores = q[end, rows, end].double() @ k[end, :, end].double().T / math.sqrt(q.shape[3])
        if causal:
            scores.masked_fill_(torch.arange(length, device=q.device) > rows[:, None], -math.inf)
        exact = scores.softmax(-1) @ v[end, :, end].double()
        error = ((out[end, rows, end] - exact).norm(dim=1) / exact.norm(dim=1)).max().item()
        if not error < torch.finfo(out.dtype).eps:
            raise RuntimeError(f"{name} is wrong on Q {tuple(q.shape)}: a row's relative error is {error:.2e}")
