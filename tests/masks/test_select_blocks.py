"""`select_blocks`."""

import math
import random

import pytest
import torch
from oracle import make_qkv


def block_weights(q, k, sizes):
    queries, keys = (
        torch.stack([x.mean(1) for x in rows.double().split(size, 1)], 1) for rows, size in zip((q, k), sizes)
    )
    keys = keys.repeat_interleave(q.shape[2] // k.shape[2], 2)
    return (torch.einsum("bqhd,bkhd->bhqk", queries, keys) / math.sqrt(q.shape[3])).softmax(3)


@pytest.mark.seeds(10)
def test_keeps_the_best_blocks(lib, device, seed):
    rng = random.Random(seed)
    sizes, share = (rng.choice([7, 64]), rng.choice([16, 50])), rng.uniform(0.05, 0.95)
    q, k, _ = make_qkv(device, 2, rng.randint(1, 200), rng.randint(1, 900))
    weights = block_weights(q * 32, k, sizes)
    by_count, by_mass = (lib.select_blocks(q * 32, k, sizes, **{name: share}) for name in ("keep", "mass"))
    for kept in (by_count, by_mass):
        assert (kept.shape, kept.dtype) == (weights.shape, torch.bool)
        assert (weights.masked_fill(~kept, 2).amin(3) >= weights.masked_fill(kept, 0).amax(3) * (1 - 1e-5)).all()
    assert (by_count.sum(3) == math.ceil(share * weights.shape[3])).all()
    mass = (weights * by_mass).sum(3)
    assert (mass >= share - 1e-5).all()
    assert (mass - weights.masked_fill(~by_mass, 2).amin(3) < share + 1e-5).all()


def test_shares_at_the_edges(lib, device):
    q, k, _ = make_qkv(device, 1, 64, 640)
    assert lib.select_blocks(q * 1000, k, 64, mass=1).all()
    assert [lib.select_blocks(q, k, 64, keep=share)[0, 0].sum() for share in (1e-9, 0.3, 1)] == [1, 3, 10]
    assert lib.select_blocks(q[:, :0], k, 64, keep=0.5).shape == (1, 4, 0, 10)


@pytest.mark.usefixtures("fresh_compiler")
def test_opcheck_and_compile(lib, device):
    compiled = torch.compile(lib.select_blocks, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (300, 700):
        q, k, _ = make_qkv(device, 2, length, length)
        torch.library.opcheck(lib.ops.select_blocks, (q, k, [64, 128], None, 0.5))
        assert torch.equal(compiled(q.requires_grad_(), k, 64, keep=0.5), lib.select_blocks(q, k, 64, keep=0.5))


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (64, {}, "exactly one of keep and mass"),
        (64, {"keep": 0.5, "mass": 0.5}, "exactly one of keep and mass"),
        (64, {"keep": 0}, "keep is 0"),
        (64, {"mass": math.nan}, "mass is nan"),
        (0, {"keep": 0.5}, "must be positive"),
    ],
)
def test_bad_arguments(lib, size, options, message):
    with pytest.raises(ValueError, match=message):
        lib.select_blocks(*make_qkv("cpu")[:2], size, **options)
