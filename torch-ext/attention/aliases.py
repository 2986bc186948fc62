"""Modules under our peers' names, for code that imports them outright."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import bert_padding, flash3, flash_mla, rotary


def install_aliases() -> None:
    """Make `flash_attn`, `flash_attn_interface`, `flash_mla` and `sageattention` import as ours, with submodules.

    A name whose real package is installed is left alone. No distribution is registered, so a check for one still fails.
    """
    package = sys.modules[__name__.rpartition(".")[0]]
    flash, sage = _exports(package, "flash_attn_"), _exports(package, "sageattn")
    helpers = _exports(package, "per_", "sub_mean")
    version = {"__version__": package.__version__}
    _install(
        {
            "flash_attn": flash | version,
            "flash_attn.flash_attn_interface": flash,
            "flash_attn.bert_padding": _exports(bert_padding, "") | {"__getattr__": _from_einops},
            "flash_attn.layers": {},
            "flash_attn.layers.rotary": _exports(rotary, ""),
        }
    )
    _install({"flash_attn_interface": _exports(flash3, "") | version})
    mla = _exports(flash_mla, "")
    _install({"flash_mla": mla | version, "flash_mla.flash_mla_interface": mla})
    _install({"sageattention": sage | version, "sageattention.core": sage, "sageattention.quant": helpers})


def _exports(module: ModuleType, *prefixes: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__ if name.startswith(prefixes)}


def _install(modules: dict[str, dict[str, Any]]) -> None:
    """The first module is the package of the others."""
    top = next(iter(modules))
    if sys.modules.get(top) is not None or importlib.util.find_spec(top) is not None:
        return
    for name, members in modules.items():
        module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(members)
        parent, _, own_name = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], own_name, module)


def _from_einops(name: str) -> Any:
    """Some callers import these through FlashAttention's module, which happens to hold them."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"module 'flash_attn.bert_padding' has no attribute {name!r}")
    return getattr(importlib.import_module("einops"), name)
