"""What the quantized functions choose to run. None of this needs a GPU."""

import itertools
import random

import pytest
import torch
from sage_oracle import FP8_MMA, FP16, SM90
from torch.utils._pytree import tree_leaves


@pytest.fixture
def make_call(internal):
    def make(function, queries, keys=None, dim=128, accumulator=""):
        q, k = (torch.empty(2, n, 16, dim, device="meta", dtype=torch.bfloat16) for n in (queries, keys or queries))
        return internal("sage.call").Call(q, k, k, function=function, pv_accum_dtype=accumulator)

    return make


@pytest.fixture
def plan(internal, make_call, make_gpu):
    choose = internal("sage.choice").choose_recipe
    return lambda *sizes, capability=(9, 0), **options: choose(make_call(*sizes, **options), make_gpu(capability))


@pytest.mark.parametrize("dim", [64, 128])
def test_on_hopper_sageattn_quantizes_only_where_it_pays(plan, dim):
    assert plan("sageattn", 1024, dim=dim) is None
    assert plan("sageattn", 1, 65536, dim=dim) is None
    assert plan("sageattn", 32768, 77, dim=dim) is None
    assert plan("sageattn", 32768, dim=dim).arithmetic == ("fp8", "fp32_flushed", True)
    assert plan("sageattn", 32768, dim=dim + 128) is None


@pytest.mark.parametrize(
    ("total", "packed", "quantizes"),
    [
        (65536, (4, 16384, 16384), True),
        (65536, (4, -1, -1), True),
        (65536, (128, 512, 512), False),
        (65536, (65, 32768, 32768), True),
        (200000, (70000, 32768, 32768), False),
    ],
)
def test_varlen_quantizes_where_long_sequences_are_most_of_the_work(internal, make_gpu, total, packed, quantizes):
    q = torch.empty(total, 16, 128, device="meta", dtype=torch.bfloat16)
    offsets = q.new_empty(packed[0] + 1, dtype=torch.int32)
    hints = {"max_seqlen_q": packed[1], "max_seqlen_k": packed[2]}
    call = internal("sage.call").Call(q, q, q, None, offsets, offsets, function="sageattn_varlen", **hints)
    recipe = internal("sage.choice").choose_recipe(call.by_rows(), make_gpu())
    assert (recipe and recipe.arithmetic) == (("fp8", "fp32_flushed", True) if quantizes else None)


@pytest.mark.parametrize(
    ("capability", "values"), [((8, 0), "fp16"), ((8, 6), "fp16"), ((8, 9), "fp8"), ((10, 0), "fp16"), ((12, 0), "fp8")]
)
def test_elsewhere_too_sageattn_quantizes_only_long_sequences(plan, capability, values):
    assert plan("sageattn", 256, capability=capability) is None
    assert plan("sageattn", 1, 65536, capability=capability) is None
    arithmetic = plan("sageattn", 8192, capability=capability).arithmetic
    assert (arithmetic.values, arithmetic.wgmma) == (values, False)


@pytest.mark.parametrize(
    ("function", "capability", "needed"),
    [
        ("sageattn", (7, 5), "8.0"),
        (FP16, (7, 0), "8.0"),
        (FP8_MMA, (8, 6), "8.9"),
        (SM90, (8, 9), "9.0"),
        (SM90, (12, 0), "9.0"),
    ],
)
def test_a_function_names_the_capability_that_it_needs(plan, function, capability, needed):
    with pytest.raises(RuntimeError, match=f"{function} needs compute capability {needed}"):
        plan(function, 128, capability=capability, accumulator="fp32")


@pytest.mark.parametrize("function", [SM90, FP16])
def test_launches_share_only_scratch_that_is_dead(internal, make_call, dry_run, make_gpu, function):
    call = make_call(function, 5000, accumulator="fp32" if function == FP16 else "fp32+fp32")
    program, times = dry_run(internal("sage.plan").plan_sageattn, call, make_gpu()), {}
    for time, launch in enumerate(program.steps):
        for x in tree_leaves(launch):
            # The inputs and the output come first.
            if getattr(x, "slot", 0) > 4:
                span = (x.offset, x.offset + x.spanned_bytes())
                times[span] = (times.get(span, (time,))[0], time + 1)
    for pair in itertools.combinations(times.items(), 2):
        assert not all(max(x[side][0] for x in pair) < min(x[side][1] for x in pair) for side in (0, 1))
    assert max(end for _, end in times) <= program.scratch_bytes < (3.03 if function == FP16 else 2.03) * call.k.numel()


@pytest.mark.parametrize("seed", range(4))
def test_cut_tiles_fit_one_round(internal, make_gpu, seed):
    rng, gpu = random.Random(seed), make_gpu()
    for tiling in internal("sage.tilings").TILINGS * 50:
        work = internal("runtime.tiling").Workload(rng.randint(1, 90), 1, rng.randint(1, 9000), 999, False)
        schedule, tail = tiling.order(work, gpu)
        pieces = (schedule.tiles - tail.whole) * tail.pieces
        assert 1 <= tail.pieces <= tiling.rows // 64
        assert pieces <= gpu.multiprocessors
        assert schedule.blocks == min(tail.whole + pieces, gpu.multiprocessors)
