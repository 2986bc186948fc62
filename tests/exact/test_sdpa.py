"""`scaled_dot_product_attention` against torch's own."""

import math
import random

import pytest
import torch
from oracle import assert_close_to, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def check(function, q, k, v, attn_mask=None, is_causal=False, **options):
    out = function(q, k, v, attn_mask, is_causal=is_causal, **options)
    if attn_mask is not None and is_causal:
        # torch's plain route takes only one of the two.
        future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
        attn_mask, is_causal = (
            torch.where(future, False if attn_mask.dtype == torch.bool else -math.inf, attn_mask),
            False,
        )

    def through_torch(dtype):
        mask = attn_mask if attn_mask is None or attn_mask.dtype == torch.bool else attn_mask.to(dtype)
        with sdpa_kernel(SDPBackend.MATH):
            return scaled_dot_product_attention(
                q.to(dtype), k.to(dtype), v.to(dtype), mask, is_causal=is_causal, **options
            )

    assert_close_to(out, through_torch(torch.float64), through_torch(q.dtype))


def shuffled(rng, tensor):
    order = rng.sample(range(tensor.dim()), tensor.dim())
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.dim())])


@pytest.mark.seeds(120)
def test_random_calls_mean_what_they_do_in_torch(lib, device, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
    queries, keys = (rng.choice([1, 7, 64, 130, 300]) for _ in range(2))
    dim, value_dim = (rng.choice([8, 20, 64, 128, 160]) for _ in range(2))
    leading = [*(rng.randint(1, 3) for _ in range(3)), 6][rng.choice([0, 1, 2, 2, 2, 3, 4]) :]
    grouped = bool(leading) and rng.random() < 0.4

    def make(*shape):
        tensor = randn(device, *shape, dtype=dtype)
        return shuffled(rng, tensor) if rng.random() < 0.4 else tensor

    def broadcast(sizes, chance):
        return [1 if rng.random() < chance else size for size in sizes]

    q_leading, k_leading, v_leading = (broadcast(leading, 0.15) for _ in range(3))
    if grouped:
        q_leading[-1], k_leading[-1] = 6, rng.choice([1, 2, 3])
        v_leading[-1] = rng.choice([k_leading[-1], k_leading[-1], 2])
    q, k, v = make(*q_leading, queries, dim), make(*k_leading, keys, dim), make(*v_leading, keys, value_dim)
    scored = torch.broadcast_shapes(q_leading, [*k_leading[:-1], 6] if grouped else k_leading)
    bias = make(*broadcast([*scored, queries, keys], 0.4)[rng.randint(0, len(scored)) :])
    mask = rng.choice([None, bias, bias > -0.5, bias.float().masked_fill(bias < -0.5, -math.inf)])
    options = {"is_causal": rng.random() < 0.4, "scale": rng.choice([None, 0.05]), "enable_gqa": grouped}
    check(lib.scaled_dot_product_attention, q, k, v, mask, **options)


def test_causal_aligns_top_left(lib, device):
    values = torch.arange(5, device=device).bfloat16()[:, None].expand(5, 8)
    out = lib.scaled_dot_product_attention(values[:2] * 0, values, values, is_causal=True)
    assert out[:, 0].tolist() == [0, 0.5]


@pytest.mark.parametrize("shape", [(0, 2, 5, 7), (2, 0, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0), (0, 3, 2, 5, 7)])
def test_empty_input(lib, device, shape):
    *leading, queries, keys = shape
    q, k = randn(device, *leading, queries, 8), randn(device, *leading, keys, 8)
    assert torch.equal(lib.scaled_dot_product_attention(q, k, k), torch.zeros_like(q))


@pytest.mark.parametrize("leading", [(), (2, 4), (2, 3, 4)])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_all_lengths(lib, device, leading):
    torch.compiler.reset()
    compiled = torch.compile(lib.scaled_dot_product_attention, fullgraph=True, dynamic=True)
    for length in (130, 200, 333):
        q, k, v = (randn(device, *leading, rows, 32) for rows in (length, length + 7, length + 7))
        check(compiled, q, k, v, randn(device, length, length + 7) > 0, is_causal=True)


def test_follows_autocast_in_both_passes(lib, device, dtype):
    q = randn(device, 2, 4, 50, 32, dtype=torch.float32)
    bias = torch.zeros(50, 50, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        out = lib.scaled_dot_product_attention(q.requires_grad_(), q, q, bias)
    assert out.dtype == dtype
    exact = torch.nn.functional.scaled_dot_product_attention(*[q.double()] * 3, bias.double())
    for found, expected in zip(*(torch.autograd.grad(x.sum(), (q, bias)) for x in (out, exact))):
        assert (found - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


def test_a_mask_is_not_expanded_over_leading_dimensions(lib):
    class Masks(torch.utils._python_dispatch.TorchDispatchMode):
        storages = frozenset()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.storages |= {x.untyped_storage().data_ptr() for x in args if getattr(x, "dtype", None) == torch.bool}
            return function(*args, **(kwargs or {}))

    q, mask = randn("cpu", 2, 3, 4, 9, 8), randn("cpu", 2, 1, 1, 9, 9) > 0
    with Masks() as seen:
        lib.scaled_dot_product_attention(q, q, q, mask)
    assert seen.storages == {mask.data_ptr()}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"query": x[0, 0, 0]}, ValueError, r"query has shape \(8,\)"),
        (lambda x: {"query": x.double()}, TypeError, "query is float64"),
        (lambda x: {"value": x.half()}, TypeError, "value is float16; it must be bfloat16"),
        (lambda x: {"key": x[..., :4]}, ValueError, "key has head size 4"),
        (lambda x: {"value": x[:, :, :4]}, ValueError, "value has length 4"),
        (lambda x: {"key": x[:, :2], "value": x[:, :2]}, ValueError, "must broadcast.*enable_gqa"),
        (lambda x: {"key": x[:, :4], "value": x[:, :4], "enable_gqa": True}, ValueError, "4 heads; that must divide"),
        (lambda x: {"key": x[:, :4], "value": x[:, :2], "enable_gqa": True}, ValueError, "4 and 2 heads"),
        (lambda x: {"attn_mask": x}, ValueError, r"attn_mask has shape \(2, 6, 9, 8\)"),
        (lambda x: {"attn_mask": x[..., :1].int()}, TypeError, "attn_mask is int32"),
        (lambda x: {"dropout_p": 1.1}, ValueError, "dropout_p is 1.1"),
        (lambda x: {"is_causal": "yes"}, TypeError, "is_causal is 'yes'"),
    ],
)
def test_fault_is_named(lib, device, change, error, message):
    x = randn(device, 2, 6, 9, 8)
    with pytest.raises(error, match=message):
        lib.scaled_dot_product_attention(**{"query": x, "key": x, "value": x, **change(x)})
