"""How our own speed differs between two runs of the benchmarks."""

import statistics
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from .peers import PEERS
from .report import Row, table
from .shapes import Shape

# These say what a row timed, so they pair it with a row of the other run.
_ROW_LABELS = (
    "name",
    "training",
    "model",
    "sizes",
    "requests",
    "queries",
    "keys",
    *(field.name for field in fields(Shape)),
)
# Rows without a table of contenders hold our time under one of these.
_TIMES = ("ours", "window", "switched", "sageattn")


def table_of_changes(earlier: dict[str, Any], later: dict[str, Any]) -> str:
    """Give the later run's speed-up for each table that both runs have. Rows that only one has are left out."""
    if earlier["machine"] != later["machine"]:
        raise ValueError(f"the runs are from different machines: {earlier['machine']} and {later['machine']}")
    earlier_tables, lines = dict(_tables(earlier)), []
    for name, speeds in _tables(later):
        before = earlier_tables.get(name, {})
        if ratios := {row: speed / before[row] for row, speed in speeds.items() if row in before}:
            worst = min(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values())
            lines.append([name, str(len(ratios)), f"{mean:.3f}", f"{ratios[worst]:.3f}", worst])
    if not lines:
        raise ValueError("the runs have no row in common")
    return table(["Table", "Timings", "Speed-up", "At worst", "Where"], lines)


def _tables(results: Any, name: str = "") -> Iterator[tuple[str, dict[str, float]]]:
    """Find each list of rows, and give our speeds in it by row and contender."""
    if isinstance(results, list) and all(isinstance(row, dict) for row in results):
        yield name, {f"{own}: {_label(row)}": speed for row in results for own, speed in _our_speeds(row).items()}
    elif name == "quantized bandwidths":
        yield name, results
    elif name == "host new_lengths_us":
        yield name, {lengths: 1 / time for lengths, time in results.items()}
    elif isinstance(results, (dict, list)):
        for key, part in results.items() if isinstance(results, dict) else zip(("forward", "backward"), results):
            yield from _tables(part, f"{name} {key}".lstrip())


def _label(row: Row) -> str:
    return ", ".join(f"{key}={row[key]}" for key in _ROW_LABELS if isinstance(row.get(key), (str, int, list)))


def _our_speeds(row: Row) -> dict[str, float]:
    if isinstance(row.get("tflops"), dict):
        speeds = row["tflops"]
    else:
        times = row.get("us") or {key: row[key] for key in _TIMES if key in row}
        speeds = {name: 1 / time for name, time in times.items()}
    return {name: speed for name, speed in speeds.items() if name not in PEERS}
