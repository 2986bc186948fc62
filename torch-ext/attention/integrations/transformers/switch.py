"""Naming our functions in one model's configs, and putting the earlier names back.

`set_attn_implementation` would miss the parts that hold a copy of a config, as T5's do, and would change every other
model that shares one.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..introspection import asks_interface
from .registry import EXACT, QUANTIZED, register_own_names

# An attribute of the modules, since `save_pretrained` would write one of a config. It holds (config, name) pairs.
_EARLIER = "_attention_implementations_before_switch"


def models_in(model: nn.Module) -> list[nn.Module]:
    return [x for x in model.modules() if _is_instance(x, "transformers.modeling_utils", "PreTrainedModel")]


def asks(model: nn.Module) -> bool:
    """Say whether some model of transformers in it gets its attention from `AttentionInterface`."""
    return any(map(_holds_asking_module, models_in(model)))


def switch(model: nn.Module, name: str) -> None:
    parts = models_in(model)
    register_own_names()
    _give_own_configs(model)
    # A part that never asks may need the masks of the implementation that it was built for.
    asking = {id(x.config) for x in parts if _holds_asking_module(x)}
    left_alone = {id(x.config) for x in parts} - asking
    for module in model.modules():
        earlier = [(x, x._attn_implementation) for x in _configs(module) if id(x) not in left_alone]
        if earlier:
            setattr(module, _EARLIER, earlier)
    for module in model.modules():
        for config, _ in vars(module).get(_EARLIER, ()):
            _name(config, name)


def restore(model: nn.Module) -> None:
    for module in model.modules():
        for config, name in vars(module).pop(_EARLIER, ()):
            if config._attn_implementation in (EXACT, QUANTIZED):
                _name(config, name)


def _name(config: Any, name: str | None) -> None:
    """Do as `set_attn_implementation` does. The property would pass the name on to all sub-configs."""
    config._attn_implementation_internal = name


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _held_configs(holder: object) -> dict[str, Any]:
    held = vars(holder).items()
    return {name: x for name, x in held if _is_instance(x, "transformers.configuration_utils", "PreTrainedConfig")}


def _configs(holder: object) -> Iterator[Any]:
    """Sub-configs count too."""
    for config in _held_configs(holder).values():
        yield config
        yield from _configs(config)


def _give_own_configs(model: nn.Module) -> None:
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, config in _held_configs(module).items():
            vars(module)[name] = copy.deepcopy(config, copies)


def _holds_asking_module(model: nn.Module) -> bool:
    return any(asks_interface(type(x)) for x in model.modules())
