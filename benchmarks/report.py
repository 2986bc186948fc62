"""Results as Markdown tables and a plot."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .peers import BASELINE

Row = dict[str, Any]

_COLOURS = {"ours": "#d9480f", "cuDNN": "#2b8a3e", "FA2": "#adb5bd", "FA3": "#1971c2", "FA4": "#74c0fc"}
_OVERHEADS = {
    "host_us": "Host time of a tiny call | {:.1f} µs",
    "host_with_autograd_us": "The same when an input requires gradients | {:.1f} µs",
    "host_sdpa_us": "Host time of `scaled_dot_product_attention` | {:.1f} µs",
    "load_and_first_call_s": "`get_kernel` and the first call | {:.2f} s",
    "scratch_bytes": "Memory beyond the output and lse, at 65536 tokens | {:.0f} bytes",
}


def tables(results: dict[str, Any]) -> str:
    overheads = [f"| {line.format(results['overheads'][key])} |" for key, line in _OVERHEADS.items()]
    parts = [
        "{gpu}, torch {torch}, cuDNN {cudnn}. TFLOP/s; * marks a figure carried over by its ratio to cuDNN.".format(
            **results["machine"]
        ),
        _throughput(results["grid"]),
        _throughput(results["off_grid"]),
        "\n".join(["| Cost | |", "|---|---|", *overheads]),
    ]
    return "\n\n".join(parts) + "\n"


def plot(results: dict[str, Any], path: Path) -> None:
    rows = results["grid"]
    head_dims = sorted({row["head_dim"] for row in rows})
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    panels = figure.subplots(2, len(head_dims), sharey=True, squeeze=False)
    for causal in (False, True):
        for column, head_dim in enumerate(head_dims):
            panel = panels[int(causal), column]
            chosen = [row for row in rows if (row["head_dim"], row["causal"]) == (head_dim, causal)]
            names = list(chosen[0]["tflops"])
            width = 0.85 / len(names)
            for index, name in enumerate(names):
                places = [place + (index - (len(names) - 1) / 2) * width for place in range(len(chosen))]
                carried = name in chosen[0]["carried"]
                bars = panel.bar(
                    places,
                    [row["tflops"][name] for row in chosen],
                    width,
                    label=f"{name} (carried over)" if carried else name,
                    color=_COLOURS[name],
                    edgecolor="white",
                    hatch="//" if carried else None,
                )
                panel.bar_label(bars, fmt="%.0f", fontsize=7)
            panel.set_xticks(range(len(chosen)), [f"S={row['length']}" for row in chosen])
            panel.set_title(f"D={head_dim}{', causal' if causal else ''}")
            panel.spines[["top", "right"]].set_visible(False)
        panels[int(causal), 0].set_ylabel("TFLOP/s")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"Forward, bfloat16, {results['machine']['gpu']}")
    figure.savefig(path, dpi=110)


def _throughput(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["tflops"]))
    header = ["B", "S", "Heads", "D", "Causal", *names, f"ours / {BASELINE}"]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        sizes = [
            row["batch"],
            row["length"],
            _pair(row["heads"], row["kv_heads"]),
            _pair(row["head_dim"], row["value_dim"]),
        ]
        speeds = [
            f"{row['tflops'][name]:.0f}{'*' * (name in row['carried'])}" if name in row["tflops"] else ""
            for name in names
        ]
        lines.append([*map(str, sizes), "yes" if row["causal"] else "no", *speeds, f"{_ratio(row, BASELINE):.2f}"])

    summaries = []
    for name in names[1:]:
        ratios = [_ratio(row, name) for row in rows if name in row["tflops"]]
        mark = "*" * any(name in row["carried"] for row in rows)
        summaries.append(f"{statistics.geometric_mean(ratios):.2f} times {name}{mark} (worst row {min(ratios):.2f})")
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{table}\n\nGeometric mean: {', '.join(summaries)}.".replace("*", r"\*")


def _ratio(row: Row, peer: str) -> float:
    return float(row["tflops"]["ours"] / row["tflops"][peer])


def _pair(first: int, second: int) -> str:
    return str(first) if first == second else f"{first}/{second}"
