"""`indexer_logits` against its formula in float64."""

import math
import random

import pytest
import torch
from fp8_oracle import E4M3
from oracle import poisoned_memory
from topk_oracle import PLACES

pytestmark = [pytest.mark.edge, PLACES]
# Hopper's FP8 products keep about 14 bits of their sum.
ERROR = 2**-10


@pytest.mark.seeds(18)
def test_random_calls(lib, device, strategy, seed):
    rng = random.Random(seed)
    (heads, dim), page_size = rng.choice([(64, 128), (64, 128), (32, 128), (5, 24), (130, 64)]), rng.choice([64, 12])
    queries, pages = rng.choice([1, 2, 19]), rng.choice([1, 7, 30])
    q, keys = (torch.randn(*x, dim, device=device).to(E4M3) for x in ((2, queries, heads), (2, pages * page_size)))
    scales, weights = torch.randn(keys.shape[:2], device=device), torch.randn(q.shape[:3], device=device)
    starts, ends = torch.randint(-5, keys.shape[1] + 40, (2, 2, queries), device=device).int().sort(0).values
    starts = rng.choice([starts, None])
    places = torch.arange(keys.shape[1], device=device)
    unseen = (places >= ends[..., None]) | (places < (0 if starts is None else starts[..., None]))
    terms = (q.double() @ (keys.double() * scales[..., None]).mT[:, None]).relu() * weights[..., None]
    wanted = terms.sum(2).masked_fill(unseen, -math.inf)
    keys.view(torch.uint8)[unseen.all(1)], scales[unseen.all(1)] = 255, math.nan
    inputs, options = [q, keys, scales, weights, starts, ends], {"strategy": strategy}
    if seed % 3 == 0:
        inputs, wanted = [x if x is None else x[1] for x in inputs], wanted[1]
    elif seed % 3 == 1:
        table = torch.randperm(2 * pages, device=device)
        cache = torch.cat([x.view(torch.uint8).view(2 * pages, -1) for x in (keys, scales)], 1)[table.argsort()]
        stored, stored_scales = cache.split(page_size * dim, 1)
        inputs[1:3] = stored.view(E4M3).view(-1, page_size, dim), stored_scales.view(torch.float32)
        options["block_table"] = table.view(2, pages).int().masked_fill(unseen.all(1).view(2, pages, -1).all(2), -1)
    with poisoned_memory():
        logits = lib.indexer_logits(*inputs, **options)
    torch.testing.assert_close(logits.double(), wanted, rtol=0, atol=ERROR * terms.abs().sum(2).max().item())


def test_a_bad_page_gives_nan(lib, device, strategy):
    q, keys = (torch.ones(x, device=device).to(E4M3) for x in ((1, 1, 2, 16), (2, 4, 16)))
    floats, ends = (torch.ones(x, device=device) for x in ((2, 4), (1, 1, 2))), torch.tensor([[9]], device=device).int()
    table = torch.tensor([[1, 2, -1]], device=device).int()
    logits = lib.indexer_logits(q, keys, *floats, None, ends, block_table=table, strategy=strategy)
    torch.testing.assert_close(
        logits.cpu()[0, 0], torch.tensor([32] * 4 + [math.nan] * 5 + [-math.inf] * 3), equal_nan=True
    )
