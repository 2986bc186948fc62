"""A query with its top-k keys is a decode on pages of one key. This makes its page table, and runs MLA on that."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..exact.arguments import check_count
from ..exact.ragged.pieces import in_a_run
from ..mla.call import Call as MlaCall
from ..mla.dense_decode import split_latent
from ..mla.launch import Extras, view
from ..mla.plan import choose_plan
from ..runtime.operand import Array, Operand
from ..runtime.program import Arguments, Program
from ..runtime.staging import contiguous


class Selection(NamedTuple):
    """Entries below 0, from `keys` on, or past their sequence's length select nothing."""

    indices: Array  # (B, Sq, k)
    keys: int
    lengths: Array = None  # (B,)


class Listing(NamedTuple):
    table: Operand  # (B * Sq, k)
    counts: Operand
    counter: Operand  # zeroed


def list_keys(
    program: Program, first: Selection, extra: Selection | None = None, steps: tuple[int, int] = (0, 1)
) -> Listing:
    """`steps` are the pages from one sequence to the next, and from one key to the next."""
    sequences, queries, width = first.indices.shape
    rows, width = sequences * queries, width + (extra.indices.shape[2] if extra else 0)
    check_count("indices", rows * width)
    listing = Listing(*(program.scratch(shape, torch.int32) for shape in ((rows, width), (rows,), (1,))))
    arguments = {
        "indices": _indices(program, first),
        "extra_indices": extra and _indices(program, extra),
        "sequences": sequences,
        "queries": queries,
        **dict(zip(("sequence_step", "key_step"), steps)),
        **dict(zip(("table", "counts", "zeroed"), listing)),
    }
    program.launch("list_keys", arguments)
    return listing


def attend_as_mla(
    program: Program,
    q: Operand,
    pages: Operand,
    listing: Listing,
    results: tuple[Operand, Operand],
    sinks: Operand | None,
    options: tuple[float, str],
    extras: Extras,
) -> None:
    """`pages` is (count, 1, D), `results` are the output and the lse, and `options` the scale and the strategy."""
    assert program.gpu is not None
    (out, lse), (scale, strategy), extras = results, options, extras._replace(counter=listing.counter)
    inputs = (*split_latent(in_a_run(program, q), out.shape[-1]), *split_latent(pages, out.shape[-1]))
    call = MlaCall._make((*inputs, None, None, *listing[:2], sinks, *(None,) * 4, scale, False, strategy, 0))
    choose_plan(call, program.gpu, extras).write(program, call, in_a_run(program, out), lse, extras)


def _indices(program: Program, selection: Selection) -> Arguments:
    indices = selection.indices
    return {
        "entries": view(indices),
        "count": indices.shape[2],
        "are_int64": indices.dtype == torch.int64,
        "lengths": contiguous(program, selection.lengths),
        "keys": selection.keys,
    }
