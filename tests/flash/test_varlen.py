"""`flash_attn_varlen_func`."""

import math
import random

import pytest
import torch
from oracle import in_random_layout, randn
from ragged_oracle import paged, random_options

UNEVEN = [(1, 1), (200, 200), (0, 7), (3, 330), (70, 0), (130, 20), (1, 500), (65, 257)]


@pytest.mark.edge
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("page_size", [None, 16, 3])
def test_uneven_lengths(flash, causal, page_size, dtype):
    flash.check_varlen(*flash.sequences(UNEVEN, dtype=dtype), page_size, causal=causal)


@pytest.mark.edge
@pytest.mark.seeds(24)
def test_random_calls(flash, seed):
    rng = random.Random(seed)
    lengths = [(int(2 ** rng.uniform(-1, 7.6)), int(2 ** rng.uniform(-1, 8.6))) for _ in range(rng.randint(1, 5))]
    kv_heads, group, dim = rng.choice([1, 2]), rng.choice([1, 3, 4]), rng.choice([5, 40, 64, 96, 128, 160, 256])
    value_dim, dtype = rng.choice([dim, rng.randint(1, 256)]), rng.choice([torch.bfloat16, torch.half, torch.float])
    inputs = flash.sequences([*lengths, (2, 9)], kv_heads * group, kv_heads, dim, value_dim, dtype)
    options = random_options(rng, flash.device, len(lengths) + 1, kv_heads * group)
    flash.check_varlen(*inputs, rng.choice([None, None, 1, 8, 24, 256]), rng.choice([0, 0, 1, 3]), **options)


@pytest.mark.edge
@pytest.mark.seeds(4)
def test_any_strides(flash, seed):
    rng, (qs, ks, vs) = random.Random(seed), flash.sequences([(90, 100), (2, 70)])
    k, v, table = paged(ks, vs, 16)
    q, k, v = (in_random_layout(rng, x) for x in (torch.cat(qs)[None], k, v))
    offsets = [flash.offsets(x).repeat_interleave(2)[::2] for x in (qs, ks)]
    table = table.T.contiguous().T if seed % 2 else torch.cat([table, table], 1)[:, : table.shape[1]]
    flash.assert_right(flash.varlen(q[0], k, v, *offsets, 90, 100, block_table=table), qs, ks, vs)


@pytest.mark.edge
@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nan_in_a_neighbour_stays_there(flash, queries, dtype):
    qs, ks, vs = flash.sequences([(queries, 37)] * 3, dtype=dtype)
    for x in (qs, ks, vs):
        x[0].fill_(math.nan), x[2].fill_(math.nan)
    out, lse = flash.varlen_of(qs, ks, vs, causal=True)
    own = slice(queries, 2 * queries)
    flash.assert_right((out[own], lse[:, own]), qs[1:2], ks[1:2], vs[1:2], causal=True)


@pytest.mark.edge
@pytest.mark.parametrize("queries", [2, 100])
def test_rows_outside_the_offsets_give_zero(flash, queries):
    qs, ks, vs = flash.sequences([(70, 0), (queries, 50), (150, 0)])
    sinks, offsets = randn(flash.device, 4), (flash.ints([70, 70 + queries]), flash.ints([0, 50]))
    flash.assert_right(
        flash.varlen(torch.cat(qs), ks[1], vs[1], *offsets, queries, 50, s_aux=sinks), qs, ks, vs, s_aux=sinks
    )


@pytest.mark.edge
def test_empty_inputs(flash):
    flash.check_varlen(*flash.sequences([(0, 4), (3, 0), (2, 5)]))
    for lengths in ([(0, 4)], [(3, 0)], [(0, 0)]):
        qs, ks, vs = flash.sequences(lengths)
        for out, lse in (flash.varlen_of(qs, ks, vs), flash.varlen(qs[0], ks[0], vs[0], *[flash.ints([0])] * 2, 0, 0)):
            assert torch.equal(out, torch.zeros_like(qs[0]))
            assert torch.equal(lse, torch.full((4, len(out)), -math.inf, device=flash.device))


@pytest.mark.edge
@pytest.mark.parametrize("longest", [0, 1, 40, 2**40, "tensor"])
def test_max_seqlen_cannot_make_the_result_wrong(flash, longest):
    qs, ks, vs = flash.sequences([(100, 600), (1, 300)])
    longest = flash.ints(1) if longest == "tensor" else longest
    result = flash.varlen(*map(torch.cat, (qs, ks, vs)), flash.offsets(qs), flash.offsets(ks), longest, longest)
    flash.assert_right(result, qs, ks, vs)


@pytest.mark.parametrize("num_splits", [1, 4])
@pytest.mark.parametrize("lengths", [(2, 700), (40, 600), (150, 150)])
def test_given_splits_make_a_sequence_independent_of_its_batch(flash, lengths, num_splits):
    inputs, options = flash.sequences([(300, 300), (1, 9), lengths]), {"causal": True, "num_splits": num_splits}
    out, lse = flash.varlen_of(*inputs, **options)
    alone, lse_alone = flash.varlen_of(*(x[2:] for x in inputs), **options)
    assert torch.equal(out[301:], alone)
    assert torch.equal(lse[:, 301:], lse_alone)


def test_more_sequences_than_the_schedule_has_threads(flash):
    count = 70000 if flash.place == "cuda" else 1100
    q, k, v = (randn(flash.device, 2 * count, 1, 8) for _ in range(3))
    offsets = flash.ints(range(0, 2 * count + 1, 2))
    out, lse = flash.varlen(q, k, v, offsets, offsets, 2, 2)
    for rows in (slice(0, 40), slice(-40, None)):
        flash.assert_right((out[rows], lse[:, rows]), *(x[rows].split(2) for x in (q, k, v)))
    assert out.isfinite().all()


@pytest.mark.edge
@pytest.mark.parametrize("longest", [1, 200])
def test_bad_offsets_on_a_gpu_give_nan(flash_kernels, longest):
    flash = flash_kernels
    qs, ks, vs = flash.sequences([(100, 100)] * 3)
    inputs, good = list(map(torch.cat, (qs, ks, vs))), flash.offsets(qs)
    out, lse = flash.varlen(*inputs, flash.ints([0, 300, -(2**31), 2**31 - 1]), good, longest, 100)
    assert out.isnan().all()
    assert lse.isnan().all()
    for last in (301, 199, -(2**31), 2**31 - 1):
        out, lse = flash.varlen(*inputs, good, flash.ints([0, 100, 200, last]), longest, 100)
        flash.assert_right((out[:200], lse[:, :200]), qs[:2], ks[:2], vs[:2])
        assert out[200:].isnan().all()
        assert lse[:, 200:].isnan().all()
