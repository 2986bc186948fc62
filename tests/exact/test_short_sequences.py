"""Many short sequences, which get small tiles, and one kernel for the whole backward pass where they fit it."""

import math
import random
from functools import partial

import pytest
import torch
from gradient_oracle import assert_gradients, check_gradients, gradients
from mask_oracle import as_mask, check_forward
from oracle import in_random_layout, make_qkv, plain_attention, randn, relative_l2
from ragged_oracle import Flash, expected

pytestmark = pytest.mark.edge


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def full_gpu(request, lib, patch_plans, make_gpu):
    """A GPU so small that a few sequences fill it."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    patch_plans("runtime.device", "gpu_of", lambda _: make_gpu(multiprocessors=1))
    return Flash(lib, request.param, "auto")


def random_mask(rng, q, keys):
    shape = [rng.choice([1, size, size]) for size in (q.shape[0], q.shape[2], q.shape[1])] + [keys]
    kept, dtype = randn(q.device, *shape) > -1, rng.choice([q.dtype, q.dtype, torch.float32])
    bias = as_mask(kept, dtype) + randn(q.device, *shape).mul(4).round().div(4).to(dtype)
    return in_random_layout(rng, rng.choice([kept, bias, bias]))


@pytest.mark.seeds(40)
def test_random_calls(full_gpu, seed):
    rng = random.Random(seed)
    queries = rng.choice([16, 32, 49, 64, rng.randint(2, 100)])
    keys, dim = rng.choice([queries, queries, rng.randint(2, 100)]), rng.choice([8, 20, 32, 40, 64, 64, 128])
    sizes = (rng.randint(2, 7), queries, keys, 2, rng.choice([1, 2, 2, 2]), dim, rng.choice([dim, 24]))
    inputs = [
        in_random_layout(rng, x) for x in make_qkv(full_gpu.device, *sizes, rng.choice([torch.bfloat16, torch.half]))
    ]
    mask = random_mask(rng, inputs[0], keys) if seed % 4 else None
    options = rng.choice([{}, {}, {"causal": True}, {"window": (9, 3), "scale": -0.2}, {"softcap": 3.0}])
    learnt = ["mask"] * (mask is not None and mask.is_floating_point() and seed % 3 > 0)
    check_forward(full_gpu, *inputs, mask, **options)
    check_gradients(full_gpu, *inputs, learnt, mask=mask, **options)


@pytest.mark.parametrize("length", [16, 30, 49])
def test_dropout_with_a_learned_bias(lib, full_gpu, length):
    q, k, v = make_qkv(full_gpu.device, 9, length, length, 2, 2, 32)
    options = {"dropout_p": 0.25, "seed": torch.tensor([7], device=q.device), "return_lse": True}
    identity = torch.eye(length, device=q.device)[None, :, None].expand(9, -1, 2, -1)
    weights = lib.ops.attention(q.float() * 0, k.float(), identity, strategy="reference", **options)[0]
    plain = partial(plain_attention, dropout=(weights.transpose(1, 2) > 0) / 0.75)
    assert_gradients(partial(lib.ops.attention, **options), plain, (q, k, v))
    inputs = (q, k, v, randn(q.device, 2, length, length))
    assert_gradients(
        lambda *x: lib.ops.attention(*x[:3], mask=x[3], **options), lambda *x: plain(*x[:3], mask=x[3]), inputs
    )


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.bfloat16).min, -math.inf])
def test_rows_that_are_wholly_low(lib, full_gpu, low):
    inputs, places = make_qkv(full_gpu.device, 5, 49, 49, 2, 2), torch.arange(49, device=full_gpu.device)
    mask, grads = (
        as_mask((places >= 10) & (places <= places[:, None]), torch.bfloat16, low),
        [torch.randn_like(inputs[0])],
    )
    exact = gradients(partial(plain_attention, mask=mask), inputs, grads, torch.double)
    for found, wanted in zip(gradients(lambda *x: [lib.attention(*x, mask=mask)], inputs, grads), exact):
        assert relative_l2(found, wanted) < 2**-7


def test_varlen_gradients(full_gpu):
    lengths = [(x, x) for x in (20, 1, 33, 16, 7, 0, 40)]
    parts, sizes = full_gpu.sequences(lengths, 2, 1, 32), [x for x, _ in lengths]
    ours = lambda *x: full_gpu.varlen(*x, *[full_gpu.offsets(parts[0])] * 2, 40, 40, causal=True)  # noqa: E731
    assert_gradients(ours, lambda *x: expected(*(y.split(sizes) for y in x), causal=True), [*map(torch.cat, parts)])


@pytest.mark.parametrize(
    ("length", "tile", "backward"),
    [(16, "16x16", "whole"), (30, "32x32", "whole"), (49, "64x64", "whole"), (512, "sm90", "fused")],
)
def test_tiles_follow_the_length(lib, emulated, patch_plans, length, tile, backward):
    patch_plans("exact.backward.choice", "MIN_FUSED_WORK", 0)
    inputs = [x.requires_grad_() for x in make_qkv("cpu", max(1024 // length, 4), length, length, 1, 1, 32)]
    out = lib.attention(*inputs)
    assert tile in emulated[-1]
    out.sum().backward()
    assert backward in emulated[1]


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "dim", "kernel", "dynamic"),
    [
        (22, 60, 900, 128, "sm90_forward_bfloat16_d128_v128_64x64", False),
        (20, 120, 120, 72, "sm90_forward_bfloat16_d128_v128_128x128", False),
        (20, 120, 120, 96, "sm90_forward_bfloat16_d96_v96_128x128", False),
        (900, 120, 120, 128, "sm90_forward_bfloat16_d128_v128_128x128", True),
        (900, 20, 20, 256, "sm80_general_bfloat16_d256_v256_64x32_for_90a", False),
    ],
)
def test_the_forward_kernel_follows_the_copies(internal, make_gpu, batch, queries, keys, dim, kernel, dynamic):
    q, k, v = (torch.empty(batch, rows, 12, dim, dtype=torch.bfloat16, device="meta") for rows in (queries, keys, keys))
    plan = internal("exact.dense.plan").choose_dense(internal("exact.call").Call(q, k, v), "sm90", make_gpu())
    assert (plan.instance.name, plan.schedule.dynamic) == (kernel, dynamic)
