"""Both passes with the masks that models use, beside torch's SDPA, and with blocks, beside compiled FlexAttention."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from .timing import Calls, microseconds

# Relative L2 between two implementations' results, each rounded to bfloat16 more than once.
ALLOWED_DIFFERENCE, ALLOWED_QUANTIZED = 2**-6, 0.08
# The backward pass has 2.5 times the operations of the forward pass.
TRAINING_WORK = 3.5
BLOCKS_LENGTH, BLOCKS_HEADS, BLOCKS_HEAD_DIM = 16384, 16, 128


def _padding(batch: int, length: int) -> Tensor:
    lengths = torch.linspace(length // 4, length, batch, device="cuda")
    return torch.arange(length, device="cuda") < lengths[:, None, None, None]


def _causal_padding(batch: int, length: int) -> Tensor:
    return _padding(batch, length).expand(-1, -1, length, -1).tril()


def _lowest(kept: Tensor) -> Tensor:
    return torch.zeros_like(kept, dtype=torch.bfloat16).masked_fill_(~kept, torch.finfo(torch.bfloat16).min)


def _documents(length: int, size: int) -> Tensor:
    numbers = torch.arange(length, device="cuda") // size
    return (numbers[:, None] == numbers).tril()[None, None]


def _learned(heads: int, length: int) -> Tensor:
    return torch.randn(1, heads, length, length, device="cuda", dtype=torch.bfloat16, requires_grad=True)


class Everyday(NamedTuple):
    batch: int
    heads: int
    length: int
    head_dim: int
    mask: Callable[[], Tensor]
    dropout: float = 0.0
    decoding_heads: int = 0  # of K, where there is one query


EVERYDAY = {
    "BERT padded": Everyday(32, 12, 512, 64, lambda: _padding(32, 512)),
    "BERT padded, dropout": Everyday(32, 12, 512, 64, lambda: _padding(32, 512), 0.1),
    "Llama padded": Everyday(8, 32, 2048, 128, lambda: _causal_padding(8, 2048)),
    "Llama padded, finfo.min": Everyday(8, 32, 2048, 128, lambda: _lowest(_causal_padding(8, 2048))),
    "Packed documents": Everyday(1, 16, 8192, 128, lambda: _documents(8192, 700)),
    "T5 bias": Everyday(16, 12, 512, 64, lambda: _learned(12, 512)),
    "Static cache step": Everyday(8, 32, 8192, 128, lambda: _padding(8, 8192), decoding_heads=8),
}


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


def measure(lib: ModuleType) -> dict[str, Any]:
    return {
        "everyday": [row for name, call in EVERYDAY.items() for row in everyday_rows(lib, name, call)],
        "blocks": [row for name, make in BLOCKS.items() for row in block_rows(lib, name, *make())],
    }


def everyday_rows(lib: ModuleType, name: str, call: Everyday) -> list[dict[str, Any]]:
    queries, kv_heads = (1, call.decoding_heads) if call.decoding_heads else (call.length, call.heads)
    sizes = ((queries, call.heads), (call.length, kv_heads), (call.length, kv_heads))
    inputs = [*(_rows(call.batch, *size, call.head_dim) for size in sizes), call.mask()]
    functions = {"ours": lib.scaled_dot_product_attention, "sdpa": scaled_dot_product_attention}
    rows = []
    for training in (False, True)[: 1 + (queries > 1)]:
        checked, timed = (
            {
                label: _run(partial(function, dropout_p=dropout, enable_gqa=kv_heads < call.heads), inputs, training)
                for label, function in functions.items()
            }
            for dropout in (0.0, call.dropout)
        )
        _compare(name, checked, "sdpa")
        rows.append({"name": name, "training": training, "us": microseconds(timed)})
    return rows


def block_rows(lib: ModuleType, name: str, mask: BlockMask, pairs: float) -> list[dict[str, Any]]:
    inputs, prepared = (
        [_rows(1, BLOCKS_LENGTH, BLOCKS_HEADS, BLOCKS_HEAD_DIM) for _ in range(3)],
        lib.prepare_mask(mask),
    )
    is_fine = mask.BLOCK_SIZE[0] < 128
    # FlexAttention's own tiles are larger than such blocks, and its backward pass does not compile for them.
    options: Any = {"BLOCK_M": 64, "BLOCK_N": 64} if is_fine else None
    flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, kernel_options=options)
    rows = []
    for training in (False, True):
        calls = {"ours": _run(partial(lib.flex_attention, block_mask=prepared), inputs, training)}
        if not training:
            calls["sageattn"] = _run(partial(lib.sageattn, attn_mask=prepared), inputs, training)
        if not (training and is_fine):
            calls["flex"] = _run(flex, inputs, training)
            _compare(name, calls, "flex")
        operations = 4 * pairs * BLOCKS_HEADS * BLOCKS_HEAD_DIM * (TRAINING_WORK if training else 1)
        speeds = {label: operations / time / 1e6 for label, time in microseconds(calls).items()}
        rows.append({"name": name, "training": training, "tflops": speeds})
    return rows


def _rows(batch: int, length: int, heads: int, head_dim: int) -> Tensor:
    return (
        torch.randn(batch, length, heads, head_dim, device="cuda", dtype=torch.bfloat16)
        .transpose(1, 2)
        .requires_grad_()
    )


def _run(function: Callable[..., Tensor], inputs: list[Tensor], training: bool) -> Callable[[], Any]:
    """Return a call that gives the output, or all gradients."""
    if not training:
        return partial(function, *(x.detach() for x in inputs))
    learned, grad = [x for x in inputs if x.requires_grad], inputs[0].detach().flip(2)
    return lambda: torch.autograd.grad(function(*inputs), learned, grad)


def _compare(name: str, calls: Calls, peer: str) -> None:
    results: dict[str, Any] = {label: call() for label, call in calls.items()}
    for label, found in results.items():
        for own, expected in zip(found, results[peer]) if isinstance(found, tuple) else [(found, results[peer])]:
            difference = (own - expected).float().norm() / expected.float().norm()
            if not difference < (ALLOWED_QUANTIZED if label == "sageattn" else ALLOWED_DIFFERENCE):
                raise RuntimeError(f"{name}: {label} differs from {peer} by {difference:.2e}")
