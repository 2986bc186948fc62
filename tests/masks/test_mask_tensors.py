"""Masks of every dtype, shape and layout, and the tiles that they leave."""

import math
import random

import pytest
import torch
from mask_oracle import as_mask
from oracle import assert_matches, check, in_random_layout, make_qkv, randn

pytestmark = pytest.mark.usefixtures("each_family", "always_listed")
MASK_DTYPES = [torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.edge
@pytest.mark.seeds(40)
def test_random_blocks_in_random_layouts(lib, device, patch_plans, seed):
    """Blocks that are hidden, untouched or mixed, with edges both on and off those of the tiles."""
    rng = random.Random(seed)
    queries, keys = (rng.choice([1, 130, 256, 384, rng.randint(1, 900)]) for _ in range(2))
    dtype, mask_dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32]), MASK_DTYPES[seed % 5]
    q, k, v = make_qkv(device, 2, queries, keys, dim=rng.choice([32, 128, 200]), dtype=dtype)
    shape = [rng.choice([1, size, size]) for size in (2, 4, queries, keys)]
    bias, side = randn(device, *shape).mul(4).round().div(4), rng.choice([64, 128, 150, 256])
    kinds = torch.randint(3, (*shape[:2], 15, 15), device=device)
    kinds = kinds.repeat_interleave(side, 2)[:, :, : shape[2]].repeat_interleave(side, 3)[..., : shape[3]]
    bias = bias.masked_fill(kinds == 0, 0).masked_fill((kinds == 1) | (bias < -1), -math.inf)
    mask = bias >= 0 if mask_dtype == torch.bool else bias.to(mask_dtype)
    check(lib, q, k, v, mask=mask, causal=(causal := rng.random() < 0.3))
    layouts = (in_random_layout(rng, mask), in_random_layout(rng, mask).expand(2, 4, queries, keys))
    for moved in layouts:
        check(lib, q, k, v, mask=moved, causal=causal)
    # Only some layouts get the biased kernels, whose tiles differ. In any one kernel, the layout changes no bit.
    patch_plans("exact.dense.choice", "is_tma_bias", lambda call: False)
    out = lib.attention(q, k, v, mask=mask, causal=causal)
    for moved in layouts:
        assert torch.equal(lib.attention(q, k, v, mask=moved, causal=causal), out)


@pytest.mark.edge
@pytest.mark.parametrize("mask_dtype", MASK_DTYPES[:4], ids=str)
@pytest.mark.parametrize("keys", [512, 515, 518, 528])
def test_one_element_makes_a_tile_mixed(lib, device, mask_dtype, keys):
    """Each head has one odd element, at a corner of a tile or of a word."""
    places = [(0, 0), (0, 1), (15, 3), (16, 127), (127, 128), (128, 255), (299, 510), (299, keys - 1)]
    q, k, v = make_qkv(device, 1, 300, keys, len(places), 1)
    odd = torch.zeros(len(places), 300, keys, dtype=torch.bool, device=device)
    for head, place in enumerate(places):
        odd[head][place] = True
    for kept in (odd, ~odd):
        check(lib, q * 0, k, v, mask=as_mask(kept, mask_dtype))


@pytest.mark.edge
@pytest.mark.parametrize("mask_dtype", MASK_DTYPES[:4], ids=str)
def test_rows_that_end_within_a_chunk(lib, device, mask_dtype):
    """Under memcheck, this shows a read past the mask's end."""
    for keys in (1, 7, 17, 129, 143, 260):
        q, k, v = make_qkv(device, 1, 3, keys)
        for rows in (1, 3):
            check(lib, q, k, v, mask=as_mask(randn(device, rows, keys) > -0.5, mask_dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("mask_dtype", MASK_DTYPES[:4], ids=str)
def test_hidden_tiles_are_not_read(lib, mask_dtype):
    q, k, v = make_qkv("cuda", 1, 300, 9000)
    kept = torch.ones(300, 9000, dtype=torch.bool, device="cuda")
    kept[:, 128:8192] = False
    expected, _ = check(lib, q, k, v, mask=as_mask(kept, mask_dtype))
    v[:, 128:8192] = math.nan
    assert torch.equal(lib.attention(q, k, v, mask=as_mask(kept, mask_dtype)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tiles_outside_a_window_are_not_read(lib, dtype):
    q, k, v = make_qkv("cuda", 1, 100, 2048, dtype=dtype)
    expected, _ = check(lib, q, k, v, window=(100, 0))
    v[:, :1792] = math.nan
    assert torch.equal(lib.attention(q, k, v, window=(100, 0)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_lowest_finite_bias_hides_keys_as_transformers_expects(lib, device, dtype):
    q, k, v = make_qkv(device, queries=200, keys=700, dtype=dtype)
    kept = torch.arange(700, device=device) >= torch.tensor([300, 699], device=device)[:, None, None, None]
    bias = torch.zeros_like(kept, dtype=dtype).masked_fill(~kept, torch.finfo(dtype).min)
    assert_matches(*lib.attention(q, k, v, mask=bias, return_lse=True), q, k, v, mask=kept)


def test_a_key_that_a_bool_mask_hides_may_be_nan(lib, device):
    q, k, v = make_qkv(device)
    mask = torch.arange(150, device=device) % 3 > 0
    expected, _ = check(lib, q, k, v, mask=mask)
    k[:, ::3] = math.nan
    assert torch.equal(lib.attention(q, k, v, mask=mask), expected)


@pytest.mark.edge
def test_mask_offsets_past_32_bits(lib, device):
    q, k, v = make_qkv(device, 1, 260, 260)
    kept = randn(device, 260, 260) > 0
    spread = torch.empty(260, 2**24, dtype=torch.bool, device=device)[:, :260].copy_(kept)
    assert torch.equal(lib.attention(q, k, v, mask=spread), lib.attention(q, k, v, mask=kept))
    assert torch.equal(lib.attention(q, k, v, mask=spread.T), lib.attention(q, k, v, mask=kept.T.contiguous()))


def test_a_mask_for_each_of_70000_sequences(lib, device):
    check(lib, *make_qkv(device, 70000, 2, 3, 1, 1, 16), mask=randn(device, 70000, 1, 2, 3) > 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_graph_follows_a_changed_mask(lib, dtype):
    q, k, v = make_qkv("cuda", 1, 300, 3000, dtype=dtype)
    mask, graph = torch.ones(3000, dtype=torch.bool, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = lib.attention(q, k, v, mask=mask, return_lse=True)
    for keys in (200, 2900, 0):
        mask.copy_(torch.arange(3000) < keys)
        graph.replay()
        assert_matches(*results, q, k, v, mask=mask)
