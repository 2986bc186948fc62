"""This build's `torch.library` namespace, and what every op in it shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._gpu import NAMESPACE
from ._ops import add_op_namespace_prefix, ops

Function = TypeVar("Function", bound=Callable[..., Any])

# `torch.library.custom_op` would cost three times as much a call, and import the compiler at its first use.
LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def define_op(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(add_op_namespace_prefix(name), fake, lib=LIBRARY)
    return getattr(ops, name).default


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Called as a constant, since in torch 2.11 the compiler answers True to torch's own function."""
    return torch.compiler.is_exporting()


def may_skip_dispatcher(*tensors: Tensor) -> bool:
    """Whether nothing would see an op's call: no tracer, profiler, mode, transform, subclass or autograd."""
    if torch.compiler.is_compiling():
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) is not Tensor or (recording and tensor.requires_grad) or tensor.is_neg():
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def only_autograd_observes(*tensors: Tensor) -> bool:
    if torch.compiler.is_compiling() or tensors[0].is_meta or not needs_gradients(*tensors):
        return False
    return all(type(tensor) is Tensor and not tensor.is_neg() for tensor in tensors) and may_skip_dispatcher()


def needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    device_type = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    if device_type is not None and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    dtype = autocast_dtype(tensors[0])
    if dtype is None:
        return tensors
    return tuple(x.to(dtype) if x.dtype in (torch.float16, torch.bfloat16, torch.float32) else x for x in tensors)


def cast_first_under_autocast(op: Any) -> None:
    """For an op that users call directly. Its other tensors are written to, or already quantized."""

    def cast(first: Tensor, *others: Any) -> Any:
        (first,) = autocast_inputs(first) if first.dtype == torch.float32 else (first,)
        with torch._C._DisableAutocast():
            return op(first, *others)

    for key in ("AutocastCPU", "AutocastCUDA"):
        LIBRARY.impl(op, cast, key)
