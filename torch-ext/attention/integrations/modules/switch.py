"""Wrapping the methods of one model's modules, and unwrapping them.

Forward hooks would not do: an interrupt skips the one that leaves the mode, and the compiler reuses a graph whatever
hooks a module has. The wrappers lie as near to attention as they can, so that a checkpoint runs them again.
"""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...runtime.torch_private import REPLICATING_METHOD, constant_when_compiled, without_lasting_effects
from ..introspection import asks_interface
from .finding import FLEX, MULTI_HEAD, attending_methods
from .scope import Scope, active_scope, expose_flex_attention, has_served
from .stock import attend_directly, is_stock_attention

# Attributes of a module: the name of its switch, and what that has replaced. Others may wrap our wrapper, which then
# has to stay, so it acts only while the name is there.
_SWITCH, _REPLACED = "_attention_switch", "_replaced_by_attention_switch"
# With other values, timm's modules compute attention themselves, and torch's encoder passes by its attention module.
_SETTINGS = {"fused_attn": True, "activation_relu_or_gelu": 0, "use_nested_tensor": False}
# The code of these libraries' modules shows whether they attend.
_READABLE = ("torch", "torchvision", "diffusers", "timm")


class Targets(NamedTuple):
    """The methods to wrap, by module."""

    known: dict[nn.Module, list[str]]  # whose code leads to torch's attention
    likely: dict[nn.Module, list[str]]  # which may reach it in a way that their code does not show
    calls_flex: bool


def find_targets(model: nn.Module, of_transformers: Iterable[nn.Module]) -> Targets:
    """Models of transformers ask `MultiheadAttention` for weights that they do not use, so there it stays as it is."""
    theirs = {x for part in of_transformers for x in part.modules()}
    known, calls_flex = {}, False
    for module, found in attending_methods(x for x in model.modules() if not asks_interface(type(x))).items():
        if names := [name for name, x in found.items() if module not in theirs or x - {MULTI_HEAD, FLEX}]:
            known[module], calls_flex = names, calls_flex or any(FLEX in found[name] for name in names)
    others = [x for x in model.modules() if x not in theirs and x not in known]
    if found_parts := known.keys() | theirs:
        likely = [x for x in others if _looks_like_attention(x) and found_parts.isdisjoint(x.modules())]
    else:
        likely = [x for x in others if type(x).__module__.partition(".")[0] not in _READABLE]
    return Targets(known, {x: ["forward"] for x in likely}, calls_flex)


def switch(model: nn.Module, targets: Targets, quantized: bool, checked: bool) -> None:
    """If `checked`, the model's first forward pass raises unless it reached our attention."""
    name = uuid.uuid4().hex
    if targets.calls_flex:
        expose_flex_attention()
    for module, methods in (targets.known | targets.likely).items():
        for method in methods:
            is_stock = method == "forward" and method not in vars(module) and is_stock_attention(module)
            run = _directly if is_stock else _in_scope
            _wrap(module, method, name, functools.partial(run, quantized=quantized))
    for module in model.modules():
        for setting in _SETTINGS.keys() & vars(module).keys():
            if isinstance(vars(module)[setting], int) and any(part in targets.known for part in module.modules()):
                _replace(module, setting, _SETTINGS[setting], _stash(module, setting, name))
        if hasattr(type(module), "reset_attention_backend"):
            _wrap(module, "reset_attention_backend", name, _reset)
    if checked:
        _wrap(model, "forward", name, _checked)
    for module in model.modules():
        if _SWITCH in vars(module):
            _wrap(module, REPLICATING_METHOD, name, _replicate)


def restore(model: nn.Module) -> None:
    for module in model.modules():
        own = vars(module)
        own.pop(_SWITCH, None)
        for name, ours, stash in reversed(own.pop(_REPLACED, ())):
            if own.get(name) is ours:
                del own[name]
                own.update({name: own.pop(stash)} if stash else {})


def _looks_like_attention(module: nn.Module) -> bool:
    """In diffusers, a module may get another processor later."""
    name = type(module).__name__.lower()
    return "attention" in name or "attn" in name or hasattr(module, "processor")


