"""Results as Markdown tables."""

import statistics
from collections import defaultdict
from typing import Any

from .peaks import PEAKS, Peak
from .peers import BASELINE, SAGE

Row = dict[str, Any]

_FASTER, _BEST = "the faster of FP8 and exact", "best peer"
# A float32 product is this many of float16 on the tensor cores.
_FLOAT32_PRODUCTS = 3
_WAYS = {"switched": "use_attention", "sageattn": "use_sageattn"}
_OVERHEADS = {
    "load_and_first_call_s": ("`get_kernel` and the first call", "{:.2f} s"),
    "scratch_bytes": ("Memory beyond the output and lse, at 65536 tokens", "{:.0f} bytes"),
}


def tables(results: dict[str, Any]) -> str:
    machine = "{gpu}, torch {torch}, cuDNN {cudnn}".format(**results["machine"])
    versions = "".join(f", {name} {version}" for name, version in results.get("versions", {}).items())
    parts = [f"{machine}{versions}. Figures without a unit are in TFLOP/s."]
    peak = PEAKS.get(results["machine"]["gpu"])
    if exact := results.get("exact"):
        parts.append("## Exact attention\n\n![Exact attention on the grid](exact.png)")
        parts += [_beside_peers(exact["grid"], peak), _beside_peers(exact["off_grid"], peak)]
        costs = [[name, form.format(exact["overheads"][key])] for key, (name, form) in _OVERHEADS.items()]
        parts.append(table(["Cost", ""], costs))
    if host := results.get("host"):
        parts += ["## Host time", *_host(host)]
    if backward := results.get("backward"):
        scratch = [[length, f"{x:.1f}"] for length, x in backward["scratch"].items()]
        parts.append("## Backward\n\n![The backward pass on the grid](backward.png)")
        parts.append(_beside_peers(backward["grid"], peak))
        parts.append(table(["Tokens, at 16 heads of 128", "Memory beyond the results, MB"], scratch))
    for direction, rows in zip(("Forward", "Backward"), results.get("shapes", [])):
        parts += [f"## {direction} on models' shapes", _beside_peers(rows, peak)]
    if options := results.get("options"):
        parts += ["## Masks and windows", *_masks(options["masks"], options["windows"], peak)]
        parts += ["## float32", _float32(options["float32"], peak), _float32(options["float32_odd"], peak)]
    if everyday := results.get("everyday"):
        parts += ["## Everyday calls", _beside_sdpa(everyday), _sdpa_means(everyday)]
    if sweep := results.get("sweep"):
        parts += ["## Random calls", *_sweep(sweep)]
    if varlen := results.get("varlen_training"):
        parts += ["## Varlen training", *_beside_flash(varlen)]
    if blocks := results.get("blocks"):
        parts += ["## Blocks", *_blocks(blocks)]
    if sm80 := results.get("sm80"):
        parts += ["## The mma.sync kernel", _throughput(sm80, [("sm80", "FA2")], ("sm80", "FA2"), peak)]
    if serving := results.get("serving"):
        parts += ["## Decode", *_cached(serving["decode"], peak), *_cached(serving["decode_others"], peak)]
        parts += ["## Varlen and paged prefill", *_varlen(serving["even"], serving["uneven"], peak)]
    if topk := results.get("topk"):
        parts.append("## Top-k and FlashMLA")
        for rows in topk.values():
            parts += _with_rates("Call", rows, [*map(_rates, rows)], None)
    if fp8 := results.get("fp8"):
        parts += ["## FP8", *_fp8(fp8, peak)]
    if model := results.get("model"):
        # What "sdpa" pays for a new length would swamp the mean of all other jobs.
        groups = ([row for row in model if row["new_lengths"] == new] for new in (False, True))
        parts += ["## Whole models", *(_model(rows, "by name") for rows in groups if rows)]
    if batching := results.get("batching"):
        parts += ["## Continuous batching", _model(batching, "by name")]
    if diffusion := results.get("diffusion"):
        parts += ["## Diffusion models", _model(diffusion, "use_attention")]
    if quantized := results.get("quantized"):
        parts.append("## Quantized attention\n\n![Quantized attention on the grid](quantized.png)")
        for rows in (quantized["grid"], quantized["models"]):
            pairs = [("FP8", SAGE), ("sageattn", BASELINE), ("sageattn", _FASTER)]
            parts.append(_throughput(rows, pairs, ("FP8", SAGE if SAGE in _names(rows) else BASELINE), peak, bits=8))
        parts.append(_guard_costs(quantized["guard"]))
        bandwidths = quantized["bandwidths"]
        lines = [[f"`{op}`", f"{x:.2f}"] for op, x in bandwidths.items()]
        parts.append(_with_shares(["Op", "TB/s"], lines, peak, [(0, x) for x in bandwidths.values()]))
        scratch = [[name, f"{x:.3f}"] for name, x in quantized["scratch"].items()]
        parts.append(table(["Function", "Scratch bytes for an element of K"], scratch))
    if mla := results.get("mla"):
        parts += ["## MLA", *_mla(mla["workloads"], mla["serving"], peak)]
    if scaling := results.get("scaling"):
        parts += ["## Ten times the tokens", _scaling(scaling)]
    return "\n\n".join(parts) + "\n"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))


