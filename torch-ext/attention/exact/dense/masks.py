"""How the kernels read a mask, and the launch that lists the key tiles which it leaves."""

from __future__ import annotations

import math

import torch

from ...runtime.instances import ARCHS, MASK_DTYPES, ForwardInstance, ListTiles
from ...runtime.operand import Operand, dtype_name
from ...runtime.program import Arguments, Program
from ...runtime.staging import copied
from ...runtime.tiling import ceil_div
from ..call import Call

ENTRY = torch.int32
_FIELDS = ("kind", "sequence_stride", "head_stride", "row_stride", "key_stride")
_MASK_FIELDS = tuple(f"mask_{name}" for name in _FIELDS)
_LIST_FIELDS = ("list_sequence_stride", "list_head_stride", "list_row_stride")
NO_MASK = dict.fromkeys(("mask", "lists", *_MASK_FIELDS, *_LIST_FIELDS), 0)


def readable_mask(program: Program, mask: Operand) -> Operand:
    """Return a 4-D view without expanded dimensions. A dtype that the kernels lack is converted, at that size."""
    stored = _unexpanded(mask)
    return stored if dtype_name(mask.dtype) in MASK_DTYPES else copied(program, stored, torch.float32)


def list_tiles(program: Program, call: Call, instance: ForwardInstance) -> Arguments:
    """Add the launch, and return the attention kernel's arguments for the mask and its lists."""
    assert program.gpu is not None
    mask = readable_mask(program, call.mask)
    lists = program.scratch(_list_shape(call, instance), ENTRY)
    fields = (MASK_DTYPES.index(dtype_name(mask.dtype)), *mask.byte_strides())
    shared = {"mask": mask, "lists": lists, **dict(zip(_LIST_FIELDS, lists.byte_strides()))}
    arguments = {
        **shared,
        **dict(zip(_FIELDS, fields)),
        **dict(zip(("diagonal", "lowest"), call.bounds())),
        **dict(zip(("sequences", "heads", "row_tiles"), lists.shape)),
        "queries": call.queries,
        "keys": call.capacity,
        "tile_rows": instance.tile_rows,
        "tile_keys": instance.tile_keys,
    }
    program.launch(ListTiles(ARCHS[program.gpu.capability.major]).name, arguments)
    return shared | dict(zip(_MASK_FIELDS, fields))


def describe_mask(call: Call, instance: ForwardInstance) -> str:
    read = "read in place" if dtype_name(call.mask.dtype) in MASK_DTYPES else "converted to float32"
    size = ENTRY.itemsize * math.prod(_list_shape(call, instance))
    return f"{read}; a first launch lists the key tiles that it leaves, in {size} bytes"


def with_four_dims(mask: Operand) -> Operand:
    missing = 4 - len(mask.shape)
    return mask.as_strided((1,) * missing + mask.shape, (0,) * missing + mask.strides)


def _unexpanded(mask: Operand) -> Operand:
    mask = with_four_dims(mask)
    return mask.as_strided([size if stride else 1 for size, stride in zip(mask.shape, mask.strides)], mask.strides)


def _list_shape(call: Call, instance: ForwardInstance) -> tuple[int, int, int, int]:
    """The lists are (sequences, heads, row tiles, a count and the entries), with 1 where one list serves all."""
    (sequences, heads, rows, _), queries, keys = _unexpanded(call.mask).shape, call.queries, call.capacity
    rows_differ = rows > 1 or call.bounds() != (keys, -queries)
    row_tiles = ceil_div(queries, instance.tile_rows) if rows_differ else 1
    return sequences, heads, row_tiles, 1 + ceil_div(keys, instance.tile_keys)
