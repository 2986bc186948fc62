"""The other libraries, behind one signature."""

import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Setting = Callable[[], AbstractContextManager[object]]


class Contender(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, bool], Tensor]  # (B, S, H, D) tensors Q, K and V, and `causal`
    # Entered outside the timed calls, which must not pay for it.
    setting: Setting = nullcontext
    row_error: float = torch.finfo(torch.bfloat16).eps  # the most that a row may have, relative to its norm
    has_recipe: bool = False  # whether it quantizes in the same way on CPU tensors


BASELINE = "cuDNN"
SAGE = "Sage2"
FLASHINFER, FLASHMLA = "FlashInfer", "FlashMLA"
_OPTIONAL_MODULES = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}
PEERS = (BASELINE, "FA2", SAGE, FLASHINFER, FLASHMLA, "sdpa", "flex", *_OPTIONAL_MODULES)


def available_peers() -> dict[str, Contender]:
    peers = {
        BASELINE: Contender(_through_torch, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)),
        "FA2": Contender(_through_torch, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)),
    }
    for name, module in _OPTIONAL_MODULES.items():
        try:
            peers[name] = Contender(partial(_flash, importlib.import_module(module).flash_attn_func))
        except ImportError:
            continue
    return peers


def sage_peers() -> dict[str, Contender]:
    """SageAttention 2 with its own quantization, if it is installed."""
    if importlib.util.find_spec("sageattention") is None:
        return {}
    sageattn = importlib.import_module("sageattention").sageattn
    return {SAGE: Contender(lambda q, k, v, causal: sageattn(q, k, v, "NHD", causal), row_error=0.1)}


def _through_torch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    heads_first = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    out = scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=q.shape[2] != k.shape[2])
    return out.transpose(1, 2)


def _flash(
    function: Callable[..., Tensor | tuple[Tensor, ...]], q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Tensor:
    result = function(q, k, v, causal=causal)
    return result[0] if isinstance(result, tuple) else result
