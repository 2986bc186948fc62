"""`prepare_mask`, on tensors and on blocks."""

import math
import random
from functools import partial

import pytest
import torch
from gradient_oracle import assert_gradients, gradients
from mask_oracle import as_mask, check_both_passes, check_forward, patchy, spelled_out
from oracle import assert_matches, make_qkv, plain_attention, randn, relative_l2


@pytest.mark.edge
@pytest.mark.seeds(6)
def test_a_prepared_tensor(trainer, seed):
    rng = random.Random(seed)
    queries, keys = rng.randint(100, 330), rng.randint(100, 330)
    shape = [rng.choice([1, size, size]) for size in (2, 2, queries, keys)]
    mask = as_mask(patchy(rng, trainer.device, shape), [torch.bool, torch.float64, torch.bfloat16][seed % 3])
    mask = mask + randn(trainer.device, *shape) if seed % 3 == 2 else mask
    prepared, inputs = trainer.lib.prepare_mask(mask), make_qkv(trainer.device, 2, queries, keys, 2, 1)
    check_both_passes(trainer, *inputs, prepared, mask, causal=seed % 2 == 1)


@pytest.mark.edge
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("sizes", [(128, 128), (64, 64), (64, 128), (256, 128), (48, 100)], ids=str)
def test_blocks_for_each_head(trainer, sizes, counted):
    queries, keys, device = 300, 390, trainer.device
    blocks = randn(device, 1, 2, math.ceil(queries / sizes[0]), math.ceil(keys / sizes[1])) > 0
    counts = torch.tensor([sizes[1], 0, 1, 33, sizes[1], 7, 40], dtype=torch.int32, device=device)[: blocks.shape[3]]
    places, plain = torch.arange(keys, device=device), spelled_out(blocks, sizes, queries, keys)
    plain = plain & (places % sizes[1] < counts[places // sizes[1]]) if counted else plain
    mask = trainer.lib.prepare_mask(blocks, block_size=sizes, key_counts=counts if counted else None)
    check_both_passes(trainer, *make_qkv(device, 1, queries, keys, 2, 1, 128 if counted else 64), mask, plain)


@pytest.mark.edge
@pytest.mark.parametrize("shape", [(3,), (3, 1), (4, 1, 1), (2, 1, 3, 3)], ids=str)
def test_blocks_broadcast_and_combine_with_all_options(flash, shape):
    blocks = torch.arange(math.prod(shape), device=flash.device).view(shape) % 3 != 1
    mask, plain = flash.lib.prepare_mask(blocks, block_size=64), spelled_out(blocks, (64, 64), 150, 190)
    options = {"causal": True, "window": (100, -1), "softcap": 3.0, "sinks": randn(flash.device, 4)}
    check_both_passes(flash, *make_qkv(flash.device, 2, 150, 190), mask, plain, **options)
    check_forward(flash, *make_qkv(flash.device, 2, 150, 190, dtype=torch.float32), mask, plain)
    check_forward(flash, *make_qkv(flash.device, 2, 150, 190, dim=256), mask, plain)


def test_later_changes_do_not_reach_it(lib, device):
    inputs = make_qkv(device)
    for given in (randn(device, 70, 150), randn(device, 70, 150) > 0):
        mask, expected = lib.prepare_mask(given), lib.attention(*inputs, mask=given)
        given.zero_()
        assert torch.equal(lib.attention(*inputs, mask=mask), expected)
        assert lib.prepare_mask(mask) is mask


def test_a_learned_mask_keeps_its_gradient_and_follows_its_updates(lib, device):
    def ours(q, k, v, bias):
        return lib.attention(q, k, v, mask=lib.prepare_mask(bias), return_lse=True)

    inputs, bias = make_qkv(device), torch.zeros(4, 70, 150, device=device, dtype=torch.bfloat16)
    assert_gradients(ours, lambda *x: plain_attention(*x[:3], mask=x[3]), [*inputs, bias])
    mask = lib.prepare_mask(bias.requires_grad_())
    with torch.no_grad():
        assert torch.equal(lib.attention(*inputs, mask=bias.normal_()), lib.attention(*inputs, mask=mask))


@pytest.mark.parametrize("dims", [2, 3, 4])
def test_the_drop_in(lib, device, dims):
    q, k, v = (x.transpose(1, 2)[(0,) * (4 - dims)] for x in make_qkv(device, kv_heads=4))
    for given in (randn(device, 70, 150), randn(device, 70, 150) > 0):
        attend = partial(lib.scaled_dot_product_attention, q, k, v, is_causal=True)
        assert torch.equal(attend(lib.prepare_mask(given)), attend(given))


def test_matrices_and_empty_tensors(lib, device):
    q, k, v = (x[0, :, 0] for x in make_qkv(device))
    kept = randn(device, 70, 150) > 0
    assert torch.equal(lib.attention(q, k, v, mask=lib.prepare_mask(kept)), lib.attention(q, k, v, mask=kept))
    assert not lib.attention(q, k[:0], v[:0], mask=lib.prepare_mask(kept[:, :0])).any()
    assert lib.attention(q[:0], k, v, mask=lib.prepare_mask(kept[:0, :3], block_size=64)).shape == (0, 64)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiles_whole_for_ever_new_masks(lib, device, dynamic):
    def attend(q, k, v, mask):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = lib.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)
        return [out + lib.attention(q, k, v, mask=mask, causal=True)]

    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for count in range(3, 15):
        inputs = make_qkv(device, 1, 64 * count, 64 * count, 2, 1, 16)
        mask = lib.prepare_mask(randn(device, 2, count, count) > count / 10 - 1, block_size=64)
        found, wanted = (gradients(partial(f, mask=mask), inputs, [inputs[0]]) for f in (compiled, attend))
        for pair in zip(found, wanted):
            torch.testing.assert_close(*pair)


def test_opcheck_export_and_vmap(lib, device):
    inputs, mask = make_qkv(device), lib.prepare_mask(randn(device, 70, 150) > 0)
    prepared = {"mask_table": mask.table, "mask_bits": mask.bits, "mask_facts": list(mask.facts), "return_lse": True}
    torch.library.opcheck(lib.ops.attention, [x.clone().requires_grad_() for x in inputs], prepared)

    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return lib.attention(q, k, v, mask=mask)

    expected = lib.attention(*inputs, mask=mask)
    assert torch.equal(torch.export.export(Model(), (*inputs, mask)).module()(*inputs, mask), expected)
    mapped = torch.vmap(partial(lib.attention, mask=mask))(*(x[:, None] for x in inputs))
    torch.testing.assert_close(mapped[:, 0], expected)


@pytest.mark.gpu
def test_both_passes_in_a_graph_without_waiting(lib):
    inputs, blocks = make_qkv("cuda", 2, 1024, 1024), randn("cuda", 4, 8, 8) > 0
    attend = partial(lib.attention, mask=lib.prepare_mask(blocks, block_size=128), return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results, grads = attend(*inputs), gradients(attend, inputs, [inputs[0]])
    for x in inputs:
        x.normal_()
    graph.replay()
    assert_matches(*results, *inputs, mask=spelled_out(blocks, (128, 128), 1024, 1024))
    for pair in zip(grads, gradients(attend, inputs, [inputs[0]])):
        torch.testing.assert_close(*pair)


def band_of_blocks(count, device):
    return torch.ones(count, count, dtype=torch.bool, device=device).tril_().triu_(-3)


def test_a_mask_for_a_million_tokens_follows_its_blocks(lib, internal, dry_run, make_gpu):
    mask = lib.prepare_mask(band_of_blocks(2**13, "cpu"), block_size=128)
    assert mask.table.nbytes + mask.bits.nbytes < 5 * 2**26
    exact, mask = internal("exact.plan"), mask.to("meta")
    fields = {"mask_table": mask.table, "mask_bits": mask.bits, "mask_facts": mask.facts}
    call = exact.Call(*make_qkv("meta", 1, 2**20, 2**20, 8, 8), **fields)
    assert dry_run(exact.plan_attention, call, make_gpu()).scratch_bytes < 2**20


@pytest.mark.gpu
def test_a_million_tokens(lib):
    inputs = make_qkv("cuda", 1, 2**20, 2**20, 2, 1)
    attend = partial(
        lib.attention, mask=lib.prepare_mask(band_of_blocks(2**13, "cuda"), block_size=128), return_lse=True
    )
    found = [attend(*inputs)[0], *gradients(attend, inputs, [inputs[0]])]
    ends = [x[:, -1024:] for x in inputs]
    plain = partial(plain_attention, mask=spelled_out(band_of_blocks(8, "cuda"), (128, 128), 1024, 1024))
    exact = [plain(*(x.double() for x in ends))[0], *gradients(plain, ends, [ends[0]], torch.double)]
    for own, wanted in zip(found, exact):
        assert relative_l2(own[:, -512:], wanted[:, -512:]) < 2**-7


@pytest.mark.parametrize(
    ("shape", "block_size", "message"),
    [
        ((71, 150), None, "mask was prepared for 71 queries; there are 70"),
        ((70, 149), None, "mask was prepared for 149 keys; there are 150"),
        ((3, 1, 70, 150), None, "mask was prepared for 3 sequences; there are 2"),
        ((2, 70, 150), None, "mask was prepared for 2 heads; there are 4"),
        ((2, 2), 64, "mask was prepared for 65 to 128 keys; there are 150"),
        ((3, 3), 64, "mask was prepared for 129 to 192 queries; there are 70"),
    ],
)
def test_a_mask_for_other_sizes(lib, device, shape, block_size, message):
    mask = lib.prepare_mask(randn(device, *shape) > 0, block_size=block_size)
    with pytest.raises(ValueError, match=message):
        lib.attention(*make_qkv(device), mask=mask)
    with pytest.raises(ValueError, match="attn_" + message):
        lib.sageattn(*make_qkv(device), "NHD", attn_mask=mask)


def test_a_mask_for_another_device(lib, device):
    with pytest.raises(ValueError, match=f"mask was prepared on meta; it must be on {device}"):
        lib.attention(*make_qkv(device), mask=lib.prepare_mask(randn(device, 150) > 0).to("meta"))


BLOCKS = torch.ones(2, 3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("mask", "options", "error", "message"),
    [
        ([True], {}, TypeError, "mask is a list"),
        (BLOCKS.int(), {}, TypeError, "mask is int32; it must be bool or floating"),
        (BLOCKS[None, None, None], {}, ValueError, "at most 4 dimensions"),
        (BLOCKS.float(), {"block_size": 64}, TypeError, "mask is float32; it must be bool"),
        (BLOCKS, {"block_size": (64, 0)}, ValueError, "both sizes must be positive"),
        (BLOCKS, {"block_size": 1.5}, TypeError, "block_size is 1.5"),
        (BLOCKS, {"key_counts": torch.ones(3).int()}, ValueError, "key_counts is set, but block_size is not"),
        (BLOCKS, {"block_size": 64, "key_counts": torch.ones(3)}, TypeError, "key_counts is float32"),
        (BLOCKS, {"block_size": 64, "key_counts": torch.ones(2).int()}, ValueError, r"it must be \(3,\)"),
        (BLOCKS, {"block_size": 64, "key_counts": torch.tensor([1, 65, 2])}, ValueError, "key_counts holds 65"),
    ],
)
def test_bad_arguments(lib, mask, options, error, message):
    with pytest.raises(error, match=message):
        lib.prepare_mask(mask, **options)


@pytest.mark.edge
def test_a_spoilt_table_reads_nothing_out_of_bounds(flash_kernels):
    mask = flash_kernels.lib.prepare_mask(randn(flash_kernels.device, 200, 200) > 0)
    mask.table.copy_(torch.tensor([-1, 2**30, -(2**31), 99]))
    attend = partial(flash_kernels.lib.attention, mask=mask, return_lse=True, strategy=flash_kernels.strategy)
    inputs = make_qkv(flash_kernels.device, 1, 200, 200, 1, 1)
    assert all(x.isfinite().all() for x in gradients(attend, inputs, [inputs[0]]))