def _with_shares(
    header: list[str], lines: list[list[str]], peak: Peak | None, rates: list[tuple[float, float]], bits: int = 16
) -> str:
    """The table, with each line's TFLOP/s and TB/s as a share of the GPU's peak, if that is known."""
    if peak is None:
        return table(header, lines)
    shares = [f"{peak.share(*rate, bits):.0%}" for rate in rates]
    return table([*header, "Of peak"], [[*line, share] for line, share in zip(lines, shares, strict=True)])


def _host(results: Row) -> list[str]:
    rows, ratios = results["calls"], [row["sdpa"] / row["ours"] for row in results["calls"]]
    lines = [[x["name"], f"{x['ours']:.1f}", f"{x['sdpa']:.1f}", f"{ratio:.2f}"] for x, ratio in zip(rows, ratios)]
    notes = (
        f"- Speed-up: {statistics.geometric_mean(ratios):.2f}, worst row {min(ratios):.2f}",
        "- A decode at a length never seen before: {growing:.0f} µs as a cache grows, and {scattered:.0f} µs at "
        "scattered lengths".format(**results["new_lengths_us"]),
        f"- Over 100000 new lengths, the process grew by {results['growth_mb']:.1f} MB, and the longest garbage "
        f"collection took {results['longest_collection_ms']:.1f} ms",
    )
    return [table(["Call", "ours, µs", "SDPA, µs", "Speed-up"], lines), "\n".join(notes)]


def _pass(row: Row) -> str:
    return "training" if row["training"] else "forward"


def _over_sdpa(row: Row) -> float:
    return float(row["us"]["sdpa"] / row["us"]["ours"])


def _sdpa_means(rows: list[Row]) -> str:
    ratios = {name: [_over_sdpa(row) for row in rows if _pass(row) == name] for name in ("forward", "training")}
    means = ((name, statistics.geometric_mean(x), min(x)) for name, x in ratios.items() if x)
    return "\n".join(f"- ours / SDPA, {name}: {mean:.2f}, worst row {worst:.2f}" for name, mean, worst in means)


def _sweep(rows: list[Row]) -> list[str]:
    lost = sorted((row for row in rows if _over_sdpa(row) < 1), key=_over_sdpa)
    far_behind = sum(_over_sdpa(row) < 0.8 for row in lost)
    counts = (
        f"- Of {len(rows)} calls, SDPA is faster on {len(lost)}, and on {far_behind} of those the ratio is under 0.8"
    )
    return [f"{_sdpa_means(rows)}\n{counts}", _beside_sdpa(lost)]


