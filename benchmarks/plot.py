"""Bar charts of a run's gains, of a grid's throughputs, and of whole models' times."""

from pathlib import Path

from matplotlib.figure import Figure

from .report import Row
from .summary import Gain

# Contenders without a colour are left out.
_COLOURS = {
    "ours": "#d9480f",
    "FP8": "#d9480f",
    "fp16": "#ffa94d",
    "exact": "#862e9c",
    "cuDNN": "#2b8a3e",
    "FA2": "#adb5bd",
    "FA3": "#1971c2",
    "FA4": "#74c0fc",
    "Sage2": "#1971c2",
}


def draw(rows: list[Row], title: str, path: Path) -> None:
    head_dims = sorted({row["head_dim"] for row in rows})
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    panels = figure.subplots(2, len(head_dims), sharey=True, squeeze=False)
    for causal in (False, True):
        for column, head_dim in enumerate(head_dims):
            panel = panels[int(causal), column]
            chosen = [row for row in rows if (row["head_dim"], row["causal"]) == (head_dim, causal)]
            names = [name for name in chosen[0]["tflops"] if name in _COLOURS]
            width = 0.85 / len(names)
            for index, name in enumerate(names):
                places = [place + (index - (len(names) - 1) / 2) * width for place in range(len(chosen))]
                bars = panel.bar(
                    places,
                    [row["tflops"][name] for row in chosen],
                    width,
                    label=name,
                    color=_COLOURS[name],
                    edgecolor="white",
                )
                panel.bar_label(bars, fmt="%.0f", fontsize=7)
            panel.set_xticks(range(len(chosen)), [f"S={row['length']}" for row in chosen])
            panel.set_title(f"D={head_dim}{', causal' if causal else ''}")
            panel.spines[["top", "right"]].set_visible(False)
        panels[int(causal), 0].set_ylabel("TFLOP/s")
    legend = {label: bars for panel in panels.flat for bars, label in zip(*panel.get_legend_handles_labels())}
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def draw_gains(gains: list[Gain], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 1.3 + 0.3 * len(gains)), layout="constrained")
    panel = figure.subplots()
    bars = panel.barh([x.name for x in gains], [x.mean for x in gains], 0.7, color=_COLOURS["ours"])
    panel.bar_label(bars, [f"{x.mean:.2f}x {x.peers}" for x in gains], padding=4, fontsize=9)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.margins(x=0.25, y=0.01)
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{title}; longer is faster")
    figure.savefig(path, dpi=110)


def draw_models(rows: list[Row], title: str, path: Path) -> None:
    """Each bar is a time, as a share of that with torch's attention."""
    ways = {"sdpa": ("before", "#adb5bd"), "ours": ("exact", "#d9480f"), "sageattn": ("quantized", "#ffa94d")}
    figure = Figure(figsize=(10, 1.2 + 0.55 * len(rows)), layout="constrained")
    panel = figure.subplots()
    for index, (way, (label, colour)) in enumerate(ways.items()):
        if timed := [(place, row) for place, row in enumerate(rows) if way in row]:
            places = [place + 0.28 * (index - (len(ways.keys() & row.keys()) - 1) / 2) for place, row in timed]
            bars = panel.barh(places, [row[way] / row["sdpa"] for _, row in timed], 0.26, label=label, color=colour)
            gains = ["" if way == "sdpa" else f", {row['sdpa'] / row[way]:.2f}x" for _, row in timed]
            texts = [f"{row[way]:.1f} ms{gain}" for (_, row), gain in zip(timed, gains)]
            panel.bar_label(bars, texts, padding=3, fontsize=8)
    panel.set_yticks(range(len(rows)), [row["name"] for row in rows])
    panel.set_xticks([])
    panel.margins(x=0.15, y=0.02)
    panel.invert_yaxis()
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{title}; shorter is faster")
    figure.savefig(path, dpi=110)
