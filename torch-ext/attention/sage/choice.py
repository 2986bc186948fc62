"""What the quantized functions run: which arithmetic, or for the guarded ones perhaps the exact kernel."""

from __future__ import annotations

from ..exact.plan import kernel_family
from ..runtime.checks import check_device
from ..runtime.device import HOPPER, OLDEST, Capability, Gpu
from .call import FP8_FUNCTION, FP16_FUNCTION, GUARDED, SM90_FUNCTION, SUMS, Call
from .costs import Packed, quantizing_pays
from .formats import HEAD_DIMS, Arithmetic
from .masks import may_quantize
from .pipeline import Recipe

_CAPABILITIES = {FP8_FUNCTION: Capability(8, 9), SM90_FUNCTION: HOPPER}
_WGMMA = (Arithmetic("fp16", "fp32"), Arithmetic("fp8", "fp32_flushed"))

# Around zero, the rounding errors of 16-bit values cancel. Around another centre they leave a bias, which shows in a
# long average unless the mean dwarfs it. So a mean of V up to this share of the channel's largest magnitude is left in.
SMALL_MEAN = 1 / 64
# The functions without `smooth_v` take out large means, which lets the FP8 accumulator run longer between flushes.
# Taking out more would cost accuracy where most weight is on a token whose V is near zero, as in language models.
SMALL_MEAN_UNASKED = 1 / 4


def choose_recipe(call: Call, gpu: Gpu | None) -> Recipe | None:
    """None stands for exact attention. CPU tensors get the arithmetic that a Hopper GPU would use."""
    function, capability = call.function, gpu.capability if gpu else HOPPER
    check_device(function, call.q.device, gpu, _CAPABILITIES.get(function, OLDEST))
    widest = max(call.q.shape[3], call.v.shape[3])
    if widest > HEAD_DIMS[-1] or not may_quantize(call.as_exact()):
        return None
    head_dim = min(size for size in HEAD_DIMS if size >= widest)

    exact_family = None
    if function in GUARDED:
        arithmetic = _fastest_arithmetic(capability)
        packed = None if call.cu_seqlens_q is None else Packed(call.sequences, call.max_seqlen_q, call.max_seqlen_k)
        if gpu is not None and not quantizing_pays(call.as_exact(), packed, gpu, head_dim, arithmetic):
            return None
        exact_family = kernel_family("auto", call.q.device, gpu) or "sm90"
    else:
        arithmetic = Arithmetic("fp16" if function == FP16_FUNCTION else "fp8", SUMS[function][call.pv_accum_dtype])
    if capability == HOPPER and arithmetic in _WGMMA:
        arithmetic = arithmetic._replace(wgmma=True)
    smooth_v = call.smooth_v or (arithmetic.fp8 and function in (*GUARDED, SM90_FUNCTION))
    small_mean = SMALL_MEAN if call.smooth_v else SMALL_MEAN_UNASKED
    per_thread = call.qk_quant_gran == "per_thread"
    return Recipe(arithmetic, head_dim, per_thread, call.smooth_k, smooth_v, small_mean, exact_family)


def _fastest_arithmetic(capability: Capability) -> Arithmetic:
    if capability == HOPPER:
        return Arithmetic("fp8", "fp32_flushed")
    # Only these have FP8 instructions for mma.sync, and their GeForce cards sum in float16 twice as fast.
    if capability == (8, 9) or capability.major == 12:
        return Arithmetic("fp8", "fp16_flushed")
    return Arithmetic("fp16", "fp32")
