"""Taking padding out and putting it back."""

import pytest
import torch
from oracle import plain_attention


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32])
def test_a_round_trip_through_varlen_attention(lib, device, mask_dtype):
    kept = torch.tensor([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]], device=device).bool()
    x = torch.randn(3, 5, 2, 8, device=device, requires_grad=True)
    rows, indices, offsets, longest, used = lib.bert_padding.unpad_input(x, kept.to(mask_dtype))
    assert (indices.tolist(), offsets.tolist(), longest) == ([1, 2, 4, 10, 11, 12, 13], [0, 3, 3, 7], 4)
    assert (indices.dtype, offsets.dtype, used.dtype, used.tolist()) == (torch.int64, *[torch.int32] * 2, [3, 0, 4])

    out = lib.flash_attn_varlen_func(rows, rows, rows, offsets, offsets, longest, longest)
    out = lib.bert_padding.pad_input(out, indices, 3, 5)
    expected = plain_attention(x, x, x, mask=kept[:, None, None])[0] * kept[..., None, None]
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (out, expected)))


def test_unused_rows_are_kept_but_not_counted(lib):
    real, unused = torch.tensor([[1, 0, 0], [1, 1, 0]]), torch.tensor([[0, 1, 0], [0, 0, 0]])
    rows, _, offsets, longest, used = lib.bert_padding.unpad_input(torch.arange(6).view(2, 3), real, unused)
    assert (rows.tolist(), offsets.tolist(), longest, used.tolist()) == ([0, 1, 3, 4], [0, 2, 4], 2, [1, 2])


def test_a_mask_of_another_shape_is_refused(lib):
    with pytest.raises(ValueError, match=r"attention_mask has shape \(3, 2\); it must be \(2, 3\)"):
        lib.bert_padding.unpad_input(torch.ones(2, 3, 4), torch.ones(3, 2))
