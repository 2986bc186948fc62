"""Checks of an argument's Python type, made before an op's schema can reject it less clearly."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.node import map_aggregate

from ..dispatch.subclasses import refuse_causal_bias
from ..exact.call import DESCALES, UNKNOWN
from ..runtime.checks import shown


def fx_node(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Record a function as one node of `torch.fx.symbolic_trace`, which knows too little to follow its checks."""
    proxies: list[Proxy] = []
    map_aggregate(arguments, lambda x: proxies.append(x) if isinstance(x, Proxy) else None)
    return proxies[0].tracer.create_proxy("call_function", function, (), dict(arguments))


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if value.is_nested or value.layout is not torch.strided:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} is a {kind} tensor; it must be an ordinary strided one")
    if type(value) is not Tensor:
        refuse_causal_bias(name, value)
    return value


def optional_tensor(name: str, value: object) -> Tensor | None:
    return None if value is None else require_tensor(name, value)


def descale_fields(descales: tuple[Any, ...]) -> dict[str, Any]:
    return {name: require_tensor(name, x) for name, x in zip(DESCALES, descales) if x is not None}


def length_hint(name: str, value: Any) -> int:
    """A tensor is not read."""
    return UNKNOWN if isinstance(value, Tensor) else require_integer(name, value)


def require_flag(name: str, value: Any) -> bool:
    if isinstance(value, (bool, torch.SymBool)):
        # Only a branch makes the compiler settle a symbolic flag.
        return True if value else False  # noqa: SIM210
    value = _in_python(name, value)
    if value is None or (isinstance(value, numbers.Integral) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} is {shown(value)}; it must be True or False")


def optional_number(name: str, value: Any) -> float | None:
    if value is None or isinstance(value, (float, torch.SymFloat)):
        return value  # type: ignore[return-value]
    value = _in_python(name, value)
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymInt)):
        raise TypeError(f"{name} is {shown(value)}; it must be a number or None")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large; it must fit a float")
    return float(value)


def require_integer(name: str, value: Any) -> int:
    value = _in_python(name, value)
    if not _is_integer(value):
        raise TypeError(f"{name} is {shown(value)}; it must be an integer")
    if _overflows(value):
        raise ValueError(f"{name} is {value}; it must fit 64 bits")
    return value


def require_string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {shown(value)}; it must be a string")
    return value


def integer_pair(name: str, value: Any, meaning: str) -> tuple[int, int]:
    value = _in_python(name, value)
    if isinstance(value, (tuple, list)) and len(value) == 2:
        first, second = _in_python(name, value[0]), _in_python(name, value[1])
        if _is_integer(first) and _is_integer(second):
            if _overflows(first) or _overflows(second):
                raise ValueError(f"{name} is {value!r}; both must fit 64 bits")
            return first, second
    raise TypeError(f"{name} is {shown(value)}; it must be two integers, {meaning}")


def _in_python(name: str, value: Any) -> Any:
    """Read a NumPy value or a CPU tensor of at most two numbers. Any other value is returned as it is."""
    if isinstance(value, (int, float, tuple, list)) or not hasattr(value, "tolist"):
        return value
    if isinstance(value, Tensor):
        if not value.is_cpu:
            raise TypeError(f"{name} is a Tensor on {value.device}, and reading it would wait; pass it from the CPU")
        if value.requires_grad:
            raise TypeError(f"{name} is a Tensor that requires gradients, but it gets none; pass {name}.detach()")
    return value.tolist() if getattr(value, "shape", None) in ((), (2,)) else value


def _is_integer(value: object) -> bool:
    # The abstract class is slow to ask, so `int` comes first.
    return isinstance(value, (int, numbers.Integral, torch.SymInt)) and not isinstance(value, bool)


def _overflows(value: Any) -> bool:
    too_large: bool = abs(value) >= 2**63
    if torch.compiler.is_compiling() and isinstance(value, (int, torch.SymInt)):
        # Imported late, since it brings in sympy.
        from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

        # An int from `item()` has no value yet, and export refuses a guard on a named Dim.
        return statically_known_true(too_large) if torch.compiler.is_exporting() else guard_or_false(too_large)
    return too_large