def _beside_sdpa(rows: list[Row]) -> str:
    times = [(row, row["us"]["ours"], row["us"]["sdpa"]) for row in rows]
    lines = [[row["name"], _pass(row), f"{ours:.0f}", f"{peer:.0f}", f"{peer / ours:.2f}"] for row, ours, peer in times]
    return table(["Call", "Pass", "ours, µs", "SDPA, µs", "Ratio"], lines)


def _beside_flash(rows: list[Row]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row["us"]))
    ratios = [min(x for name, x in row["us"].items() if name != "ours") / row["us"]["ours"] for row in rows]
    lines = [
        [row["name"], *(f"{row['us'][name]:.0f}" if name in row["us"] else "" for name in names), f"{ratio:.2f}"]
        for row, ratio in zip(rows, ratios)
    ]
    return [table(["Batch", *(f"{name}, µs" for name in names), "Ratio"], lines), _summary(f"ours / {_BEST}", ratios)]


def _blocks(rows: list[Row]) -> list[str]:
    lines, ratios = [], defaultdict(list)
    for row in rows:
        speeds = row["tflops"]
        cells = [f"{speeds[name]:.0f}" if name in speeds else "" for name in ("ours", "sageattn", "flex")]
        if "flex" in speeds:
            ratios[_pass(row)].append(speeds["ours"] / speeds["flex"])
        lines.append([row["name"], _pass(row), *cells, f"{ratios[_pass(row)][-1]:.2f}" if "flex" in speeds else ""])
    means = (
        f"- ours / flex, {name}: {statistics.geometric_mean(x):.2f}, worst row {min(x):.2f}"
        for name, x in ratios.items()
    )
    return [table(["Mask", "Pass", "ours", "sageattn", "flex", "ours / flex"], lines), "\n".join(means)]


def _guard_costs(rows: list[Row]) -> str:
    pairs = [("sageattn", "FP8"), ("varlen", "sageattn")]
    pairs += [(cause, f"exact, {cause}") for cause in ("large scores", "sink")]
    lines = [
        [
            *(str(row[size]) for size in ("batch", "length", "heads", "head_dim")),
            "yes" if row["causal"] else "no",
            *(f"{row['us'][name]:.0f}" for name in ("FP8", "exact, sink")),
            *(f"{row['us'][first] / row['us'][second]:.3f}" for first, second in pairs),
        ]
        for row in rows
    ]
    ratios = (f"Time of {first} / {second.split(',')[0]}" for first, second in pairs)
    return table(["B", "S", "Heads", "D", "Causal", "FP8, µs", "exact, µs", *ratios], lines)


def _beside_peers(rows: list[Row], peak: Peak | None) -> str:
    return _throughput(rows, [("ours", peer) for peer in (_BEST, *_names(rows)[1:])], ("ours", _BEST), peak)


def _throughput(
    rows: list[Row], pairs: list[tuple[str, str]], headline: tuple[str, str], peak: Peak | None, bits: int = 16
) -> str:
    """The table, with a column for the headline's ratio, and then the mean ratio of each pair."""
    names, labels = _names(rows), ["model"] * ("model" in rows[0])
    lines = []
    for row in rows:
        sizes = [
            *(row[label] for label in labels),
            row["batch"],
            row["length"],
            _pair(row["heads"], row["kv_heads"]),
            _pair(row["head_dim"], row["value_dim"]),
        ]
        speeds = [f"{row['tflops'][name]:.0f}" if name in row["tflops"] else "" for name in names]
        lines.append(
            [*map(str, sizes), "yes" if row["causal"] else "no", *speeds, f"{_ratios([row], *headline)[0]:.2f}"]
        )

    summaries = []
    for ours, peer in pairs:
        if ratios := _ratios(rows, ours, peer):
            summaries.append(_summary(f"{ours} / {peer}", ratios))
    header = [*map(str.capitalize, labels), "B", "S", "Heads", "D", "Causal", *names, " / ".join(headline)]
    rates = [(row["tflops"][headline[0]], 0.0) for row in rows]
    return _with_shares(header, lines, peak, rates, bits) + "\n\n" + "\n".join(summaries)


