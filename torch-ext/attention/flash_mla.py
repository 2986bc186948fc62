"""FlashMLA's module `flash_mla`, and the function that fills its FP8 caches."""

from .api.flash_mla import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
    write_fp8_cache,
)

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata", "write_fp8_cache"]
