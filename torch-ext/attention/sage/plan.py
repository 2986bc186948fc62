"""What the quantized functions run: which arithmetic, or for the guarded ones perhaps the exact kernel."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from .._arguments import require_choice
from .._checks import check_device, check_mask, check_shapes
from .._gpu import HOPPER, OLDEST, Capability, Gpu
from .._operand import Operand, dtype_name
from ..exact.plan import kernel_family
from ..exact.problem import MAX_HEAD_DIM
from .costs import Packed, quantizing_pays
from .formats import HALVES, HEAD_DIMS, Arithmetic
from .pipeline import Recipe
from .tensors import check_size

AUTOMATIC = "sageattn"
FP16_FUNCTION = "sageattn_qk_int8_pv_fp16_cuda"
FP8_FUNCTION = "sageattn_qk_int8_pv_fp8_cuda"
SM90_FUNCTION = "sageattn_qk_int8_pv_fp8_cuda_sm90"
VARLEN_FUNCTION = "sageattn_varlen"
GUARDED = (AUTOMATIC, VARLEN_FUNCTION)

_FP8_SUMS = {"fp32": "fp32", "fp32+fp32": "fp32_flushed", "fp32+fp16": "fp16_flushed"}
# V's type, the capability needed, and how each `pv_accum_dtype` sums.
_FUNCTIONS = {
    FP16_FUNCTION: ("fp16", OLDEST, {"fp32": "fp32", "fp16": "fp16", "fp16+fp32": "fp16_flushed"}),
    FP8_FUNCTION: ("fp8", Capability(8, 9), _FP8_SUMS),
    SM90_FUNCTION: ("fp8", HOPPER, _FP8_SUMS),
}
_WGMMA = (Arithmetic("fp16", "fp32"), Arithmetic("fp8", "fp32_flushed"))

# Around zero, the rounding errors of 16-bit values cancel. Around another centre they leave a bias, which shows in a
# long average unless the mean dwarfs it. So a mean of V up to this share of the channel's largest magnitude is left in.
SMALL_MEAN = 1 / 64
# The functions without `smooth_v` take out large means, which lets the FP8 accumulator run longer between flushes.
# Taking out more would cost accuracy where most weight is on a token whose V is near zero, as in language models.
SMALL_MEAN_UNASKED = 1 / 4


class Problem(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    function: str
    causal: bool
    granularity: str = "per_thread"
    accumulator: str = ""
    smooth_k: bool = True
    smooth_v: bool = False
    mask: Operand | None = None
    packed: Packed | None = None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.v.shape[3])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return self.q.shape[0], self.q.shape[2], self.q.shape[1]

    def check(self) -> None:
        """Raise on bad input. Sizes may be symbolic."""
        q = self.q
        if q.dtype not in HALVES:
            raise TypeError(f"q is {dtype_name(q.dtype)}; it must be float16 or bfloat16")
        for name, other in (("k", self.k), ("v", self.v)):
            if other.dtype != q.dtype:
                raise TypeError(f"{name} is {dtype_name(other.dtype)}; it must be {dtype_name(q.dtype)}, like q")
            if other.device != q.device:
                raise ValueError(f"{name} is on {other.device}; it must be on {q.device}, like q")
        check_shapes(q, self.k, self.v, MAX_HEAD_DIM if self.function in GUARDED else HEAD_DIMS[-1], "qkv")
        require_choice("qk_quant_gran", self.granularity, ("per_thread", "per_warp"))
        require_choice("function", self.function, (*GUARDED, *_FUNCTIONS))
        if self.mask is not None:
            require_choice("function", self.function, (AUTOMATIC,))
            check_mask("attn_mask", self.mask, q, (q.shape[0], q.shape[2], q.shape[1], self.k.shape[1]))
        if self.function in _FUNCTIONS:
            require_choice("pv_accum_dtype", self.accumulator, tuple(_FUNCTIONS[self.function][2]))


@lru_cache(maxsize=4096)
def make_plan(problem: Problem, gpu: Gpu | None) -> Recipe | None:
    """None stands for exact attention. CPU tensors get the arithmetic that a Hopper GPU would use."""
    problem.check()
    function, capability = problem.function, gpu.capability if gpu else HOPPER
    check_device(function, problem.q.device, gpu, _FUNCTIONS[function][1] if function in _FUNCTIONS else OLDEST)
    check_size("q", problem.q.shape)
    check_size("k", problem.k.shape)
    widest = max(problem.q.shape[3], problem.v.shape[3])
    if widest > HEAD_DIMS[-1] or problem.mask is not None:
        return None
    head_dim = min(size for size in HEAD_DIMS if size >= widest)

    exact_family = None
    if function in GUARDED:
        arithmetic = _fastest_arithmetic(capability)
        sizes = (problem.q, problem.v, problem.causal, problem.packed)
        if gpu is not None and not quantizing_pays(*sizes, gpu, head_dim, arithmetic):
            return None
        exact_family = kernel_family("auto", problem.q.device, gpu) or "sm90"
    else:
        values, _, sums = _FUNCTIONS[function]
        arithmetic = Arithmetic(values, sums[problem.accumulator])
    if capability == HOPPER and arithmetic in _WGMMA:
        arithmetic = arithmetic._replace(wgmma=True)
    smooth_v = problem.smooth_v or (arithmetic.fp8 and function in (*GUARDED, SM90_FUNCTION))
    small_mean = SMALL_MEAN if problem.smooth_v else SMALL_MEAN_UNASKED
    per_thread = problem.granularity == "per_thread"
    return Recipe(
        arithmetic, head_dim, per_thread, problem.smooth_k, smooth_v, small_mean, problem.causal, exact_family
    )


def _fastest_arithmetic(capability: Capability) -> Arithmetic:
    if capability == HOPPER:
        return Arithmetic("fp8", "fp32_flushed")
    # Only these have FP8 instructions for mma.sync, and their GeForce cards sum in float16 twice as fast.
    if capability == (8, 9) or capability.major == 12:
        return Arithmetic("fp8", "fp16_flushed")
    return Arithmetic("fp16", "fp32")
