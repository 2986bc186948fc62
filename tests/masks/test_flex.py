"""torch's `BlockMask`, and the drop-in for `flex_attention`."""

from functools import partial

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
    for given, whole in ((lib.prepare_mask(mask), True), (mask, False)):
        compiled = torch.compile(lib.flex_attention, fullgraph=whole, backend="aot_eager")
        assert torch.equal(compiled(*inputs, block_mask=given), expected)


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
