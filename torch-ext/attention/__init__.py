"""Attention kernels for PyTorch, compiled ahead of time."""

import sys
from typing import TYPE_CHECKING, Any

from . import bert_padding, flash3, flash_mla, layers, rotary
from ._ops import ops
from .aliases import install_aliases
from .api import flash as _flash
from .api.exact import attention, explain, forward_ops, softmax_attention
from .api.flash import flash_attn_func, flash_attn_with_kvcache
from .api.flash_packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from .api.flex import flex_attention
from .api.masks import prepare_mask, select_blocks
from .api.merge import merge_attention_states
from .api.mla import mla_paged_decode, mla_paged_prefill
from .api.sage import (
    sageattn,
    sageattn_qk_int8_pv_fp8_cuda,
    sageattn_qk_int8_pv_fp8_cuda_sm90,
    sageattn_qk_int8_pv_fp16_cuda,
    sageattn_varlen,
)
from .api.sage_helpers import per_block_int8, per_channel_fp8, per_thread_int8, per_warp_int8, sub_mean
from .api.sdpa import scaled_dot_product_attention
from .api.topk import indexer_logits, topk_attention
from .diagnosis import diagnose
from .dispatch import batching, flops, sage_attention_ops  # noqa: F401
from .exact.masks.prepared import Mask
from .integrations.models import restore_attention, use_attention, use_sageattn
from .integrations.patch import patch_sdpa
from .integrations.ring import ring_attention
from .integrations.transformers import registry as _registry

if TYPE_CHECKING:
    from .api.flash import flash_attn_varlen_func

__version__ = "1.0.0"
__all__ = [
    "Mask",
    "attention",
    "bert_padding",
    "diagnose",
    "explain",
    "flash3",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flash_mla",
    "flex_attention",
    "forward_ops",
    "indexer_logits",
    "install_aliases",
    "layers",
    "merge_attention_states",
    "mla_paged_decode",
    "mla_paged_prefill",
    "ops",
    "patch_sdpa",
    "per_block_int8",
    "per_channel_fp8",
    "per_thread_int8",
    "per_warp_int8",
    "prepare_mask",
    "restore_attention",
    "ring_attention",
    "rotary",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_varlen",
    "scaled_dot_product_attention",
    "select_blocks",
    "softmax_attention",
    "sub_mean",
    "topk_attention",
    "use_attention",
    "use_sageattn",
]


def __getattr__(name: str) -> Any:
    """transformers' loader asks for this function, which is our only sign that it is there."""
    if name != "flash_attn_varlen_func":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _registry.claim_repository_names()
    return _flash.flash_attn_varlen_func


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# A build has a compatibility subpackage named `attention`. Importing it would bind it here, over the function.
sys.modules[f"{__name__}.attention"] = sys.modules[__name__]
