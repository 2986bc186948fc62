"""Masks to test with, and both passes beside plain attention on the same mask spelled out."""

import math
from functools import partial

import torch
from gradient_oracle import assert_gradients
from oracle import assert_matches, plain_attention, poisoned_memory, randn


def as_mask(kept, dtype, hidden=-math.inf):
    return kept if dtype == torch.bool else torch.zeros_like(kept, dtype=dtype).masked_fill(~kept, hidden)


def spelled_out(blocks, sizes, queries, keys):
    blocks = blocks[(None,) * (4 - blocks.dim())]
    rows, columns = (
        (torch.arange(length, device=blocks.device) // size).clamp(max=count - 1)
        for length, size, count in zip((queries, keys), sizes, blocks.shape[2:])
    )
    return blocks[:, :, rows[:, None], columns]


def patchy(rng, device, shape):
    """Squares that are hidden, whole or mixed, with edges both on and off those of the tiles."""
    side = rng.choice([64, 128, 128, 150])
    kinds = torch.randint(3, (*shape[:2], *(-(-size // side) for size in shape[2:])), device=device)
    kinds = spelled_out(kinds, (side, side), *shape[2:])
    return (kinds == 0) | ((kinds == 1) & (randn(device, *shape) > -0.5))


def check_forward(flash, q, k, v, mask, plain_mask=None, **options):
    with poisoned_memory():
        out, lse = flash.lib.attention(q, k, v, mask=mask, return_lse=True, strategy=flash.strategy, **options)
    plain_mask = mask if plain_mask is None else plain_mask
    assert_matches(out, lse, q, k, v, flash.place == "emulated", mask=plain_mask, **options)
    return out


def check_both_passes(flash, q, k, v, mask, plain_mask=None, **options):
    check_forward(flash, q, k, v, mask, plain_mask, **options)
    ours = partial(flash.lib.attention, mask=mask, return_lse=True, strategy=flash.strategy, **options)
    plain = partial(plain_attention, mask=mask if plain_mask is None else plain_mask, **options)
    return assert_gradients(ours, plain, (q, k, v), emulated=flash.place == "emulated")
