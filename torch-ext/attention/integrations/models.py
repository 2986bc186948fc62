"""Switching one model's attention, or that of a pipeline's parts."""

from __future__ import annotations

import warnings
from typing import NamedTuple, TypeVar

from torch import nn

from .introspection import attends_by_itself
from .modules import switch as by_scope
from .transformers import registry
from .transformers import switch as by_interface

Model = TypeVar("Model")


def use_attention(model: Model) -> Model:
    """Make a model attend with our exact kernels, and return it. Other models stay as they are.

    `model` is a module of transformers or diffusers, any other that calls torch's SDPA or holds one that does, or a
    pipeline of either. One that cannot be served raises, here or in its first forward pass.
    """
    _switch(model, quantized=False)
    return model


def use_sageattn(model: Model) -> Model:
    """Do as `use_attention` does, with `sageattn`. What cannot be quantized is exact, and so is training."""
    _switch(model, quantized=True)
    return model


def restore_attention(model: Model) -> Model:
    """Undo `use_attention` or `use_sageattn`, and return the model."""
    for part in _parts(model):
        by_interface.restore(part)
        by_scope.restore(part)
    return model


class _Ways(NamedTuple):
    """How one module's attention can be reached."""

    by_interface: bool
    targets: by_scope.Targets

    @property
    def are_known(self) -> bool:
        return self.by_interface or bool(self.targets.known)


def _switch(model: object, quantized: bool) -> None:
    parts, kind = _parts(model), type(model).__name__
    found = {x: _Ways(by_interface.asks(x), by_scope.find_targets(x, by_interface.models_in(x))) for x in parts}
    # A module that is given alone gets a forward pass to show that it attends. A pipeline's part need not attend.
    served = {x: ways for x, ways in found.items() if ways.are_known or (x is model and ways.targets.likely)}
    if not served:
        raise ValueError(
            f"model is a {kind}, which does not use transformers' AttentionInterface or torch's "
            "scaled_dot_product_attention"
        )
    left = {type(x) for part, ways in found.items() for x in part.modules() if x not in ways.targets.known}
    if names := sorted(x.__name__ for x in left if attends_by_itself(x)):
        warnings.warn(f"{', '.join(names)} in {kind} compute attention themselves, and stay as they are", stacklevel=3)

    restore_attention(model)
    for part, ways in served.items():
        if ways.by_interface:
            by_interface.switch(part, registry.QUANTIZED if quantized else registry.EXACT)
        by_scope.switch(part, ways.targets, quantized, checked=not ways.by_interface)


def _parts(model: object) -> list[nn.Module]:
    if isinstance(model, nn.Module):
        return [model]
    # The pipelines of diffusers have components, and those of transformers a model.
    if not (hasattr(type(model), "components") or isinstance(getattr(model, "model", None), nn.Module)):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module or a pipeline")
    return [x for x in vars(model).values() if isinstance(x, nn.Module)]