def _summary(name: str, ratios: list[float]) -> str:
    return f"- {name}: {statistics.geometric_mean(ratios):.2f}, worst row {min(ratios):.2f}"


def _masks(masks: list[Row], windows: list[Row], peak: Peak | None) -> list[str]:
    ratios = [row[BASELINE] / row["ours"] for row in masks]
    masked = [[x["name"], f"{x['ours']:.0f}", f"{x[BASELINE]:.0f}", f"{ratio:.2f}"] for x, ratio in zip(masks, ratios)]
    windowed = [
        [str(x["head_dim"]), f"{x['window']:.0f}", f"{x['causal']:.0f}", f"{x['window'] / x['causal']:.3f}"]
        for x in windows
    ]
    rates = [
        [(x["operations"] / x[name] / 1e6, 0.0) for x in rows] for rows, name in ((masks, "ours"), (windows, "window"))
    ]
    return [
        _with_shares(["Mask", "ours, µs", "cuDNN, µs", "Ratio"], masked, peak, rates[0]),
        _summary("ours / cuDNN", ratios),
        _with_shares(["D", "Window, µs", "Causal, µs", "Window / causal"], windowed, peak, rates[1]),
    ]


def _float32(rows: list[Row], peak: Peak | None) -> str:
    ratios = [min(row["efficient"], row["matmuls"]) / row["ours"] for row in rows]
    lines = [
        [
            *map(str, row["sizes"]),
            *(f"{row[name]:.1f}" for name in ("ours", "efficient", "matmuls")),
            f"{ratio:.2f}",
            f"{row['error']:.1e}",
            f"{row['scratch'] / 1e6:.1f}",
        ]
        for row, ratio in zip(rows, ratios)
    ]
    header = ["M", "N", "d", "ours, µs", "efficient, µs", "matmuls, µs", "Ratio", "Error", "Scratch, MB"]
    rates = [
        (_FLOAT32_PRODUCTS * 4 * queries * keys * dim / us / 1e6, 2 * (queries + keys) * dim * 4 / us / 1e6)
        for (queries, keys, dim), us in ((row["sizes"], row["ours"]) for row in rows)
    ]
    return _with_shares(header, lines, peak, rates) + "\n\n" + _summary("ours / the faster of those", ratios)


def _times(rows: list[Row], pairs: list[tuple[str, str]], peak: Peak | None) -> list[str]:
    """The table, and then how much faster the first of each pair is."""
    names = list(rows[0]["us"])
    lines = [[row["name"], *(f"{row['us'][name]:.1f}" for name in names)] for row in rows]
    summaries = [
        _summary(f"{ours} / {other}", [row["us"][other] / row["us"][ours] for row in rows]) for ours, other in pairs
    ]
    rates = [_rates(row, pairs[0][0]) for row in rows]
    return [_with_shares(["Batch", *(f"{name}, µs" for name in names)], lines, peak, rates), "\n".join(summaries)]


def _rates(row: Row, contender: str = "ours") -> tuple[float, float]:
    """In TFLOP/s and TB/s."""
    return row["operations"] / row["us"][contender] / 1e6, row["cache_bytes"] / row["us"][contender] / 1e6


def _with_rates(heading: str, rows: list[Row], rates: list[tuple[float, float]], peak: Peak | None) -> list[str]:
    """The table, and then our speed over that of each peer that was timed."""
    names = list(rows[0]["us"])
    header = [heading, *(f"{name}, µs" for name in names), "TFLOP/s", "Cache read, TB/s"]
    lines = [
        [row["name"], *(f"{row['us'][name]:.1f}" for name in names), f"{tflops:.0f}", f"{tb_per_s:.2f}"]
        for row, (tflops, tb_per_s) in zip(rows, rates)
    ]
    summaries = (_summary(f"ours / {name}", [x["us"][name] / x["us"]["ours"] for x in rows]) for name in names[1:])
    return [_with_shares(header, lines, peak, rates), *summaries]


