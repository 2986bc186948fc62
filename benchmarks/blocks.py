"""Both passes with blocks, beside compiled FlexAttention."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from .passes import compare, make_call, make_rows
from .timing import microseconds

# The backward pass has 2.5 times the operations of the forward pass.
TRAINING_WORK = 3.5
BLOCKS_LENGTH, BLOCKS_HEADS, BLOCKS_HEAD_DIM = 16384, 16, 128


def _random_blocks(size: int, share: float) -> tuple[BlockMask, float]:
    """Each head has its own. Also return the visible pairs of one head."""
    count = BLOCKS_LENGTH // size
    kept = torch.full((1, BLOCKS_HEADS, count), round(count * share), dtype=torch.int32, device="cuda")
    order = torch.rand(1, BLOCKS_HEADS, count, count, device="cuda").argsort(3).int()
    order[..., : round(count * share)] = order[..., : round(count * share)].sort(3).values
    mask = BlockMask.from_kv_blocks(torch.zeros_like(kept), order, kept, order, size)
    return mask, share * BLOCKS_LENGTH**2


def _document_blocks(size: int) -> tuple[BlockMask, float]:
    numbers = torch.arange(BLOCKS_LENGTH, device="cuda") // size
    mask = create_block_mask(
        lambda b, h, q, k: (numbers[q] == numbers[k]) & (k <= q), 1, 1, BLOCKS_LENGTH, BLOCKS_LENGTH
    )
    return mask, sum(count * (count + 1) / 2 for count in numbers.bincount().tolist())


BLOCKS = {
    "Half of the blocks of 128": partial(_random_blocks, 128, 1 / 2),
    "An eighth of the blocks of 128": partial(_random_blocks, 128, 1 / 8),
    "An eighth of the blocks of 64": partial(_random_blocks, 64, 1 / 8),
    "Causal documents of 1500": partial(_document_blocks, 1500),
}


def measure(lib: ModuleType) -> list[dict[str, Any]]:
    return [row for name, make in BLOCKS.items() for row in _rows(lib, name, *make())]


def _rows(lib: ModuleType, name: str, mask: BlockMask, pairs: float) -> list[dict[str, Any]]:
    inputs, prepared = (
        [make_rows(1, BLOCKS_LENGTH, BLOCKS_HEADS, BLOCKS_HEAD_DIM) for _ in range(3)],
        lib.prepare_mask(mask),
    )
    is_fine = mask.BLOCK_SIZE[0] < 128
    # FlexAttention's own tiles are larger than such blocks, and its backward pass does not compile for them.
    options: Any = {"BLOCK_M": 64, "BLOCK_N": 64} if is_fine else None
    flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, kernel_options=options)
    rows = []
    for training in (False, True):
        calls = {"ours": make_call(partial(lib.flex_attention, block_mask=prepared), inputs, training)}
        if not training:
            calls["sageattn"] = make_call(partial(lib.sageattn, attn_mask=prepared), inputs, training)
        if not (training and is_fine):
            calls["flex"] = make_call(flex, inputs, training)
            compare(name, calls, "flex")
        operations = 4 * pairs * BLOCKS_HEADS * BLOCKS_HEAD_DIM * (TRAINING_WORK if training else 1)
        speeds = {label: operations / time / 1e6 for label, time in microseconds(calls).items()}
        rows.append({"name": name, "training": training, "tflops": speeds})
    return rows
