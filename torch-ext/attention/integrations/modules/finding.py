"""Which of a module's methods lead to torch's attention. A mode taxes every op, so it should cover no others."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ...runtime.torch_private import builtin_sdpa
from ..introspection import own_members

SDPA, MULTI_HEAD, FLEX = "scaled_dot_product_attention", "multi_head_attention_forward", "flex_attention"
_TARGETS = frozenset({SDPA, MULTI_HEAD, FLEX})
# In diffusers, a method calls a processor, which calls a dispatcher, which calls a back end.
_MAX_CALLS = 5

Names = frozenset[str]


def attending_methods(modules: Iterable[nn.Module]) -> dict[nn.Module, dict[str, Names]]:
    """Return each module's methods that may call some of torch's attention functions, with the names of those."""
    # A lasting cache would keep closures alive, and the models in them.
    reached_from = functools.cache(_reached_from)
    return {module: _attending_methods(module, reached_from) for module in modules}


def _attending_methods(module: nn.Module, reached_from: Callable[[Any], Names]) -> dict[str, Names]:
    found: dict[str, Names] = {}
    members = [(name, x) for name, x in own_members(type(module)) if not name.startswith("__")]
    # An overridden method counts too, since `super()` may call it.
    methods = [(name, x) for name, x in members if inspect.isfunction(x)]
    # Each of those gets its own scope, but a static method or a processor runs in its caller's.
    held = dict(members[::-1]) | vars(module)
    helpers = held.keys() - dict(methods).keys()
    for name, method in methods:
        names = _names_in(getattr(inspect.unwrap(method), "__code__", method.__code__))
        called = (x for key in names & helpers for x in _functions_in(held[key], names))
        if reached := frozenset().union(*map(reached_from, (method, *called))):
            found[name] = reached | found.get(name, frozenset())
    return found


def _reached_from(function: Any) -> Names:
    reached: set[str] = set()
    level, seen = {function}, {function}
    for _ in range(_MAX_CALLS):
        following: set[Any] = set()
        for current in level:
            if current is builtin_sdpa:
                reached.add(SDPA)
            elif current is function or not _is_torch_s(current):
                names = _names_in(current.__code__)
                reached |= names & _TARGETS
                following.update(x for value in _visible_to(current, names) for x in _functions_in(value, names))
        level = following - seen
        seen |= level
    return frozenset(reached)


def _is_torch_s(function: FunctionType) -> bool:
    """A decorator of torch's takes the module's name from the function that it wraps, and so is followed."""
    return function.__module__ is not None and function.__module__.partition(".")[0] == "torch"


@functools.cache
def _names_in(code: CodeType) -> Names:
    """The globals and attributes that it uses, nested functions included."""
    return frozenset(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _visible_to(function: FunctionType, names: Names) -> Iterator[Any]:
    yield from (function.__globals__[name] for name in names & function.__globals__.keys())
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        # A cell may be empty.
        with suppress(ValueError):
            yield cell.cell_contents


def _functions_in(value: Any, names: Names, depth: int = 3) -> Iterator[Any]:
    """Yield what code that uses these names could call through this value."""
    parts: Iterable[Any]
    if value is builtin_sdpa or type(value) is FunctionType:
        yield value
        return
    if depth == 0 or issubclass(type(value), (nn.Module, Tensor, str, int, float)):
        return
    if type(value) in (MethodType, staticmethod, classmethod):
        parts = [value.__func__]
    elif type(value) is functools.partial:
        parts = [value.func, *value.args]
    elif type(value) in (dict, list, tuple):
        parts = [x for x in (value.values() if type(value) is dict else value) if callable(x)]
    else:
        # Asking a lazy module for a name would import it.
        keys = names if issubclass(type(value), (type, ModuleType)) else names | {"__call__"}
        parts = [x for key in _defined(value, keys) if (x := inspect.getattr_static(value, key, None)) is not None]
    for part in parts:
        yield from _functions_in(part, names, depth - 1)


def _defined(value: Any, names: Names) -> set[str]:
    """Return the names in its own or its classes' dicts. `getattr_static` is slow to find that one is missing."""
    classes = (*type(value).__mro__, *(value.__mro__ if issubclass(type(value), type) else ()))
    found = {name for x in classes for name in vars(x).keys() & names}
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__").keys() & names
    return found
