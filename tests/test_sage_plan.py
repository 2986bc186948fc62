"""What the quantized functions choose to run. None of this needs a GPU."""

import itertools
import random

import pytest
import torch
from sage_oracle import FP8_MMA, FP16, SM90


@pytest.fixture
def plan(internal):
    gpu, plans = internal("_gpu"), internal("sage.plan")

    def make(function, queries, keys=None, dim=128, capability=(9, 0), accumulator="", heads=16):
        q, k = (torch.empty(2, n, heads, dim, device="meta", dtype=torch.bfloat16) for n in (queries, keys or queries))
        operands = map(internal("_operand").describe_any, (q, k, k))
        problem = plans.Problem(*operands, function, False, accumulator=accumulator)
        return plans.make_plan(problem, gpu.Gpu(gpu.Capability(*capability)))

    return make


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
def test_varlen_quantizes_where_long_sequences_are_most_of_the_work(internal, total, packed, quantizes):
    gpu, plans = internal("_gpu"), internal("sage.plan")
    q = internal("_operand").describe_any(torch.empty(1, total, 16, 128, device="meta", dtype=torch.bfloat16))
    problem = plans.Problem(q, q, q, "sageattn_varlen", False, packed=plans.Packed(*packed))
    recipe = plans.make_plan(problem, gpu.Gpu(gpu.HOPPER))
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
def test_recorded_launches_share_only_scratch_that_is_dead(internal, plan, monkeypatch, function):
    gpu, launches = internal("_gpu").Gpu(internal("_gpu").HOPPER), []
    recipe = plan(function, 5000, accumulator="fp32" if function == FP16 else "fp32+fp32")
    operands = [*(torch.empty(2, 5000, 16, 128, device="meta", dtype=torch.bfloat16) for _ in "qkvo"), None, None]
    recipe.take_steps(internal("sage.kernels").Kernels(gpu, launches.append), 0.1, *operands)
    recording = internal("_launches").Recording(launches, operands, gpu)

    replayed, real = [], [torch.empty(1) for _ in "qkvo"]
    monkeypatch.setattr(internal("_launches"), "find_kernel", lambda name, capability: name)
    monkeypatch.setattr(
        internal("_launches"), "launch", lambda name, device, integers, floats: replayed.append(integers)
    )
    scratch = torch.empty(recording.scratch_bytes, dtype=torch.uint8)
    real[0].new_empty_strided = lambda shape, strides, dtype: scratch.view(shape)
    recording.replay(real[0], [*real[1:], None, None])

    spans, times, addresses = {}, {}, {id(x): y.data_ptr() for x, y in zip(operands, real)}
    for time, (launch, integers) in enumerate(zip(launches, replayed, strict=True)):
        for argument, given in zip(launch.arguments, integers, strict=True):
            if not isinstance(argument, torch.Tensor):
                assert given == (argument or 0)
            elif id(argument) in addresses:
                assert given == addresses[id(argument)]
            else:
                offset = given - scratch.data_ptr()
                assert spans.setdefault(id(argument), (offset, offset + argument.nbytes))[0] == offset >= 0
                times[id(argument)] = (times.get(id(argument), (time,))[0], time + 1)
    for pair in itertools.combinations(spans, 2):
        assert not all(max(x[key][0] for key in pair) < min(x[key][1] for key in pair) for x in (spans, times))
    assert max(end for _, end in spans.values()) <= recording.scratch_bytes
    assert recording.scratch_bytes < (3.03 if function == FP16 else 2.03) * operands[1].numel()


@pytest.mark.parametrize("seed", range(4))
def test_cut_tiles_fit_one_round(internal, seed):
    rng, gpu = random.Random(seed), internal("_gpu").Gpu(internal("_gpu").HOPPER)
    for tiling in internal("sage.tilings").TILINGS * 50:
        work = internal("_tiling").Workload(rng.randint(1, 90), 1, rng.randint(1, 9000), 999, False)
        schedule, tail = tiling.order(work, gpu)
        pieces = (schedule.tiles - tail.whole) * tail.pieces
        assert 1 <= tail.pieces <= tiling.rows // 64
        assert pieces <= gpu.multiprocessors
        assert schedule.blocks == min(tail.whole + pieces, gpu.multiprocessors)
