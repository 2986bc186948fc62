"""What the code of a model's modules says about their attention. Nothing here depends on more than a class."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

from torch import nn

from ..runtime.torch_private import constant_when_compiled


def asks_interface(kind: type) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_used_by(kind)


def attends_by_itself(kind: type) -> bool:
    names = _names_used_by(kind)
    computes = "scaled_dot_product_attention" in names or ("softmax" in names and "Attention" in kind.__name__)
    return not asks_interface(kind) and (computes or issubclass(kind, nn.MultiheadAttention))


@constant_when_compiled
def trusts_causal_flag(kind: type) -> bool:
    """Eager attention ignores `is_causal`, so in a model that has no other, that attribute may be wrong."""
    return _trusts_causal_flag(kind)


@constant_when_compiled
def is_for_other_parts(kind: type, keyword: str) -> bool:
    """Whether other modules of the model take this keyword, and neither this one nor its eager attention names it."""
    return keyword in _keywords_of_other_parts(kind)


@cache
def _trusts_causal_flag(kind: type) -> bool:
    models = [x for x in _defined_beside(kind) if hasattr(x, "_supports_sdpa")]
    return not models or any(x._supports_sdpa or x._supports_flash_attn for x in models)


@cache
def _keywords_of_other_parts(kind: type) -> frozenset[str]:
    others, own = set(), set()
    for member in _defined_beside(kind):
        if inspect.isclass(member):
            others |= {name for code in _methods(member) for name in _parameters(code)}
        elif inspect.isfunction(member) and "attention_forward" in member.__name__:
            own |= set(_parameters(inspect.unwrap(member).__code__))
    for code in _methods(kind):
        # The keywords of a call are constants.
        own |= {name for x in code.co_consts for name in (x if isinstance(x, tuple) else [x])}
    return frozenset(others - own)


@cache
def _names_used_by(kind: type) -> frozenset[str]:
    """The globals and attributes in its methods."""
    return frozenset(name for code in _methods(kind) for name in code.co_names)


def _defined_beside(kind: type) -> list[Any]:
    members = getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()
    return [x for x in members if (inspect.isclass(x) or inspect.isfunction(x)) and x.__module__ == kind.__module__]


def own_members(kind: type) -> list[tuple[str, Any]]:
    """List a class's members and its bases', but not those that every module or every model has."""
    shared = ("PreTrainedModel", "GenerationMixin", "ModelMixin")
    bases = [x for x in kind.__mro__ if x not in (nn.Module, object) and x.__name__ not in shared]
    return [member for base in bases for member in vars(base).items()]


def _methods(kind: type) -> Iterator[CodeType]:
    functions = (inspect.unwrap(x) for _, x in own_members(kind) if inspect.isfunction(x))
    return (x.__code__ for x in functions if inspect.isfunction(x))


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