def _wrap(module: nn.Module, name: str, switch: str, run: Callable[..., Any]) -> None:
    """`run` takes the module, the switch, the method, and its arguments and keywords.

    The wrapper is a bound method, so a copy of the module gets its own, and repeated blocks still share one graph.
    """
    function, stash = getattr(type(module), name), _stash(module, name, switch)

    @functools.wraps(function)
    def wrapper(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        current = function if _still_has(type(self), name, function) else getattr(type(self), name)
        method = getattr(self, stash) if stash else functools.partial(current, self)
        if getattr(self, _SWITCH, None) != switch:
            return method(*arguments, **keywords)
        return run(self, switch, method, arguments, keywords)

    # Unpickling asks the class for a method of this name.
    wrapper.__name__ = name
    vars(module)[_SWITCH] = switch
    _replace(module, name, MethodType(wrapper, module), stash)


@constant_when_compiled
def _still_has(kind: type, name: str, function: object) -> bool:
    """A class may be patched or swapped later. The compiler cannot itself look up a method in diffusers' classes."""
    return getattr(kind, name) is function


def _stash(module: nn.Module, name: str, switch: str) -> str:
    """Keep the module's own value of an attribute, if it has one, and return the name that this now has."""
    own = vars(module)
    if name not in own:
        return ""
    stash = f"_{name}_before_{switch}_{len(own.get(_REPLACED, ()))}"
    own[stash] = own[name]
    return stash


def _replace(module: nn.Module, name: str, value: object, stash: str) -> None:
    vars(module).setdefault(_REPLACED, []).append((name, value, stash))
    vars(module)[name] = value


def _in_scope(module: nn.Module, switch: str, method: Any, arguments: Any, keywords: Any, quantized: bool) -> Any:
    scope = Scope(switch, quantized)
    if torch.compiler.is_dynamo_compiling():
        return without_lasting_effects(_call_in, scope, method, arguments, keywords)
    # A second mode would double the tax.
    if scope.is_like(active_scope()):
        return method(*arguments, **keywords)
    return _call_in(scope, method, arguments, keywords)


def _directly(module: nn.Module, switch: str, method: Any, arguments: Any, keywords: Any, quantized: bool) -> Any:
    """In a compiled graph, a mode costs nothing."""
    if not torch.compiler.is_compiling() and is_stock_attention(module):
        result = attend_directly(module, Scope(switch, quantized).attend, *arguments, **keywords)
        if result is not None:
            return result
    return _in_scope(module, switch, method, arguments, keywords, quantized)


def _call_in(scope: Scope, method: Any, arguments: Any, keywords: Any) -> Any:
    with scope:
        return method(*arguments, **keywords)


def _reset(model: nn.Module, switch: str, method: Any, arguments: Any, keywords: Any) -> None:
    """This is how a user of diffusers asks for the default attention."""
    method(*arguments, **keywords)
    restore(model)


def _replicate(module: nn.Module, switch: str, method: Any, arguments: Any, keywords: Any) -> Any:
    """`DataParallel` makes shallow copies, whose wrappers would still call this module with its weights."""
    replica = method(*arguments, **keywords)
    own = vars(replica)
    wrappers = [x for _, x, _ in own[_REPLACED]]
    # A wrapper may lie in the stash of another.
    for name, value in own.items():
        if isinstance(value, MethodType) and value in wrappers:
            own[name] = MethodType(value.__func__, replica)
    return replica


def _checked(model: nn.Module, switch: str, method: Any, arguments: Any, keywords: Any) -> Any:
    result = method(*arguments, **keywords)
    # A part may have been switched again since.
    if not has_served(switch) and all(getattr(x, _SWITCH, switch) == switch for x in model.modules()):
        raise RuntimeError(
            f"model is a {type(model).__name__}, whose forward pass never called torch's scaled_dot_product_attention, "
            "so none of it ran on org/attention. Switch it with its default back end and processor, or call "
            "restore_attention"
        )
    return result
