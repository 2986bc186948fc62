"""This build's `torch.library` namespace, and how its ops meet autograd. No op drops a gradient silently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from ..runtime import torch_private
from ..runtime.device import NAMESPACE
from .autograd import EVERYTHING, Formula, Recording, needs_gradients, record, recording_of

# `torch.library.custom_op` would cost three times as much a call, and import the compiler at its first use.
LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def define_op(
    schema: str,
    body: Callable[..., Any],
    fake: Callable[..., Any],
    *tags: torch.Tag,
    formula_for: Callable[..., Formula | str] | None = None,
    saves: slice = EVERYTHING,
) -> Any:
    """`formula_for` takes the op's arguments, and returns its backward formula or the name of what has none."""
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(ops, name).default
    LIBRARY.impl(op, body, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    written = torch_private.written_arguments(op)

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        def run() -> Any:
            return torch_private.redispatch_below_autograd(op, keys, arguments)

        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if any(map(torch_private.has_tangent, tensors)):
            raise NotImplementedError(f"{name} has no forward-mode gradients")
        if not needs_gradients(*tensors):
            return run()
        formula = formula_for(*arguments) if formula_for else name
        if written:
            return _record_writes(name, run, tensors, {key: arguments[index] for index, key in written.items()})
        return _record(formula, run, arguments, saves)

    LIBRARY.impl(op, with_autograd, "Autograd", with_keyset=True)
    return op


def or_empty(result: Tensor | None, beside: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """An op cannot return None."""
    return beside.new_empty(0, dtype=dtype) if result is None else result


def _record(formula: Formula | str, run: Callable[[], Any], arguments: Sequence[Any], saves: slice = EVERYTHING) -> Any:
    if isinstance(formula, str):
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        recording = Recording(partial(_refuse, formula, [(x.shape, x.dtype) for x in tensors]), (), (), slice(0))
    else:
        recording, tensors = recording_of(formula, arguments, saves)
    return torch_private.record_at_this_level(lambda own_run: record(recording, own_run, *tensors), run)


def _refuse(name: str, layouts: list[Any], recording: Recording, saved: Any, needed: Any, grads: Any) -> list[Any]:
    given = next((x for x in grads if x is not None), None)
    return [refusal(given, *x, name) if need and given is not None else None for x, need in zip(layouts, needed)]


def _record_writes(name: str, run: Callable[[], Any], tensors: list[Tensor], targets: dict[str, Tensor]) -> Any:
    """Make all that an op writes and returns depend on its inputs, through a backward pass that raises."""
    for key, target in targets.items():
        if target.requires_grad and target.is_leaf:
            raise ValueError(f"{key} requires gradients, but is written to; pass a tensor that does not")
    with torch.no_grad():
        result = run()
    sources = [x for x in tensors if x.requires_grad]

    def severed(value: Tensor) -> Any:
        return _record(name, value.detach().clone, sources)

    for target in targets.values():
        if target.is_floating_point():
            target.copy_(severed(target))
    return None if result is None else severed(result)


def _no_backward(gradient: Tensor, size: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    raise NotImplementedError(f"{name} has no backward pass, so gradients cannot flow through it; detach its inputs")


# This is an op so that tracing the backward pass succeeds, and only running it fails.
refusal = define_op(
    "_no_backward(Tensor gradient, SymInt[] size, ScalarType dtype, str name) -> Tensor",
    _no_backward,
    lambda gradient, size, dtype, name: gradient.new_empty(size, dtype=dtype),
)
