"""Every private name of torch that the package uses. A new torch can break only this file."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import _C, Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

is_any_autocast_enabled = _C._is_any_autocast_enabled
is_profiling = _C._autograd._profiler_enabled
is_torch_function_enabled = _C._is_torch_function_enabled
is_wrapped_by_transform = _C._functorch.is_functorch_wrapped_tensor
without_autocast = _C._DisableAutocast
without_torch_function = _C.DisableTorchFunctionSubclass
disabled_torch_function = _C._disabled_torch_function_impl
builtin_sdpa = _C._nn.scaled_dot_product_attention
native_multi_head_attention = torch._native_multi_head_attention
REPLICATING_METHOD = torch.nn.Module._replicate_for_data_parallel.__name__


def is_observed() -> bool:
    """Say whether a compiler, a tracer, a mode or a transform must see each op."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_transformed() -> bool:
    """Say whether new tensors may belong to a tracer, a dispatch mode or a transform, and must not outlive it."""
    return bool(_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or _C._is_tracing())


def function_modes() -> list[Any]:
    """List the active `TorchFunctionMode`s, from the outermost on."""
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def is_in_autograd_function() -> bool:
    """Say whether the `forward` of an autograd function is running, as in a reentrant checkpoint's first pass."""
    return not (torch.compiler.is_compiling() or _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def indexing_as_in_flex() -> Any:
    """Return the mode in which a `mask_mod` may index tensors with the scalars that `vmap` gives it."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def quick_allocator(device_index: int | None) -> Callable[..., Tensor] | None:
    """Return Inductor's `empty_strided`, which takes half the time, if it can serve. It knows only the current GPU."""
    if device_index is None or device_index != _C._cuda_getDevice() or _C._get_deterministic_algorithms():
        return None
    return _C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def constant_when_compiled(function: Function) -> Function:
    """Do as `torch.compiler.assume_constant_result` does, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def outside_compiler(function: Function) -> Function:
    """Do as `torch.compiler.disable` does, but import the compiler only if it is in use."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return call  # type: ignore[return-value]


@constant_when_compiled
def is_exporting() -> bool:
    """This is called as a constant, since in torch 2.11 the compiler answers True to torch's own function."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def traces_unknown_sizes() -> bool:
    """Say whether the graph that is being traced may hold sizes that follow from values, as a whole graph may."""
    context = torch._guards.TracingContext.try_get()
    sizes = context and context.fake_mode and context.fake_mode.shape_env
    return bool(sizes and sizes.allow_scalar_outputs and sizes.allow_dynamic_output_shape_ops)


def without_lasting_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Tell the compiler that a function undoes what it changes. In a checkpoint, it would refuse to enter a mode."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


def check_when_run(condition: Any) -> None:
    """Make a compiled graph check a condition on a value that the compiler does not know."""
    torch._check(condition)


def written_arguments(op: Any) -> dict[int, str]:
    return {index: argument.name for index, argument in enumerate(op._schema.arguments) if argument.is_write}


def redispatch_below_autograd(op: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *arguments)


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """An autograd function that `torch.func` does not take over, and whose `apply` has no slow wrapper."""

    apply: ClassVar[Callable[..., Any]]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def record_at_this_level(record: Callable[[Callable[[], Any]], Any], run: Callable[[], Any]) -> Any:
    """Call `record(run)` from an op's autograd kernel, which `torch.func` enters once for each level of gradients."""
    if not _C._are_functorch_transforms_active():
        return record(run)

    def run_for_outer_levels() -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return run()

    with enable_single_level_autograd_function():
        return record(run_for_outer_levels)
