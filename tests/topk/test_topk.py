"""`topk_attention` against plain attention over the gathered keys."""

import random
from functools import partial

import pytest
import torch
from gradient_oracle import assert_gradients
from oracle import LSE_TOLERANCE, assert_close_to, in_random_layout, make_qkv, poisoned_memory, randn
from topk_oracle import PLACES, draw_indices, plain_topk, spoil_first_key

pytestmark = [pytest.mark.edge, PLACES]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def check(lib, strategy, q, k, v, indices, **options):
    with poisoned_memory():
        out, lse = lib.topk_attention(q, k, v, indices, return_lse=True, strategy=strategy, **options)
    exact, exact_lse = plain_topk(q.double(), k.double(), v.double(), indices, **options)
    assert_close_to(out, exact, plain_topk(q, k, v, indices, **options)[0])
    torch.testing.assert_close(lse.double(), exact_lse, rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE)


@pytest.mark.seeds(16)
def test_the_latent_form(lib, device, strategy, seed):
    rng = random.Random(seed)
    dim, latent = [(576, 512), (512, 512), (320, 256), (160, 128)][seed % 4]
    batch, queries, heads = rng.randint(1, 2), rng.choice([1, 3]), rng.choice([3, 16, 70])
    q, k, _ = make_qkv(device, batch + 1, queries, 400, heads, 1, dim, dtype=DTYPES[seed // 4 % 2])
    k = k[:, : rng.choice([400, 301])]
    spoil_first_key(k)
    indices = draw_indices(
        device,
        batch + 1,
        queries,
        rng.choice([5, 130, 700 * (heads < 70) + 1]),
        k.shape[1],
        rng.choice([torch.int32, torch.int64]),
    )
    check(lib, strategy, q, k, k[..., :latent], indices, sinks=rng.choice([None, randn(device, heads) * 3]))


@pytest.mark.seeds(12)
def test_grouped_heads_in_any_layout(lib, device, strategy, seed):
    rng = random.Random(seed)
    (heads, kv_heads), dims = (
        rng.choice([(4, 4), (8, 2), (40, 1)]),
        rng.choice([(64, 64), (192, 128), (20, 36), (300, 300)]),
    )
    q, k, v = make_qkv(device, 2, queries := rng.choice([1, 5]), 300, heads, kv_heads, *dims, DTYPES[seed % 3])
    spoil_first_key(k, v)
    inputs = [in_random_layout(rng, x) for x in (q, k, v)] if seed % 2 else (q, k, v)
    indices = draw_indices(device, 2, queries, rng.choice([7, 200]), 300).mT.contiguous().mT
    check(
        lib, strategy, *inputs, indices, sinks=rng.choice([None, randn(device, heads)]), scale=rng.choice([None, -0.1])
    )


@pytest.mark.parametrize(("queries", "count"), [(450, 70), (135, 600), (2, 4500)])
def test_many_queries_and_long_lists(lib, device, strategy, queries, count):
    q, k, _ = make_qkv(device, 1, queries, 90, 1, 1, 576)
    check(lib, strategy, q, k, k[..., :512], draw_indices(device, 1, queries, count, 90))


def test_a_v_of_its_own_is_not_taken_for_k(lib, device, strategy):
    (q, k, other), indices = make_qkv(device, 2, 2, 50, 4, 1, 576), draw_indices(device, 2, 2, 20, 50)
    both = torch.stack([k, other])
    for v in (both[0], both[1], both[0]):
        check(lib, strategy, q, both[0], v[..., :512], indices)


@pytest.mark.parametrize(("queries", "keys", "count"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_sizes(lib, device, strategy, queries, keys, count):
    inputs = [x.requires_grad_() for x in make_qkv(device, 2, queries, keys)]
    out = lib.topk_attention(*inputs, torch.zeros(2, queries, count, device=device).int(), strategy=strategy)
    assert out.shape == inputs[0].shape
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"), [(20, 1, 576, DTYPES[0]), (6, 2, 64, DTYPES[1]), (2, 2, 96, DTYPES[2])]
)
def test_gradients(lib, patch_plans, device, strategy, heads, kv_heads, dim, dtype, with_sinks):
    for name in ("CHUNK_ELEMENTS", "GPU_CHUNK_ELEMENTS"):
        patch_plans("topk.backward", name, 5 * 70 * kv_heads * 2 * dim)
    inputs, indices = make_qkv(device, 2, 6, 90, heads, kv_heads, dim, dtype=dtype), draw_indices(device, 2, 6, 70, 90)
    spoil_first_key(*inputs[1:])

    def run(function, q, k, v, sinks=None):
        return function(q, k, v, indices, sinks=sinks)

    ours = partial(lib.topk_attention, return_lse=True, strategy=strategy)
    sinks = [randn(device, heads, dtype=dtype)] * with_sinks
    assert_gradients(
        partial(run, ours),
        partial(run, plain_topk),
        [*inputs[:2], inputs[1][..., :512] if dim == 576 else inputs[2], *sinks],
    )
