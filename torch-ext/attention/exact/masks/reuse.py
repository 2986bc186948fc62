"""Spares a model's later layers the preparing of a `BlockMask` that they share with the first.

A `mask_mod` may close over anything, and that may change. So each call runs it on one score, and the last `Mask` is
used only if it called the same functions on the same values. A tensor's version would not show every write.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...runtime.torch_private import indexing_as_in_flex, is_transformed, is_wrapped_by_transform
from .flex import from_block_mask, has_rule, lists_of
from .prepared import Mask

# A rule that reads more, such as a dense mask, costs as much to compare as to evaluate.
MAX_COMPARED_BYTES = 2**26
_CONSTANTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout)


class _Kept(NamedTuple):
    circumstances: list[Any]
    values: Tensor
    mask: Mask


_KEPT: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


def prepare_or_reuse(name: str, source: Any, batch: tuple[int, int]) -> Mask:
    found = None if is_transformed() or not has_rule(source) else _all_that_decides(source, batch)
    if found is None:
        return from_block_mask(name, source, batch)
    (circumstances, values), kept = found, _KEPT.get(source)
    if kept is None or kept.circumstances != circumstances or not torch.equal(kept.values, values):
        kept = _KEPT[source] = _Kept(circumstances, values, from_block_mask(name, source, batch))
    return kept.mask


def _all_that_decides(source: Any, batch: tuple[int, int]) -> tuple[list[Any], Tensor] | None:
    """Return what the host can compare, and the bytes of all tensors that are read. None if that cannot be known."""
    device, recorder = source.kv_indices.device, _Recorder()

    def recorded(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        recorder.count_as_made((sequence, head, query, key))
        with recorder:
            result = source.mask_mod(sequence, head, query, key)
        recorder.note(result)
        return result

    origin = torch.zeros(4, 1, dtype=torch.int64, device=device).unbind()
    with indexing_as_in_flex():
        torch.vmap(recorded)(*origin)
    recorder.note((lists_of(source), source.seq_lengths, source.BLOCK_SIZE, batch))
    if not recorder.is_complete or sum(x.numel() * x.element_size() for x in recorder.read) > MAX_COMPARED_BYTES:
        return None
    # A `Mask` from inference mode cannot be saved for a backward pass, and its memory belongs to one stream.
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    state = device, stream, torch.is_inference_mode_enabled(), torch.get_default_dtype()
    autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    flat = (x.detach().clone(memory_format=torch.contiguous_format).view(-1) for x in recorder.read)
    return [state, autocast, recorder.notes], torch.cat([x.view(torch.uint8).to(device) for x in flat])


class _Recorder(TorchFunctionMode):
    """Notes each function with its arguments, and collects the tensors that come from outside."""

    def __init__(self) -> None:
        self.notes: list[Any] = []
        self.read: list[Tensor] = []
        self.is_complete = True
        # Holding the tensors keeps their ids apart.
        self._numbers: dict[int, tuple[int, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.notes.append(func)
        self.note((args, list((kwargs or {}).items())))
        result = func(*args, **(kwargs or {}))
        self.count_as_made(result if isinstance(result, (tuple, list)) else (result,))
        return result

    def count_as_made(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self._numbers.setdefault(id(value), (len(self._numbers), value))

    def note(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if id(value) not in self._numbers:
                self.count_as_made((value,))
                self.read.append(value)
                self.is_complete &= type(value) in (Tensor, torch.nn.Parameter) and not is_wrapped_by_transform(value)
                self.notes.append((value.shape, value.dtype))
            self.notes.append(self._numbers[id(value)][0])
        elif isinstance(value, (tuple, list, slice)):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            self.notes.append((type(value), len(parts)))
            for part in parts:
                self.note(part)
        else:
            self.is_complete &= type(value) in _CONSTANTS
            self.notes.append(repr(value))
