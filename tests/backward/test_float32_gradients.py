"""float32 gradients and dropout, which the kernels compute from parts in TF32, bfloat16 and float16."""

import random
from functools import partial

import pytest
import torch
from gradient_oracle import gradients
from mask_oracle import as_mask, patchy
from oracle import FLOAT32_ERROR, in_random_layout, make_qkv, plain_attention, randn, relative_l2
from ragged_oracle import expected


@pytest.fixture(autouse=True)
def no_reference(flash_kernels, patch_plans):
    patch_plans("exact.backward.reference", "differentiate", None)
    patch_plans("exact.reference", "attend", None)


def assert_accurate(ours, plain, inputs):
    grads = [torch.randn_like(plain(*inputs)[0])]
    assert relative_l2(ours(*inputs)[0], plain(*(x.double() for x in inputs))[0]) < FLOAT32_ERROR
    for found, exact in zip(gradients(ours, inputs, grads), gradients(plain, inputs, grads, torch.double)):
        assert relative_l2(found, exact) < FLOAT32_ERROR


def attend(flash, **options):
    return partial(flash.lib.attention, return_lse=True, strategy=flash.strategy, **options)


@pytest.mark.edge
@pytest.mark.parametrize(("dim", "value_dim"), [(7, 64), (64, 64), (100, 128), (256, 200)])
def test_each_head_size(flash_kernels, dim, value_dim):
    inputs = make_qkv(flash_kernels.device, 2, 75, 133, 2, 1, dim, value_dim, torch.float32)
    options = {"causal": True, "sinks": randn(flash_kernels.device, 2, dtype=torch.float32) + 3}
    assert_accurate(attend(flash_kernels, **options), partial(plain_attention, **options), inputs)


@pytest.mark.edge
@pytest.mark.parametrize("dim", [64, 256])
def test_masks(flash_kernels, dim):
    device = flash_kernels.device
    inputs, kept = (
        make_qkv(device, 2, 140, 200, 2, 1, dim, dtype=torch.float32),
        patchy(random.Random(0), device, (1, 2, 140, 200)),
    )
    assert_accurate(attend(flash_kernels, mask=kept), partial(plain_attention, mask=kept), inputs)
    bias = as_mask(kept, torch.float32) + randn(device, 140, 200)
    ours, plain = (lambda *x, f=f: f(*x[:3], mask=x[3]) for f in (attend(flash_kernels), plain_attention))
    assert_accurate(ours, plain, [*inputs, bias])


@pytest.mark.edge
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("varlen", [False, True])
def test_dropout(lib, flash_kernels, dim, varlen):
    device, strategy = flash_kernels.device, flash_kernels.strategy
    inputs = make_qkv(device, 2, 70, 100, 2, 1, dim, dtype=torch.float32)

    def dense(q, k, v):
        torch.manual_seed(1)
        return [lib.flash_attn_func(q, k, v, 0.25, strategy=strategy)]

    def packed(q, k, v):
        torch.manual_seed(1)
        offsets = [flash_kernels.ints([0, size, 2 * size]) for size in (70, 100)]
        rows = (x.flatten(0, 1) for x in (q, k, v))
        return [lib.flash_attn_varlen_func(*rows, *offsets, 70, 100, 0.25, strategy=strategy).view(q.shape)]

    # The 16-bit kernels are held to the reference's choice of weights elsewhere.
    identity = torch.eye(100, device=device)[None, :, None].expand(2, -1, -1, -1)
    kept = dense(inputs[0].half() * 0, inputs[1].half(), identity.half())[0].transpose(1, 2) > 0
    assert_accurate(packed if varlen else dense, partial(plain_attention, dropout=kept.double() / 0.75), inputs)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_values_of_any_size(flash_kernels, size):
    q, k, v = make_qkv(flash_kernels.device, 1, 70, 100, 1, 1, dtype=torch.float32)
    ours, grads = attend(flash_kernels), [torch.randn_like(q)]
    inputs = (q * size, k / size, v * size**0.5)
    for found, exact in zip(gradients(ours, inputs, grads), gradients(plain_attention, inputs, grads, torch.double)):
        assert relative_l2(found, exact) < FLOAT32_ERROR


@pytest.mark.edge
@pytest.mark.seeds(6)
def test_random_sizes_and_layouts(flash_kernels, seed):
    rng = random.Random(seed)
    sizes = (rng.randint(1, 2), rng.randint(2, 140), rng.randint(2, 140), 2, rng.choice([1, 2]))
    dims = [rng.choice([rng.randint(2, 64), rng.randint(65, 200)]) for _ in "dv"]
    inputs = [in_random_layout(rng, x) for x in make_qkv(flash_kernels.device, *sizes, *dims, torch.float32)]
    options = rng.choice([{}, {"window": (40, 9)}, {"softcap": 5.0}, {"scale": -0.1}])
    assert_accurate(attend(flash_kernels, **options), partial(plain_attention, **options), inputs)


@pytest.mark.edge
@pytest.mark.parametrize("dim", [40, 100])
def test_nan_stays_in_its_sequence(flash_kernels, dim):
    sizes = [50, 3, 0, 135]
    inputs = [x[0] for x in make_qkv(flash_kernels.device, 1, sum(sizes), sum(sizes), 2, 1, dim, dtype=torch.float32)]
    offsets, grads = flash_kernels.offsets(inputs[0].split(sizes)), [torch.randn_like(inputs[0])]
    exact = gradients(lambda *x: expected(*(y.split(sizes) for y in x), causal=True), inputs, grads, torch.double)
    for x in (*inputs, *grads):
        x[50:53] = torch.nan
    ours = gradients(lambda *x: flash_kernels.varlen(*x, offsets, offsets, 135, 135, causal=True), inputs, grads)
    for found, wanted in zip(ours, exact):
        assert max(relative_l2(found[rows], wanted[rows]) for rows in (slice(50), slice(53, None))) < FLOAT32_ERROR


@pytest.mark.parametrize("dim", [64, 200])
def test_huge_scores_lose_no_gradient(flash_kernels, dim):
    q, k, v = make_qkv(flash_kernels.device, 1, 70, 100, 1, 1, dim, dtype=torch.float32)
    inputs, grads = (q * 1e12, k, v), [torch.randn_like(q)]
    found, exact = (
        gradients(attend(flash_kernels), inputs, grads),
        gradients(plain_attention, inputs, grads, torch.double),
    )
    assert relative_l2(found[2], exact[2]) < FLOAT32_ERROR


@pytest.mark.parametrize("dim", [64, 192])
def test_long_varlen_sums_in_a_graph(lib, flash_kernels, dim):
    if flash_kernels.place != "cuda":
        pytest.skip("it takes a GPU")
    inputs, offsets = make_qkv("cuda", 1, 8192, 8192, 1, 1, dim, dtype=torch.float32), flash_kernels.ints([0, 8192])
    graph, grads = torch.cuda.CUDAGraph(), [torch.randn_like(inputs[0])]
    with torch.cuda.graph(graph):
        attend = partial(lib.flash_attn_varlen_func, strategy=flash_kernels.strategy)
        found = gradients(lambda *x: [attend(*(y[0] for y in x), offsets, offsets, 8192, 8192)[None]], inputs, grads)
    graph.replay()
    for own, exact in zip(found, gradients(plain_attention, inputs, grads, torch.double)):
        assert relative_l2(own, exact) < FLOAT32_ERROR
