"""What the quantized functions choose to run. None of this needs a GPU."""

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
    ("capability", "values"), [((8, 0), "fp16"), ((8, 6), "fp16"), ((8, 9), "fp8"), ((10, 0), "fp16"), ((12, 0), "fp8")]
)
def test_elsewhere_sageattn_always_quantizes(plan, capability, values):
    arithmetic = plan("sageattn", 16, capability=capability).arithmetic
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
