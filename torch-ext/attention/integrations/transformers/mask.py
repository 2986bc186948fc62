"""The mask function. It returns eager attention's mask, whose values are computed only if the model reads them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_private import is_exporting, without_torch_function
from .pattern import Pattern, can_read, cut_at_restarts
from .request import Request

# What a tensor can answer without its values. The rest of these are what torch.compile asks about an input.
_METADATA = frozenset(
    getattr(Tensor, name)
    for name in (
        *("dim", "size", "stride", "numel", "__len__", "is_floating_point", "is_complex", "element_size", "get_device"),
        *("storage_offset", "untyped_storage", "is_contiguous", "is_inference", "is_conj", "is_neg", "_is_view"),
        *("_is_zerotensor", "__hash__"),
    )
)
_VIEWS = ("T", "mT", "H", "mH", "data", "real")


class MaskSource:
    """What a `LazyMask` stands for, and what the layers of one forward pass have already made of it."""

    def __init__(self, request: Request, pattern: Pattern, dtype: torch.dtype, device: torch.device) -> None:
        self.request, self.pattern, self.dtype, self.device = request, pattern, dtype, device
        self.values: Tensor | None = None
        self.restarts: tuple[Tensor, Pattern] | None = None
        self.conversions: dict[tuple[torch.dtype, torch.device], MaskSource] = {}

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.request.batch_size, 1, self.request.q_length, self.request.kv_length

    def read(self) -> Tensor:
        if self.values is None:
            seen = self.request.evaluate().to(self.device) if self.pattern.dense is None else self.pattern.dense
            self.values = torch.where(seen, seen.new_zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)
        return self.values

    def may_have_changed(self) -> bool:
        """Whether the model may have written into the values, so that the pattern no longer holds."""
        values = self.values
        return values is not None and (torch.compiler.is_compiling() or values.is_inference() or values._version > 0)

    def converted(self, dtype: torch.dtype, device: torch.device) -> MaskSource:
        found = self.conversions.get((dtype, device))
        if found is None:
            found = MaskSource(self.request, self.pattern.to(device), dtype, device)
            if _may_remember():
                self.conversions[dtype, device] = found
        return found

    def cut_at_restarts(self, position_ids: Tensor) -> Pattern:
        if self.restarts is not None and self.restarts[0] is position_ids:
            return self.restarts[1]
        pattern = cut_at_restarts(self.pattern, position_ids.expand(self.request.batch_size, -1))
        if _may_remember():
            self.restarts = (position_ids, pattern)
        return pattern

    def as_tensor(self) -> LazyMask:
        mask = torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(self.shape).as_subclass(LazyMask)
        mask.source = self
        return mask


def _may_remember() -> bool:
    """A compiled checkpoint may not write to an outer object. The compiler merges the layers' equal ops anyway."""
    return not (torch.compiler.is_compiling() and torch.is_grad_enabled())


class LazyMask(Tensor):
    """(B, 1, Sq, Sk), with 0 where a query sees a key and the dtype's minimum elsewhere. Its own memory is one NaN."""

    source: MaskSource

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # generate(), checkpointing, device maps and mixed precision pass a mask on through these.
        if func is Tensor.contiguous or func is Tensor.detach:
            return args[0]
        if func is Tensor.to and isinstance(args[0], LazyMask) and not args[0].source.may_have_changed():
            source = args[0].source
            target = torch.empty(0, dtype=source.dtype, device=source.device).to(*_values(args[1:]), **kwargs)
            if (target.dtype, target.device) == (source.dtype, source.device) and not kwargs.get("copy"):
                return args[0]
            if target.is_floating_point() and not kwargs.get("copy"):
                return source.converted(target.dtype, target.device).as_tensor()
        if _needs_no_values(func):
            with without_torch_function():
                return func(*args, **kwargs)
        return func(*_values(args), **{name: _values(value) for name, value in kwargs.items()})


def _needs_no_values(func: Any) -> bool:
    if func in _METADATA:
        return True
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
    return is_property and not any(func == getattr(Tensor, name).__get__ for name in _VIEWS)


def _values(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return type(argument)([_values(x) for x in argument])
    return argument.source.read() if isinstance(argument, LazyMask) else argument


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] | None = None,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> Tensor | None:
    """Has the arguments of transformers' mask functions. Only those for bidirectional masks pass their skip flag."""
    masking = sys.modules["transformers.masking_utils"]
    rule = masking.causal_mask_function if mask_function is None else mask_function
    bare_causal, bare_bidirectional = rule is masking.causal_mask_function, rule is masking.bidirectional_mask_function
    causal = bare_causal or (allow_is_bidirectional_skip is None and not bare_bidirectional)
    omissible = allow_is_bidirectional_skip and (local_size is None or kv_length < local_size)
    if omissible and attention_mask is None:
        return None
    size = None if bare_causal or bare_bidirectional else local_size
    chunked = size is not None and size == getattr(config, "attention_chunk_size", None)
    may_skip = allow_is_causal_skip if causal else bool(allow_is_bidirectional_skip)
    # Without a size, a rule that is not bare has some other part.
    only_local = bare_causal or bare_bidirectional or (may_skip and size is not None and not (chunked or use_vmap))

    # A static cache advances its length in place.
    offset = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset
    sizes = (batch_size, q_length, kv_length, offset, kv_offset)
    stable = causal and q_length == 1 and not allow_is_causal_skip
    request = Request(*sizes, rule, attention_mask, use_vmap, device, causal, size, only_local, stable)
    sample = torch.empty(0, device=device)
    source = MaskSource(request, request.pattern(can_read(sample)), dtype, sample.device)
    if omissible and source.pattern.kept is None and source.pattern.dense is None:
        return None
    # Fake tensors and exported programs have no room for a subclass.
    if type(sample) is not Tensor or is_exporting() or 0 in sizes[:3]:
        return source.read()
    return source.as_tensor()
