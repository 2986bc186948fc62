"""A run's one table: how much faster each kind of job is than with the best peer that was timed."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .peers import BASELINE, FLASHINFER, FLASHMLA, SAGE
from .report import Row, table

_FLASH = (BASELINE, "FA2", "FA3", "FA4")
_SHOWN = {"sdpa": "torch's SDPA", "flex": "FlexAttention", "efficient": "torch's SDPA", "matmuls": "two matmuls"}


class Job(NamedTuple):
    name: str
    path: tuple[str | int, ...]  # to its rows in the results
    peers: tuple[str, ...]
    ours: str = "ours"
    wanted: Callable[[Row], bool] = lambda row: True


class Gain(NamedTuple):
    name: str
    peers: str  # those that were the fastest in some row
    ratios: list[float]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)


def _is_training(row: Row) -> bool:
    return bool(row["training"])


def _is_forward(row: Row) -> bool:
    return not row["training"]


JOBS = (
    Job("Whole models of transformers", ("model",), ("sdpa",), wanted=lambda row: not row["new_lengths"]),
    Job("A step of a diffusion model", ("diffusion",), ("sdpa",)),
    Job("Everyday calls, forward", ("everyday",), ("sdpa",), wanted=_is_forward),
    Job("Everyday calls, training", ("everyday",), ("sdpa",), wanted=_is_training),
    Job("Random calls, forward", ("sweep",), ("sdpa",), wanted=_is_forward),
    Job("Random calls, training", ("sweep",), ("sdpa",), wanted=_is_training),
    Job("Host time of a short call", ("host", "calls"), ("sdpa",)),
    Job("Forward, on the grid", ("exact", "grid"), _FLASH),
    Job("Forward, on models' shapes", ("shapes", 0), _FLASH),
    Job("Backward, on the grid", ("backward", "grid"), _FLASH),
    Job("Backward, on models' shapes", ("shapes", 1), _FLASH),
    Job("Training on uneven batches", ("varlen_training",), _FLASH),
    Job("Masks", ("options", "masks"), (BASELINE,)),
    Job("Block-sparse, forward", ("blocks",), ("flex",), wanted=_is_forward),
    Job("Block-sparse, training", ("blocks",), ("flex",), wanted=_is_training),
    Job("float32", ("options", "float32"), ("efficient", "matmuls")),
    Job("Decode, with Llama's heads", ("serving", "decode"), (BASELINE,), "attention"),
    Job("Decode, on other shapes", ("serving", "decode_others"), (BASELINE,), "attention"),
    Job("Decode from an FP8 cache", ("fp8", "decode"), (BASELINE,), "kvcache"),
    Job("Q, K and V in FP8", ("fp8", "grid"), ("FA3",)),
    Job("Quantized, on the grid", ("quantized", "grid"), (SAGE,), "FP8"),
    Job("Quantized, on models' shapes", ("quantized", "models"), (SAGE,), "FP8"),
    Job("MLA, 38 prefill workloads", ("mla", "workloads"), (FLASHINFER,)),
    Job("MLA, large batches", ("mla", "serving"), (FLASHINFER,)),
    Job("MLA decode", ("topk", "decode"), (FLASHMLA,)),
    Job("Top-k prefill", ("topk", "prefill"), (FLASHMLA,)),
    Job("Top-k decode from an FP8 cache", ("topk", "sparse_decode"), (FLASHMLA,)),
)


def gains(results: dict[str, Any]) -> Iterator[Gain]:
    """A job is left out if its suite did not run, or none of its peers did."""
    for job in (x for x in JOBS if x.path[0] in results):
        rows: Any = results
        for step in job.path:
            rows = rows[step]
        speeds = [x for x in map(_speeds, filter(job.wanted, rows)) if x.keys() & job.peers]
        fastest = [max(x.keys() & job.peers, key=x.__getitem__) for x in speeds]
        if speeds:
            peers = ", ".join(_SHOWN.get(name, name) for name in job.peers if name in fastest)
            yield Gain(job.name, peers, [x[job.ours] / x[peer] for x, peer in zip(speeds, fastest)])


def table_of_gains(results: dict[str, Any]) -> str:
    lines = [
        [x.name, x.peers, *(f"{ratio:.2f}" for ratio in (x.mean, min(x.ratios), max(x.ratios)))] for x in gains(results)
    ]
    return table(["Job", "Fastest peer", "Our speed over it", "At worst", "At best"], lines)


def _speeds(row: Row) -> dict[str, float]:
    if isinstance(row.get("tflops"), dict):
        return dict(row["tflops"])
    times = row.get("us") or {name: row[name] for name in ("ours", BASELINE, *_SHOWN) if name in row}
    return {name: 1 / time for name, time in times.items()}
