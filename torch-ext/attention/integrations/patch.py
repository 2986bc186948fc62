"""Putting the drop-in in the place of torch's SDPA, for the whole process."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..api.arguments import require_flag
from ..dispatch.subclasses import is_causal_bias, plain_mask
from ..exact.checks import DTYPES, MAX_HEAD_DIM
from ..runtime.device import OLDEST, gpu_of
from ..runtime.torch_private import builtin_sdpa, constant_when_compiled
from .modules.scope import active_scope, attend_as_asked


class Patch:
    """Lasts until `remove()` is called, or until its `with` block ends. Of several, the latest counts."""

    def __init__(self, quantized: bool) -> None:
        self._earlier, self._removed = functional.scaled_dot_product_attention, False
        functional.scaled_dot_product_attention = _FUNCTIONS[quantized]
        _PATCHES.append(self)

    def remove(self) -> None:
        self._removed = True
        while _PATCHES and _PATCHES[-1]._removed:
            functional.scaled_dot_product_attention = _PATCHES.pop()._earlier

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch_sdpa(quantized: bool = False) -> Patch:
    """Replace `torch.nn.functional.scaled_dot_product_attention` with the drop-in, or with `sageattn` where it can.

    torch keeps the calls that the drop-in has no kernels for, such as those in float64 or with nested tensors.
    """
    return Patch(require_flag("quantized", quantized))


def _patched(quantized: bool) -> Any:
    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        # A model that was switched keeps its own choice.
        if active_scope() is None and _has_kernels(query) and _has_kernels(value):
            return attend_as_asked(quantized, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        # It would no longer know torch's function as the one to stand in for.
        if is_causal_bias(attn_mask):
            lengths = query.shape[-2], key.shape[-2]
            attn_mask, is_causal = plain_mask("attn_mask", attn_mask, is_causal, True, lengths, query.device)
        return builtin_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    return scaled_dot_product_attention


def _has_kernels(x: Any) -> bool:
    if not isinstance(x, Tensor) or x.is_nested or x.dtype not in DTYPES or x.dim() < 2:
        return False
    return 0 < x.shape[-1] <= MAX_HEAD_DIM and (_is_supported(x.get_device()) if x.is_cuda else x.is_cpu)


@constant_when_compiled
def _is_supported(index: int) -> bool:
    gpu = gpu_of(torch.device("cuda", index))
    return gpu is not None and gpu.capability >= OLDEST


_FUNCTIONS = {quantized: _patched(quantized) for quantized in (False, True)}
_PATCHES: list[Patch] = []
