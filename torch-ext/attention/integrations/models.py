"""Switching one model's attention. Whoever has a model of transformers or diffusers has loaded its library."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

from torch import nn

from ..api.sage import sageattn
from .transformers import registry, switch

Model = TypeVar("Model", bound=nn.Module)


def use_attention(model: Model) -> Model:
    """Make a model of transformers attend with our exact kernels, and return it. Other models stay as they are.

    `model` may also be a module that holds such models, as PEFT's do.
    """
    switch.switch(_require_module(model), registry.EXACT)
    return model


def use_sageattn(model: Model) -> Model:
    """Make a model of transformers or diffusers attend with `sageattn`, and return it.

    In transformers, whatever cannot be quantized runs exact attention, and so does training. A model of diffusers must
    run in float16 or bfloat16, or under autocast, and for inference only.
    """
    if _is_of_diffusers(model):
        _switch_diffusers(model, sys.modules["diffusers"])
    else:
        switch.switch(_require_module(model), registry.QUANTIZED)
    return model


def restore_attention(model: Model) -> Model:
    """Undo `use_attention` or `use_sageattn`, and return the model."""
    if _is_of_diffusers(model):
        model.reset_attention_backend()  # type: ignore[operator]
    else:
        switch.restore(_require_module(model))
    return model


def _require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a torch.nn.Module, such as pipeline.transformer"
        )
    return model


def _is_of_diffusers(model: object) -> bool:
    diffusers = sys.modules.get("diffusers")
    return diffusers is not None and isinstance(model, diffusers.ModelMixin)


def _switch_diffusers(model: Any, diffusers: Any) -> None:
    """Its list of back ends is closed, so we take the place of the kernel that "sage_hub" would download."""
    if not any(hasattr(getattr(x, "processor", None), "_attention_backend") for x in model.modules()):
        raise ValueError(f"model is a {type(model).__name__}, which does not use diffusers' attention back ends")
    dispatch = diffusers.models.attention_dispatch
    dispatch._HUB_KERNELS_REGISTRY[dispatch.AttentionBackendName.SAGE_HUB].kernel_fn = sageattn
    model.set_attention_backend("sage_hub")
