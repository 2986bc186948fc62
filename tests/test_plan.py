"""Plans, checked without a GPU."""

import random

import pytest
import torch
from oracle import make_qkv, randn

from cute_kernels.instances import SM90_FORWARD


def test_explain_prints_the_plan(lib):
    text = str(lib.explain(*make_qkv("meta", 4, 4096, 4096, 32, 8, 80), causal=True))
    for part in ("(4, 4096, 32, 80) bfloat16", "causal", "capability 9.0", "sm90_forward_bfloat16_d96", "D 80 to 96"):
        assert part in text
    assert "copies   none" in text


def test_explain_follows_the_device_unless_told_a_capability(lib):
    inputs = make_qkv("cpu")
    assert "reference" in str(lib.explain(*inputs))
    assert "sm90" in str(lib.explain(*inputs, capability=(9, 0)))
    assert "reference" in str(lib.explain(*make_qkv("meta"), strategy="reference"))


def test_explain_takes_fake_tensors(lib):
    with torch._subclasses.FakeTensorMode():
        q, k, v = make_qkv("cpu")
        assert "sm90" in str(lib.explain(q, k, v, out=torch.empty_like(q), capability=(9, 0)))


@pytest.mark.parametrize(
    ("make_k", "copied"),
    [
        (lambda: randn("meta", 2, 2, 150, 64).transpose(1, 2), False),
        (lambda: randn("meta", 2, 150, 3, 2, 64)[:, :, 1], False),
        (lambda: randn("meta", 2, 150, 2, 72)[..., 8:], False),
        (lambda: randn("meta", 1, 150, 1, 64).expand(2, 150, 2, 64), False),
        (lambda: randn("meta", 2, 150, 2, 72)[..., 1:65], True),
        (lambda: randn("meta", 2, 150, 2, 65)[..., :64], True),
        (lambda: randn("meta", 2, 64, 2, 150).transpose(1, 3), True),
        (lambda: randn("meta", 2, 150, 2, 2**32)[..., :64], True),
    ],
)
def test_copies_only_what_tma_cannot_read(lib, make_k, copied):
    q, _, v = make_qkv("meta")
    assert lib.explain(q, make_k(), v).method.copied == (False, copied, False, False)


def test_explain_tells_of_copies_into_out(lib):
    q, k, v = make_qkv("meta")
    assert "overlaps an input" in str(lib.explain(q, k, v, out=q))
    assert "note" not in str(lib.explain(q, k, v, out=torch.empty_like(q)))
    with torch.autocast("cpu"):
        q, k, v = make_qkv("cpu", dtype=torch.float32)
        assert "converted to float32" in str(lib.explain(q, k, v, out=torch.empty_like(q)))


def test_random_plans_cover_their_problem_and_use_every_instance(lib):
    rng = random.Random(0)
    used = set()
    for _ in range(1500):
        batch, kv_heads, group = rng.choice([1, 2, 33]), rng.choice([1, 8]), rng.choice([1, 7])
        queries, keys = (int(2 ** rng.uniform(0, 16)) for _ in range(2))
        dim = rng.randint(1, 256)
        value_dim = rng.choice([dim, rng.randint(1, 256)])
        dtype = rng.choice([torch.bfloat16, torch.float16])
        shapes = [(queries, kv_heads * group, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim)]
        inputs = [torch.empty(batch, *shape, dtype=dtype, device="meta") for shape in shapes]
        method = lib.explain(*inputs, causal=rng.random() < 0.5).method
        instance, schedule = method.instance, method.schedule
        assert getattr(torch, instance.dtype) == dtype
        assert instance.head_dim >= dim
        assert instance.value_dim >= value_dim
        assert 0 <= schedule.row_tiles * instance.tile_rows - queries < instance.tile_rows
        assert 1 <= schedule.blocks <= min(schedule.tiles, 132)
        assert 1 <= schedule.section <= batch * kv_heads * group
        used.add(instance.name)
    assert used == {instance.name for instance in SM90_FORWARD}


def test_a_small_problem_gets_small_tiles(lib):
    small, large = (lib.explain(*make_qkv("meta", batch, 1024, 1024, 8, 8)).method for batch in (1, 128))
    assert small.instance.tile_rows < large.instance.tile_rows
