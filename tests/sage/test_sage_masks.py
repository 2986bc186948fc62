"""`sageattn` with padding, prepared masks and blocks."""

import math
import random

import pytest
import torch
from mask_oracle import as_mask, patchy, spelled_out
from oracle import assert_matches, make_qkv, plain_attention, poisoned_memory, randn, relative_l2

# The guard's promise.
ALLOWED_ERROR = 0.08


def attend(lib, inputs, mask, causal=False):
    with poisoned_memory():
        return lib.sageattn(*inputs, "NHD", causal, return_lse=True, attn_mask=mask, return_quantized=True)


def assert_quantized(lib, inputs, mask, kept, causal=False):
    out, lse, quantized = attend(lib, inputs, mask, causal)
    queries, keys = (x.shape[1] for x in inputs[:2])
    kept = kept & torch.ones(queries, keys, dtype=torch.bool, device=out.device).tril() if causal else kept
    exact, exact_lse = plain_attention(*(x.double() for x in inputs), mask=kept)
    assert quantized.all()
    assert max(relative_l2(out[:, :, head], exact[:, :, head]) for head in range(out.shape[2])) < ALLOWED_ERROR
    assert not out[(exact_lse == -math.inf).mT].any()
    torch.testing.assert_close(lse.double(), exact_lse, atol=0.1, rtol=0)


@pytest.mark.edge
@pytest.mark.seeds(8)
def test_prepared_masks(lib, device, guarded, seed):
    rng = random.Random(seed)
    queries, keys = rng.randint(100, 500), rng.choice([rng.randint(300, 700), 1400])
    q, k, v = make_qkv(device, 2, queries, keys, dim=rng.choice([64, 80, 128]))
    if seed % 2:
        kept = patchy(rng, device, (2, rng.choice([1, 4]), queries, keys))
        mask = lib.prepare_mask(kept)
    else:
        sizes = rng.choice([(128, 128), (64, 64), (64, 128)])
        blocks = randn(device, 4, math.ceil(queries / sizes[0]), math.ceil(keys / sizes[1])) > -0.3
        blocks[:, 0, 0] = True
        kept, mask = spelled_out(blocks, sizes, queries, keys), lib.prepare_mask(blocks, block_size=sizes)
    assert_quantized(lib, (q, k, v + 3 * (seed % 3 == 0)), mask, kept, causal=seed % 4 > 1)


@pytest.mark.edge
@pytest.mark.parametrize("hidden", [False, -math.inf, -1e4, torch.finfo(torch.bfloat16).min])
def test_padding(lib, device, guarded, hidden):
    kept = torch.arange(700, device=device) < torch.tensor([130, 700], device=device)[:, None, None, None]
    mask = as_mask(kept, torch.bfloat16, hidden) if hidden else kept
    assert_quantized(lib, make_qkv(device, 2, 300, 700), mask, kept)
    assert_quantized(lib, make_qkv(device, 2, 300, 700), lib.prepare_mask(mask), kept, causal=True)


@pytest.mark.edge
def test_a_prepared_mask_of_low_values(lib, device, guarded):
    inputs, kept = make_qkv(device, 1, 300, 700), randn(device, 300, 700) > -1
    assert_quantized(lib, inputs, lib.prepare_mask(as_mask(kept, torch.float32, -1e9)), kept)
    kept[7] = False
    assert not attend(lib, inputs, lib.prepare_mask(as_mask(kept, torch.float32, -1e9)))[2].any()


@pytest.mark.edge
def test_a_bias_and_wholly_low_rows_are_exact(lib, device, guarded):
    inputs = make_qkv(device, 2, 300, 700)
    kept = torch.arange(700, device=device) < torch.tensor([0, 400], device=device)[:, None, None, None]
    for mask in (randn(device, 700), as_mask(kept, torch.float32, -1e9)):
        out, lse, quantized = attend(lib, inputs, mask)
        assert not quantized.any()
        exact, exact_lse = plain_attention(*(x.double() for x in inputs), mask=mask)
        assert relative_l2(out, exact) < 2**-8
        torch.testing.assert_close(lse.double(), exact_lse, rtol=2e-5, atol=2e-5)


@pytest.mark.edge
@pytest.mark.parametrize("keys", [100, 700])
def test_the_guard_makes_single_heads_exact(lib, device, guarded, keys):
    q, k, v = make_qkv(device, 2, 300, keys)
    q[1, :, 2] *= 60
    kept = randn(device, 4, 300, keys) > -1
    out, lse, quantized = attend(lib, (q, k, v), lib.prepare_mask(kept))
    assert quantized.tolist() == [[True] * 4, [True, True, False, True]]
    assert_matches(out[1:, :, 2:3], lse[1:, 2:3], q[1:, :, 2:3], k[1:, :, 1:], v[1:, :, 1:], mask=kept[2])
    assert relative_l2(out, plain_attention(q.double(), k.double(), v.double(), mask=kept)[0]) < ALLOWED_ERROR


def test_nan_in_padding_reaches_no_result(lib, device, guarded):
    q, k, v = make_qkv(device, 1, 300, 1024)
    kept = torch.arange(1024, device=device) < 512
    exact = plain_attention(q.double(), k.double(), v.double(), mask=kept)[0]
    k[:, 512:], v[:, 512:] = math.nan, math.nan
    assert relative_l2(attend(lib, (q, k, v), lib.prepare_mask(kept))[0], exact) < ALLOWED_ERROR


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles(lib, device):
    inputs, mask = make_qkv(device, 2, 300, 300), lib.prepare_mask(randn(device, 4, 3, 3) > 0, block_size=128)
    compiled = torch.compile(lib.sageattn, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs, "NHD", attn_mask=mask), lib.sageattn(*inputs, "NHD", attn_mask=mask))


@pytest.mark.parametrize(("size", "keep", "quantizes"), [(128, 0.5, True), (128, 0.02, False), (64, 0.9, False)])
def test_few_blocks_or_many_mixed_tiles_do_not_pay(lib, internal, dry_run, make_gpu, size, keep, quantizes):
    blocks = torch.rand(16, 16384 // size, 16384 // size) < keep
    mask, sage = lib.prepare_mask(blocks, block_size=size).to("meta"), internal("sage.plan")
    fields = {"mask_table": mask.table, "mask_bits": mask.bits, "mask_facts": mask.facts}
    program = dry_run(
        sage.plan_sageattn, sage.Call(*make_qkv("meta", 1, 16384, 16384, 16, 16, 128), **fields), make_gpu()
    )
    assert any(step[0].startswith("sage_wgmma") for step in program.steps) == quantizes
