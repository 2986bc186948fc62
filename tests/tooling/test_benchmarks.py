"""The benchmarks' own arithmetic and reports. Nothing is timed."""

import json
import re
import sys
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import (
    changes,
    data_file,
    fp8,
    host,
    mla,
    options,
    peers,
    report,
    serving,
    summary,
    sweep,
    timing,
    wall_clock,
)
from benchmarks.__main__ import main, measure
from benchmarks.shapes import GRID

MACHINE = {"machine": {"gpu": "G", "torch": "T", "cudnn": "C"}}
H100 = {"machine": MACHINE["machine"] | {"gpu": "NVIDIA H100 80GB HBM3"}}


def test_the_best_peer_is_each_row_s_own():
    speeds = [{"ours": 600, "cuDNN": 150, "FA2": 9, "FA3": 100}, {"ours": 600, "cuDNN": 300, "FA2": 9, "FA3": 600}]
    results = MACHINE | {"shapes": [[{**asdict(GRID[0]), "tflops": x} for x in speeds]] * 2}
    assert "- ours / best peer: 2.00, worst row 1.00" in report.tables(results)
    assert "| Forward, on models' shapes | cuDNN, FA3 | 2.00 | 1.00 | 4.00 |" in summary.table_of_gains(results)


def test_the_summary_reads_times_too_and_leaves_out_jobs_without_a_peer():
    results = {
        "model": [{"name": "N", "new_lengths": new, "ours": 10, "sdpa": x} for new, x in ((True, 50), (False, 12))],
        "mla": {"workloads": [{"us": {"ours": 10, "FlashInfer": 15}, "tflops": 1}], "serving": [{"us": {"ours": 1}}]},
    }
    assert [(x.peers, round(x.mean, 2)) for x in summary.gains(results)] == [("torch's SDPA", 1.2), ("FlashInfer", 1.5)]


def test_float32_is_compared_with_the_faster_route():
    rows = [
        {"sizes": [1, 2, 3], "ours": 10, "efficient": efficient, "matmuls": 80, "error": 3e-7, "scratch": 0}
        for efficient in (20, 500)
    ]
    masks = [{"name": "M", "ours": 2, "cuDNN": 5, "operations": 0.4 * 989e6 * 2}]
    windows = [{"head_dim": 64, "window": 1, "causal": 8, "operations": 0.7 * 989e6}]
    results = {"masks": masks, "windows": windows, "float32": rows, "float32_odd": rows}
    text = report.tables(MACHINE | {"options": results})
    assert all(part in text for part in ("the faster of those: 4.00, worst row 2.00", "cuDNN: 2.50", "| 0.125 |"))
    # 30 GFLOP in float16 products, and then 6.7 MB of K and V, each in 100 µs.
    results["float32"] = [rows[0] | {"sizes": sizes, "ours": 100} for sizes in ([5000, 5000, 100], [1, 8375, 100])]
    assert re.findall(r"(\d+)% \|", report.tables(H100 | {"options": results}))[:4] == ["40", "70", "30", "2"]


def test_a_row_of_blocks_without_its_peer_stays_out_of_the_mean():
    speeds = [{"ours": 600, "sageattn": 900, "flex": 300}, {"ours": 600, "flex": 400}, {"ours": 1}]
    blocks = [{"name": "B", "training": index > 0, "tflops": x} for index, x in enumerate(speeds)]
    everyday = [{"name": "E", "training": True, "us": {"ours": 10, "sdpa": 25}}]
    text = report.tables(MACHINE | {"everyday": everyday, "blocks": blocks})
    assert all(part in text for part in ("| E | training | 10 | 25 | 2.50 |", "forward: 2.00,", "training: 1.50,"))


def test_varlen_training_is_judged_by_the_faster_peer():
    rows = [{"name": "A", "us": {"ours": 10, "FA2": 40}}, {"name": "B", "us": {"ours": 10, "FA2": 40, "FA3": 10}}]
    text = report.tables(MACHINE | {"varlen_training": rows})
    assert "| A | 10 | 40 |  | 4.00 |\n| B | 10 | 40 | 10 | 1.00 |\n\n- ours / best peer: 2.00, worst row 1.00" in text


def test_the_sweep_lists_only_lost_calls_and_the_worst_first():
    rows = [{"name": f"N{time}", "training": False, "us": {"ours": time, "sdpa": 90}} for time in (100, 50, 200)]
    text = report.tables(MACHINE | {"sweep": rows})
    assert re.findall(r"N\d+", text) == ["N200", "N100"]
    assert "Of 3 calls, SDPA is faster on 2, and on 1 of those" in text