def _paged(rows: list[Row], beside: str) -> list[tuple[str, str]]:
    return [(name, beside) for name in rows[0]["us"] if name.startswith("pages")]


def _cached(rows: list[Row], peak: Peak | None) -> list[str]:
    return _times(rows, [("attention", BASELINE), ("kvcache", BASELINE), *_paged(rows, "kvcache")], peak)


def _varlen(even: list[Row], uneven: list[Row], peak: Peak | None) -> list[str]:
    return [
        *_times(even, [("varlen", "attention"), *_paged(even, "varlen")], peak),
        *_times(uneven, [("varlen", "FA2"), *_paged(uneven, "varlen")], peak),
    ]


def _fp8(results: Row, peak: Peak | None) -> list[str]:
    wide, narrow = ([row for row in results["grid"] if (row["head_dim"] >= 128) == x] for x in (True, False))
    pairs = [("ours", peer) for peer in _names(results["grid"])[1:]]
    return [
        *(_throughput(rows, pairs, ("ours", BASELINE), peak, bits=8) for rows in (wide, narrow) if rows),
        *_times(results["decode"], [("kvcache", BASELINE), *_paged(results["decode"], "kvcache")], peak),
        *_times(results["prefill"], [("e4m3", "bfloat16")], peak),
    ]


def _model(rows: list[Row], ours: str) -> str:
    """`ours` is the heading of our first column."""
    headings = {name: x for name, x in {"ours": ours, **_WAYS}.items() if name in rows[0]}
    ratios = {name: [row["sdpa"] / row[name] for row in rows] for name in headings}
    lines = [
        [row["name"], f"{row['sdpa']:.1f}", *(f"{row[x]:.1f} ({row['sdpa'] / row[x]:.2f})" for x in headings)]
        for row in rows
    ]
    header = ["Job", "sdpa, ms", *(f"{x}, ms (ratio)" for x in headings.values())]
    return (
        table(header, lines) + "\n\n" + "\n".join(_summary(f"{x} / sdpa", ratios[name]) for name, x in headings.items())
    )


def _mla(workloads: list[Row], serving: list[Row], peak: Peak | None) -> list[str]:
    named: list[Row] = [row | {"name": "{requests}, {queries}, {keys}".format(**row)} for row in workloads]
    return [
        part
        for heading, rows in (("Requests, queries, keys", named), ("Batch", serving))
        for part in _with_rates(heading, rows, [(row["tflops"], row["cache_tb_per_s"]) for row in rows], peak)
    ]


def _scaling(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        usual, large = row["costs"]
        growth = (f"{row['work']}", f"{large['us'] / usual['us']:.1f}")
        lines.append(
            [row["name"], str(row["tokens"]), *growth, f"{usual['scratch_mb']:.1f}, {large['scratch_mb']:.1f}"]
        )
    return table(["Call", "Usual tokens", "Work grows by", "Time grows by", "Scratch at both sizes, MB"], lines)


def _names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["tflops"]))


def _ratios(rows: list[Row], ours: str, peer: str) -> list[float]:
    speeds = [row["tflops"] for row in rows]
    if peer == _FASTER:
        return [x[ours] / max(x["FP8"], x["exact"]) for x in speeds]
    if peer == _BEST:
        return [x[ours] / max(speed for name, speed in x.items() if name != ours) for x in speeds]
    return [x[ours] / x[peer] for x in speeds if peer in x]


def _pair(first: int, second: int) -> str:
    return str(first) if first == second else f"{first}/{second}"
