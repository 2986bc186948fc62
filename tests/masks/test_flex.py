"""torch's `BlockMask`, and the drop-in for `flex_attention`."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from mask_oracle import check_both_passes, spelled_out
from oracle import assert_matches, make_qkv, randn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, create_mask


def documents(device):
    numbers = torch.arange(330, device=device) // torch.tensor([[90], [200]], device=device)
    return lambda b, h, q, k: (numbers[b][q] == numbers[b][k]) & (k <= q + 20 * h)


def heads_first(tensors):
    return [x.transpose(1, 2) for x in tensors]


@pytest.mark.edge
@pytest.mark.parametrize("block_size", [128, 64, (32, 96)], ids=str)
def test_a_block_mask(trainer, block_size):
    rule, sizes = documents(trainer.device), (2, 2, 300, 330, trainer.device)
    mask = create_block_mask(rule, *sizes, BLOCK_SIZE=block_size)
    check_both_passes(trainer, *make_qkv(trainer.device, 2, 300, 330, 2, 1), mask, create_mask(rule, *sizes))


def test_lists_made_by_hand(lib, device):
    """Entries past the count are garbage, the order is free, and the last block is full although it is short."""
    counts, indices = (torch.tensor(x, device=device).int() for x in ([[[2, 0]]], [[[[2, 0, -7], [99, 1, 1]]]]))
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=64, seq_lengths=(70, 150), compute_q_blocks=False)
    plain = spelled_out(torch.tensor([[1, 0, 1], [0, 0, 0]], device=device).bool(), (64, 64), 70, 150)
    inputs = make_qkv(device)
    assert_matches(*lib.attention(*inputs, mask=mask, return_lse=True), *inputs, mask=plain)
    for place, value, message in (
        (indices, 3, "kv_indices holds 3"),
        (indices, -1, "holds -1"),
        (counts, 4, "holds 4"),
    ):
        place.view(-1)[0] = value
        with pytest.raises(ValueError, match=message):
            lib.attention(*inputs, mask=mask)


def test_shared_lists_with_a_rule_for_each_sequence(lib, device):
    lengths, inputs = torch.tensor([100, 30], device=device), make_qkv(device)
    counts, indices = torch.tensor([[[2]]], device=device).int(), torch.tensor([[[[0, 1]]]], device=device).int()
    mask = BlockMask.from_kv_blocks(counts, indices, mask_mod=lambda b, h, q, k: k < lengths[b], seq_lengths=(70, 150))
    plain = torch.arange(150, device=device) < lengths[:, None, None, None]
    assert_matches(*lib.attention(*inputs, mask=mask, return_lse=True), *inputs, mask=plain)
    with pytest.raises(ValueError, match="mask was prepared for 1 sequences; there are 2"):
        lib.attention(*inputs, mask=lib.prepare_mask(mask))


def test_only_prepare_mask_keeps_what_the_rule_said(lib, device):
    length, inputs = torch.tensor(100, device=device), make_qkv(device)
    mask = create_block_mask(lambda b, h, q, k: k < length, None, None, 70, 150, device)
    prepared, before = lib.prepare_mask(mask), lib.attention(*inputs, mask=mask)
    length.fill_(50)
    assert torch.equal(lib.attention(*inputs, mask=prepared), before)
    assert_matches(lib.attention(*inputs, mask=mask), None, *inputs, mask=torch.arange(150, device=device) < 50)


def test_the_drop_in(lib, device):
    inputs, rule = make_qkv(device, 2, 300, 330), documents(device)
    mask, plain = (make(rule, 2, 4, 300, 330, device) for make in (create_block_mask, create_mask))
    attend = partial(lib.flex_attention, *heads_first(inputs), scale=0.2, enable_gqa=True)
    out, lse = attend(block_mask=mask, return_lse=True, kernel_options={"BLOCK_M": 64})
    assert_matches(out.transpose(1, 2), lse, *inputs, mask=plain, scale=0.2)
    again, aux = attend(block_mask=lib.prepare_mask(mask), return_aux=AuxRequest(lse=True))
    assert (torch.equal(again, out), torch.equal(aux.lse, lse), aux.max_scores) == (True, True, None)
    assert attend(return_aux=AuxRequest())[1].lse is None
    assert_matches(attend().transpose(1, 2), None, *inputs, scale=0.2)


def test_keys_that_all_sequences_share(lib, device):
    q, k, v = make_qkv(device, kv_heads=4)
    out = lib.flex_attention(*heads_first((q, k[:1], v[:1])))
    assert_matches(out.transpose(1, 2), None, q, k[[0, 0]], v[[0, 0]])


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles(lib, device):
    inputs = heads_first(make_qkv(device, 2, 300, 330, 2, 2))
    mask = create_block_mask(documents(device), 2, 2, 300, 330, device)
    expected = lib.flex_attention(*inputs, block_mask=mask)
    for given, fullgraph in ((lib.prepare_mask(mask), True), (mask, False)):
        compiled = torch.compile(lib.flex_attention, fullgraph=fullgraph, backend="aot_eager")
        assert torch.equal(compiled(*inputs, block_mask=given), expected)


@pytest.mark.edge
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("block_size", [128, (32, 96)], ids=str)
def test_what_a_whole_graph_prepares(trainer, internal, block_size):
    """The lists call every block partial, although the rule hides or shows some of them entirely."""
    rule, sizes = documents(trainer.device), (300, 330, trainer.device)
    mask = create_block_mask(lambda b, h, q, k: k % 2 == 0, 1, 1, *sizes, BLOCK_SIZE=block_size)
    mask.mask_mod = rule
    prepare = torch.compile(internal("dispatch.block_mask").prepare_block_mask, fullgraph=True, backend="eager")
    inputs, plain = make_qkv(trainer.device, 2, 300, 330, 2, 1), create_mask(rule, 2, 2, *sizes)
    check_both_passes(trainer, *inputs, prepare("mask", mask, (2, 2)), plain)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", None), ("aot_eager", True)])
def test_one_graph_serves_any_blocks(lib, device, backend, dynamic):
    length, (q, k, v) = torch.tensor(0, device=device), make_qkv(device, 2, 128, 256)
    compiled = torch.compile(lib.attention, fullgraph=True, backend=backend, dynamic=dynamic)
    for index, keys in enumerate((100, 128, 200, 0)):
        length.fill_(keys)
        mask = create_block_mask(lambda b, h, q, k: k < length, None, None, 128, 256, device, BLOCK_SIZE=64)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            out = compiled(q.requires_grad_(), k, v, mask=mask)
        assert_matches(out.detach(), None, q.detach(), k, v, mask=torch.arange(256, device=device) < keys)
        gradients = (torch.autograd.grad(x.sum(), q) for x in (out, lib.attention(q, k, v, mask=mask)))
        torch.testing.assert_close(*gradients)
    mask.kv_num_blocks.fill_(5)
    with pytest.raises(ValueError, match="kv_num_blocks holds 5"):
        compiled(q, k, v, mask=mask)


@pytest.mark.parametrize("block_size", [64, 100])
def test_the_op_that_lists_blocks(internal, device, block_size):
    mask = create_block_mask(documents(device), 2, 1, 300, 330, device, BLOCK_SIZE=block_size)
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    arguments = (*lists, [2, 3], [300, 330], [block_size] * 2, True, "mask")
    torch.library.opcheck(internal("dispatch.block_mask").list_blocks_op, arguments)


@pytest.mark.usefixtures("fresh_compiler")
def test_lists_that_a_graph_makes(lib, device):
    """As in video models that choose their blocks in each layer."""

    def attend(function, q, k, v, blocks):
        counts, indices = blocks.sum(-1).int(), blocks.int().argsort(dim=-1, descending=True).int()
        mask = BlockMask.from_kv_blocks(torch.zeros_like(counts), indices, counts, indices, BLOCK_SIZE=64)
        return function(q, k, v, mask)

    inputs, blocks = make_qkv(device, 2, 128, 192), randn(device, 2, 4, 2, 3) > 0
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    out = compiled(lambda *x: lib.attention(*x[:3], mask=x[3]), *inputs, blocks)
    assert_matches(out, None, *inputs, mask=spelled_out(blocks, (64, 64), 128, 192))

    def quantized(q, k, v, mask):
        return lib.sageattn(q, k, v, "NHD", attn_mask=mask)

    assert torch.equal(compiled(quantized, *inputs, blocks), attend(quantized, *inputs, blocks))


@pytest.mark.usefixtures("fresh_compiler")
def test_an_exported_model_makes_its_own_block_mask(lib):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, lengths):
            mask = create_block_mask(lambda b, h, q, k: k < lengths[b], 2, None, 70, 150, "cpu")
            return lib.attention(q, k, v, mask=mask)

    inputs, lengths = make_qkv("cpu"), torch.tensor([140, 0])
    out = torch.export.export(Model(), (*inputs, torch.tensor([9, 9]))).module()(*inputs, lengths)
    assert_matches(out, None, *inputs, mask=torch.arange(150) < lengths[:, None, None, None])


@pytest.fixture
def preparations(internal, monkeypatch):
    reuse, seen = internal("exact.masks.reuse"), []
    prepare = reuse.from_block_mask
    monkeypatch.setattr(reuse, "from_block_mask", lambda *arguments: seen.append(None) or prepare(*arguments))
    return seen


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_share_a_preparation_until_something_changes(lib, device, preparations, mode):
    def rule(b, h, q, k):
        first, last = state.ends[b].unbind()
        return state.compare(k % state.period, first) & (k < last)

    with mode():
        ends = torch.tensor([[1, 140], [2, 90]], device=device)
        state, inputs = SimpleNamespace(ends=ends, period=7, compare=torch.gt), make_qkv(device)
        mask = create_block_mask(rule, 2, None, 70, 150, device)
        changes = (
            lambda: None,
            lambda: ends.data[1].sub_(1),
            lambda: setattr(state, "period", 5),
            lambda: setattr(state, "compare", torch.ge),
            lambda: setattr(state, "ends", ends - 1),
            lambda: setattr(mask, "mask_mod", lambda b, h, q, k: rule(b, h, q, k) & (q > 3)),
        )
        for count, change in enumerate(changes, 1):
            change()
            plain = create_mask(mask.mask_mod, 2, 1, 70, 150, device)
            for _ in range(2):
                assert_matches(lib.attention(*inputs, mask=mask), None, *inputs, mask=plain)
            assert len(preparations) == count
        mask.kv_num_blocks.data.zero_()
        assert not lib.attention(*inputs, mask=mask).any()


def test_a_kept_preparation_serves_training_and_goes_with_its_mask(lib, internal, device):
    mask, (q, k, v) = create_block_mask(lambda b, h, q, k: k <= q, None, None, 70, 150, device), make_qkv(device)
    with torch.inference_mode():
        lib.attention(q, k, v, mask=mask)

    def total(q):
        return lib.attention(q, k, v, mask=mask).float().sum()

    by_transform = torch.func.grad(total)(q)
    torch.testing.assert_close(torch.autograd.grad(total(q.requires_grad_()), q)[0], by_transform)
    table = weakref.ref(internal("exact.masks.reuse")._KEPT[mask].mask.table)
    mask = None
    gc.collect()
    assert table() is None


def test_a_rule_that_cannot_be_compared_is_evaluated_again(lib, preparations):
    lengths, inputs = numpy.array([100, 30]), make_qkv("cpu")
    mask = create_block_mask(lambda b, h, q, k: k < torch.as_tensor(lengths)[b], 2, None, 70, 150, "cpu")
    for _ in range(2):
        lengths -= 10
        plain = torch.arange(150) < torch.as_tensor(lengths)[:, None, None, None]
        assert_matches(lib.attention(*inputs, mask=mask), None, *inputs, mask=plain)
    assert len(preparations) == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_mod": lambda score, *place: score}, NotImplementedError, "score_mod is set"),
        ({"return_aux": AuxRequest(max_scores=True)}, NotImplementedError, "max_scores"),
        ({"return_aux": AuxRequest(), "return_lse": True}, ValueError, "both set"),
        ({"enable_gqa": False}, ValueError, "enable_gqa is False"),
        ({"block_mask": randn("cpu", 70, 150) > 0}, TypeError, "block_mask is a Tensor"),
        (
            {"block_mask": create_block_mask(lambda b, h, q, k: k <= q, None, None, 70, 140, "cpu")},
            ValueError,
            "block_mask was prepared for 140 keys; there are 150",
        ),
    ],
)
def test_bad_arguments(lib, options, error, message):
    with pytest.raises(error, match=message):
        lib.flex_attention(*heads_first(make_qkv("cpu")), **{"enable_gqa": True} | options)