def test_the_sweep_s_calls_repeat_and_cover_each_kind():
    drawn = [sweep.draw(seed) for seed in range(sweep.CALLS)]
    assert sweep.draw(7)[0] == drawn[7][0]
    assert all(any(word in name for name, _, _ in drawn) for word in (*sweep.MASKS, "float32", "dropout", " x 1 on"))
    assert not any(call.dropout and not training for _, call, training in drawn)


def test_masks_and_windows_count_only_the_visible_pairs():
    mask = torch.arange(8) < 2
    assert options.masked_operations(mask) * 4 == options.masked_operations(mask.float()) == options.MASKED.operations
    shape = options.WINDOWED[0]
    pairs = sum(min(row, options.WINDOW) + 1 for row in range(shape.length))
    expected = 4 * pairs * shape.batch * shape.heads * shape.head_dim
    assert options.windowed_operations(shape) == pytest.approx(expected, rel=1e-4)


def test_a_share_of_the_peak_is_of_the_busier_of_tensor_cores_and_memory():
    row = asdict(GRID[0])
    speeds = {"FP8": 989, "fp16": 1, "sageattn": 1, "exact": 1, "cuDNN": 989}
    quantized = [row | {"tflops": speeds}]
    served = [
        {"name": name, "us": {"ours": 1}, "tflops": 98.9, "cache_tb_per_s": x}
        for name, x in (("busy", 0.1), ("reading", 2.68))
    ]
    results = {
        "sm80": [row | {"tflops": {"sm80": 989 / 4, "FA2": 989 / 8}}],
        "quantized": {"grid": quantized, "models": quantized, "guard": [], "bandwidths": {"op": 2.01}, "scratch": {}},
        "mla": {
            "workloads": [served[0] | {"requests": 1, "queries": 1, "keys": 1}],
            "serving": served,
        },
    }
    text = report.tables(H100 | results)
    assert re.findall(r"(\d+)% \|", text) == ["25", "50", "50", "60", "10", "10", "80"]
    assert "Of peak" not in report.tables(MACHINE | results)


def test_a_batch_s_work_counts_the_visible_pairs_and_the_cache_once():
    work = serving.Batch([(1, 300), (3, 5)], (8, 2, 64), "cpu").work()
    assert work == {"operations": (300 + 3 + 4 + 5) * 8 * 4 * 64, "cache_bytes": 305 * 2 * 64 * 2 * 2}


def test_redraws_a_run(monkeypatch, tmp_path):
    speeds = [{"FP8": fp8, "fp16": 1, "sageattn": 400, "exact": 400, "cuDNN": 200, "Sage2": 100} for fp8 in (200, 800)]
    rows = [{**asdict(shape), "tflops": x} for shape, x in zip(GRID[:6:3], speeds)]
    quantized = {"grid": rows, "models": [{"model": "M", **rows[0]}], "bandwidths": {"op": 2.5}, "scratch": {"FP8": 2}}
    times = {"FP8": 100, "sageattn": 102, "varlen": 153, "large scores": 144, "exact, large scores": 120}
    times |= {"sink": 130, "exact, sink": 100}
    quantized["guard"] = [{**asdict(GRID[2]), "us": times}]
    run = tmp_path / "run.json"
    run.write_text(json.dumps(MACHINE | {"quantized": quantized}))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--redraw", str(run), "--output", str(tmp_path)])
    main()
    text = (tmp_path / "speed.md").read_text()
    assert "FP8 / Sage2: 4.00, worst row 2.00" in text
    assert "sageattn / the faster of FP8 and exact: 0.71, worst row 0.50" in text
    assert "| 2 | 16384 | 32 | 64 | no | 100 | 100 | 1.020 | 1.500 | 1.200 | 1.300 |" in text
    assert all((tmp_path / name).stat().st_size > 0 for name in ("quantized.png", "gains.png"))


def run_of_every_kind_of_row(ours, theirs):
    """Our calls take `ours` µs, and the peers' take `theirs`."""
    grid = [{**asdict(GRID[0]), "tflops": {"ours": 1 / ours} | dict.fromkeys(peers.PEERS, 1 / theirs)}]
    return MACHINE | {
        "host": {"calls": [{"name": "N", "ours": ours, "sdpa": theirs}], "new_lengths_us": {"growing": ours}},
        "exact": {"overheads": {"scratch_bytes": theirs}, "grid": grid},
        "shapes": [grid, grid],
        "options": {
            "windows": [{"head_dim": 64, "window": ours, "causal": float(ours)}],
            "float32": [{"sizes": [1, 2, 3], "ours": ours, "efficient": theirs}],
        },
        "serving": {"decode": [{"name": "N", "us": {"attention": ours, "kvcache": ours, "cuDNN": theirs}}]},
        "quantized": {"bandwidths": {"op": 1 / ours}},
        "topk": {"decode": [{"name": "N", "us": {"ours": ours, "FlashMLA": theirs}}]},
        "mla": {
            "workloads": [
                {"requests": 1, "queries": 2, "keys": 3, "us": {"ours": ours, "FlashInfer": theirs}, "tflops": 1 / ours}
            ]
        },
    }


