"""The lines of an explanation that the dense and the ragged plans share."""

from __future__ import annotations

from collections.abc import Iterable

from ..runtime.instances import ForwardInstance
from ..runtime.tiling import round_up
from .call import Call


def kernel_note(call: Call, instance: ForwardInstance) -> str:
    return instance.name + f", once for each {instance.value_columns} columns of V" * (
        call.v.shape[-1] > instance.value_columns
    )


def padding_note(call: Call, instance: ForwardInstance) -> str:
    head_dim, value_dim = call.q.shape[-1], call.v.shape[-1]
    padded_values = round_up(value_dim, instance.value_dim)
    sizes = (("D", head_dim, round_up(head_dim, instance.head_dim)), ("Dv", value_dim, padded_values))
    padding = [f"{name} {size} to {padded}" for name, size, padded in sizes if size != padded]
    return f"{', '.join(padding)}, on chip" if padding else "none"


def copy_notes(in_place: Iterable[bool]) -> list[str]:
    names = [name for name, stays in zip(("Q", "K", "V", "out"), in_place) if not stays]
    return [f"{', '.join(names)}: rows are not contiguous and 16-byte aligned"] * bool(names)
