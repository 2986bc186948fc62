"""Entering our functions into transformers' tables, under `use_attention`'s names and under our repository's."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...runtime.device import NAMESPACE
from .forward import attend, attend_like_flash, attend_quantized
from .mask import make_mask

REPO_ID = "org/attention"
PACKAGE = __name__.rsplit(".", 3)[0]
# Two builds in one process each keep their own models. Models look for "flash" and "sdpa", so these have neither.
EXACT, QUANTIZED = f"exact{NAMESPACE}", f"sageattn{NAMESPACE}"


def register_own_names() -> None:
    _register(EXACT, attend)
    _register(QUANTIZED, attend_quantized)


def claim_repository_names() -> None:
    """Replace what transformers' loader has registered for this package.

    The loader gives a kernel with `flash_attn_varlen_func` its FlashAttention wrapper, which drops most masks and
    biases. Having done so, it asks the package for that function once more, and the package then calls this.
    """
    modeling = sys.modules.get("transformers.modeling_utils")
    if not hasattr(modeling, "AttentionInterface"):
        return
    for name, function in modeling.AttentionInterface().items():  # type: ignore[union-attr]
        if "/" in name and getattr(function, "__module__", "").startswith("transformers.") and _is_ours(name):
            _register(name, attend_like_flash if "flash" in name else attend)


def _register(name: str, function: Callable[..., Any]) -> None:
    """Register with every instance of the interfaces, since some models have their own."""
    transformers = sys.modules["transformers"]
    transformers.AttentionInterface.register(name, function)
    transformers.AttentionMaskInterface.register(name, make_mask)


def _is_ours(name: str) -> bool:
    """A name is "[paged|]repository[@revision][:suffix]". A copy of the package may be in any repository."""
    repository = name.rpartition("|")[2].partition(":")[0].partition("@")[0].strip()
    if repository == REPO_ID:
        return True
    local = dict(entry.partition("=")[::2] for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
    if repository in local:
        return Path(__file__).resolve().is_relative_to(Path(local[repository]).resolve())
    loaded = sys.modules["kernels"].get_loaded_kernels() if "kernels" in sys.modules else []
    return any(x.module.__name__ == PACKAGE and x.repo_info and x.repo_info.repo_id == repository for x in loaded)