def test_a_run_that_fails_keeps_its_finished_suites_and_resumes(monkeypatch, tmp_path):
    def fail(lib):
        raise MemoryError

    path, suites = tmp_path / "speed.json", {"first": lambda lib: [1], "second": fail}
    monkeypatch.setattr("benchmarks.__main__.SUITES", suites)
    monkeypatch.setattr("benchmarks.__main__.LIBRARIES", ("pytest", "absent"))
    monkeypatch.setattr("benchmarks.__main__.describe_machine", lambda: MACHINE["machine"])
    with pytest.raises(MemoryError):
        measure(list(suites), path, resumes=False)
    suites.update(first=fail, second=lambda lib: [2])
    expected = MACHINE | {"versions": {"pytest": pytest.__version__}, "first": [1], "second": [2]}
    assert measure(list(suites), path, resumes=True) == json.loads(path.read_text()) == expected

    monkeypatch.setattr("benchmarks.__main__.describe_machine", lambda: H100["machine"])
    with pytest.raises(SystemExit, match="another machine"):
        measure(list(suites), path, resumes=True)


def test_the_data_file_has_a_line_for_each_row_and_keeps_five_digits(tmp_path):
    rows = [{"name": name, "sizes": [1, 2], "us": {"ours": 1e-7 / 3, "peer": 12.5}} for name in "AB"]
    data_file.save(MACHINE | {"shapes": [rows, []], "exact": {"bytes": 123456789, "grid": rows}}, tmp_path / "run")
    text = (tmp_path / "run").read_text()
    for row in rows:
        row["us"]["ours"] = 3.3333e-8
        assert text.count(json.dumps(row)) == 2
    assert json.loads(text) == MACHINE | {"shapes": [rows, []], "exact": {"bytes": 123456789, "grid": rows}}


def test_two_runs_are_compared_by_our_speed_alone_in_every_kind_of_table():
    text = changes.table_of_changes(run_of_every_kind_of_row(10, 1), run_of_every_kind_of_row(8, 50))
    assert dict(re.findall(r"\| ([\w ]+) \| (\d) \| 1.250 \| 1.250 \|", text)) == {
        **dict.fromkeys(["host calls", "host new_lengths_us", "exact grid", "shapes forward", "shapes backward"], "1"),
        **dict.fromkeys(["options windows", "options float32", "quantized bandwidths", "mla workloads"], "1"),
        "serving decode": "2",
        "topk decode": "1",
    }
    assert len(text.splitlines()) == 13


def test_rows_are_paired_by_what_they_time_and_the_worst_is_named(monkeypatch, tmp_path, capsys):
    for file, times in (("earlier", {"A": 10, "B": 10, "gone": 1}), ("later", {"new": 1, "B": 20, "A": 1.25})):
        rows = [{"name": name, "new_lengths": False, "ours": time, "sdpa": 1} for name, time in times.items()]
        (tmp_path / file).write_text(json.dumps(MACHINE | {"model": rows}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--redraw", "later", "--against", "earlier"])
    main()
    assert "| model | 2 | 2.000 | 0.500 | ours: name=B |" in capsys.readouterr().out


@pytest.mark.parametrize(("other", "error"), [(H100, "different machines"), (MACHINE, "no row in common")])
def test_runs_that_cannot_be_compared_are_refused(other, error):
    with pytest.raises(ValueError, match=error):
        changes.table_of_changes(other, run_of_every_kind_of_row(1, 1))


def test_jobs_at_new_lengths_have_a_mean_of_their_own():
    rows = [{"name": "N", "new_lengths": new, "ours": 10, "sdpa": sdpa} for new, sdpa in ((True, 50), (False, 9))]
    assert re.findall(r"by name / sdpa: ([\d.]+),", report.tables(MACHINE | {"model": rows})) == ["0.90", "5.00"]


def test_the_serving_suite_checks_each_call_and_reports_it(lib, monkeypatch):
    times = {"attention": 10, "kvcache": 20, "varlen": 20, "pages of 16": 25, "pages of 256": 20, peers.BASELINE: 30}
    monkeypatch.setattr(serving, "microseconds", lambda calls: {name: times[name] for name in calls})

    def rows(lengths, calls):
        batch = serving.Batch(lengths, (8, 2, 64), "cpu")
        return [{"name": "N", **batch.work(), "us": batch.times(calls(lib, batch))}]

    decode, even = rows([(1, 300)] * 3, serving.decode_calls), rows([(90, 90)] * 2, serving.even_calls)
    uneven = rows([(1, 300), (5, 17), (70, 270)], serving.varlen_calls)
    uneven[0]["us"]["FA2"] = 80
    results = {"decode": decode, "decode_others": decode, "even": even, "uneven": uneven}
    text = report.tables(MACHINE | {"serving": results})
    parts = ("kvcache / cuDNN: 1.50", "pages of 16 / kvcache: 0.80", "varlen / attention: 0.50", "varlen / FA2: 4.00")
    assert all(part in text for part in parts)
    decode[0]["cache_bytes"], even[0]["operations"] = 0.9 * 3.35e6 * 10, 0.7 * 989e6 * 20
    assert re.findall(r"(\d+)% \|", report.tables(H100 | {"serving": results}))[:3] == ["90", "90", "70"]
    with pytest.raises(RuntimeError, match="attention is wrong"):
        rows([(90, 90)], lambda lib, batch: {"attention": lambda: lib.attention(*batch.dense())})


@pytest.mark.parametrize(
    ("found", "recipe", "has_recipe", "passes"),
    [
        ({}, {}, False, True),
        ({7: 1.05}, {7: 1.05}, True, True),
        ({7: 1.05}, {7: 1.05}, False, False),
        ({7: 1.05}, {7: 1.04}, True, False),
        ({7: 1.05, 9: 1.05}, {7: 1.05, 9: 1.05}, True, False),
        ({7: torch.nan}, {7: torch.nan}, True, False),
    ],
)
def test_a_row_may_exceed_its_limit_only_alone_and_as_its_recipe_does(lib, found, recipe, has_recipe, passes):
    def attend(factors, q, k, v, causal):
        out = lib.attention(q, k, v, causal=causal)
        for row, factor in factors.items():
            out[:, row] *= factor
        return out

    inputs = [torch.randn(2, 256, heads, 16) for heads in (4, 2, 2)]
    contender = peers.Contender(partial(attend, recipe), row_error=0.03, has_recipe=has_recipe)
    with nullcontext() if passes else pytest.raises(RuntimeError, match="N is wrong"):
        timing.check_rows("N", contender, attend(found, *inputs, True), inputs, True)


def test_the_fp8_suite_checks_each_call_and_reports_it(lib, monkeypatch):
    times = {"kvcache": 10, "pages of 16": 20, peers.BASELINE: 18, "e4m3": 50, "bfloat16": 40}
    monkeypatch.setattr(serving, "microseconds", lambda calls: {name: times[name] for name in calls})
    prefill = fp8._prefill(lib, "N", serving.Batch([(1, 300), (70, 270)], (8, 2, 64), "cpu"))
    decode = prefill | {"us": {name: times[name] for name in list(times)[:3]}}
    grid = [{**asdict(x), "tflops": {"ours": 5 * x.head_dim, peers.BASELINE: 320}} for x in fp8.SHAPES]
    text = report.tables(MACHINE | {"fp8": {"grid": grid, "decode": [decode], "prefill": [prefill]}})
    parts = ("ours / cuDNN: 2.83", "ours / cuDNN: 1.00", "kvcache / cuDNN: 1.80", "e4m3 / bfloat16: 0.80")
    assert all(part in text for part in parts)


def test_scaling_is_reported_as_growth():
    costs = [{"us": 10, "scratch_mb": 1}, {"us": 950, "scratch_mb": 10}]
    text = report.tables(MACHINE | {"scaling": [{"name": "N", "tokens": 64, "work": 100, "costs": costs}]})
    assert "| N | 64 | 100 | 95.0 | 1.0, 10.0 |" in text


def test_topk_is_reported_with_its_peer_or_without():
    row = {"name": "N", "operations": 6e9, "cache_bytes": 2e7}
    rows = {"prefill": [row | {"us": {"ours": 10, "FlashMLA": 12}}], "indexer": [row | {"us": {"ours": 20}}]}
    text = report.tables(MACHINE | {"topk": rows})
    assert all(
        x in text for x in ("| N | 10.0 | 12.0 | 600 | 2.00 |", "ours / FlashMLA: 1.20", "| N | 20.0 | 300 | 1.00 |")
    )


@pytest.mark.parametrize("installed", [False, True])
def test_flashinfer_is_timed_if_it_imports(lib, monkeypatch, installed):
    class Wrapper:
        def __init__(self, workspace, backend):
            pass

        def plan(self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, sm_scale, **sizes):
            assert kv_len_arr.tolist() == [8, 40]
            self.planned = (qo_indptr, kv_indptr, kv_indices, sm_scale)

        def run(self, *tensors, return_lse):
            return lib.mla_paged_prefill(*tensors, *self.planned)

    monkeypatch.setattr(mla, "find_spec", lambda name: installed)
    monkeypatch.setattr(mla, "import_module", lambda name: SimpleNamespace(BatchMLAPagedAttentionWrapper=Wrapper))
    monkeypatch.setattr(mla.timing, "microseconds", lambda calls, rounds: dict(zip(calls, (10, 12))))
    caches = [torch.randn(64, width, dtype=torch.bfloat16) for width in (512, 64)]
    row = mla._run(lib, *caches, 0.1, [3, 1], [8, 40], 2, 4) | {"name": "N"}
    text = report.tables(MACHINE | {"mla": {"workloads": [row], "serving": [row]}})
    assert re.findall(r"ours / FlashInfer(\S+ [\d.]+)", text) == [": 1.20"] * 2 * installed
    assert ("| N | 10.0 | 12.0 | 0 |" if installed else "| N | 10.0 | 0 |") in text


def test_the_host_suite_pairs_calls_that_agree(lib):
    pairs = host.contenders(lib, "cpu")
    for ours, theirs in pairs.values():
        torch.testing.assert_close(ours(), theirs(), rtol=0.05, atol=0.05)
    calls = [{"name": name, "ours": 10, "sdpa": 20} for name in pairs]
    results = {
        "calls": calls,
        "new_lengths_us": {"growing": 50, "scattered": 60},
        "growth_mb": 0,
        "longest_collection_ms": 0,
    }
    assert "Speed-up: 2.00, worst row 2.00" in report.tables(MACHINE | {"host": results})


def test_the_model_suite_runs_our_op_in_every_job(lib, exact_calls, monkeypatch):
    model = pytest.importorskip("benchmarks.model")
    sizes = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1}
    monkeypatch.setattr(model, "SIZES", {kind: own | sizes for kind, own in model.SIZES.items()})
    monkeypatch.setattr(model, "COMPILED_NEW_TOKENS", 2)
    monkeypatch.setattr(model, "DOCUMENT", 7)
    monkeypatch.setattr(wall_clock, "LEAST_MILLISECONDS", 0)
    for name, job in dict(model.JOBS).items():
        monkeypatch.setattr(model, "JOBS", {name: job._replace(batch=min(job.batch, 2), length=20)})
        exact_calls.clear()
        assert f"| {name} |" in report.tables(MACHINE | {"model": model.measure(lib, "cpu")})
        assert exact_calls
        if job.run is model._generate:
            prompts = {call.by_rows().queries for call in exact_calls} - {1}
            assert len(prompts) == (wall_clock.WARM_UP_ROUNDS + wall_clock.ROUNDS if job.new_lengths else 1)


def test_the_batching_suite_runs_our_op(exact_calls, monkeypatch):
    batching, model = pytest.importorskip("benchmarks.batching"), pytest.importorskip("benchmarks.model")
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    monkeypatch.setitem(model.SIZES, "llama", model.SIZES["llama"] | sizes)
    monkeypatch.setattr(batching, "JOBS", {"Tiny": batching.Job(3, 20, 2)})
    assert "| Tiny |" in report.tables(MACHINE | {"batching": batching.measure("cpu")})
    assert any(call.cu_seqlens_q is not None for call in exact_calls)


def test_the_diffusion_suite_runs_both_of_our_ops(lib, exact_calls, sage_calls, monkeypatch):
    diffusion = pytest.importorskip("benchmarks.diffusion")
    monkeypatch.setattr(wall_clock, "LEAST_MILLISECONDS", 0)
    small = [
        {"num_layers": 1, "num_attention_heads": 1, "ffn_dim": 8},
        {"num_layers": 1, "num_attention_heads": 1, "caption_projection_dim": 64},
        {"block_out_channels": (32,) * 4, "layers_per_block": 1},
    ]
    for (name, job), sizes in zip(dict(diffusion.JOBS).items(), small, strict=True):
        job = job._replace(config=job.config | sizes, latents=(*job.latents[:2], *(8 for _ in job.latents[2:])))
        monkeypatch.setattr(diffusion, "JOBS", {name: job})
        assert f"| {name} |" in report.tables(MACHINE | {"diffusion": diffusion.measure(lib, "cpu")})
        assert len(exact_calls) == len(sage_calls) > 0
