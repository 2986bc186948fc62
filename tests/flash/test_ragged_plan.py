"""Plans of ragged calls for full-sized GPUs, checked without one."""

import random

import pytest
import torch

from cute_kernels.instances import GENERAL, PLAIN, RAGGED, WINDOWED


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture
def plan(internal, dry_run, make_gpu):
    """Returns the call's program."""

    def make(*tensors, gpu=None, **options):
        call = internal("exact.call").Call(*tensors, **options)
        return dry_run(internal("exact.plan").plan_attention, call, gpu or make_gpu())

    return make


def launched(program):
    return [step[0] for step in program.steps if isinstance(step, tuple)]


@pytest.mark.parametrize(
    ("capabilities", "arch"), [([(8, 0), (8, 6)], "8.0"), ([(9, 0)], "9.0a"), ([(10, 3)], "10.0"), ([(12, 0)], "12.0")]
)
def test_random_plans_cover_their_problem_and_use_every_instance(plan, make_gpu, capabilities, arch):
    rng, used, instances = random.Random(0), set(), {x.name: x for x in RAGGED}
    for capability in capabilities * (5000 // len(capabilities)):
        batch, kv_heads, group = rng.choice([1, 2, 33]), rng.choice([1, 8]), rng.choice([1, 7])
        queries, keys = (int(2 ** rng.uniform(0, 15)) for _ in range(2))
        dim = rng.randint(1, rng.choice([64, 128, 256, 256, 1280]))
        value_dim = rng.choice([dim, rng.randint(1, 256)])
        dtype = rng.choice([torch.bfloat16, torch.float16] * 3 + [torch.float32])
        shapes = [(queries, kv_heads * group, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim)]
        tensors = [meta(batch * length, *rest, dtype=dtype) for length, *rest in shapes]
        scope = rng.choice([PLAIN, PLAIN, WINDOWED, GENERAL])
        options = [{}, {"window_left": 300}, {"softcap": 9.0}]
        options = options[[PLAIN, WINDOWED, GENERAL].index(scope)] | {"strategy": rng.choice(["auto", "sm80"])}
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), meta(batch + 1, dtype=torch.int32))
        program = plan(*tensors, max_seqlen_q=queries, max_seqlen_k=keys, gpu=make_gpu(capability), **options)
        names = launched(program)
        for instance in filter(None, map(instances.get, names)):
            assert getattr(torch, instance.dtype) == dtype
            assert instance.deep if dim > 256 else instance.head_dim >= dim
            assert instance.value_columns * names.count(instance.name) >= value_dim
            assert instance.scope >= scope
            used.add(instance.name)
        assert program.scratch_bytes < 2**26
    assert used == {instance.name for instance in RAGGED if instance.arch == arch and not instance.masked}


def test_launches_only_what_a_batch_needs(plan):
    def kinds(batch, keys, **options):
        q, cache = meta(batch, 1, 32, 128), meta(batch, keys, 8, 128)
        lengths = meta(batch, dtype=torch.int32)
        names = launched(plan(q, cache, cache, cache_seqlens=lengths, cached=True, **options))
        return [name.partition("_")[0] for name in names]

    assert kinds(16, 8192) == ["schedule", "sm80", "merge"]
    assert kinds(1, 8192) == kinds(3, 1024) == ["sm80", "merge"]
    assert kinds(16, 32) == kinds(16, 8192, num_splits=1) == ["sm80"]


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "packs"),
    [(16, 16, 4096, True), (16, 32, 4096, False), (1, 64, 16384, True), (1, 128, 16384, False), (1, 16, 512, False)],
)
def test_heads_are_packed_where_that_is_faster(plan, batch, queries, keys, packs):
    q, k = meta(batch, queries, 32, 128), meta(batch, keys, 8, 128)
    assert any("ragged" in name for name in launched(plan(q, k, k))) == packs


@pytest.mark.parametrize(
    ("batch", "kilobytes", "blocks"), [(100, 228, 4), (140, 228, 5), (190, 228, 6), (70, 164, 3), (70, 100, 2)]
)
def test_a_decode_s_waves_of_blocks_are_alike(make_gpu, plan, batch, kilobytes, blocks):
    gpu = make_gpu(shared_bytes=kilobytes * 1024)
    program = plan(meta(batch, 1, 32, 128), *[meta(batch, 4096, 8, 128)] * 2, gpu=gpu)
    claimed = program.steps[0][1]["args"]["claimed_bytes"]
    assert gpu.shared_bytes // (claimed + 1024) == blocks


@pytest.mark.parametrize(("page_size", "family"), [(1, "sm80"), (12, "sm80"), (8, "sm90"), (48, "sm90")])
def test_a_prefill_takes_tma_if_its_pages_allow(plan, page_size, family):
    q, cache, table = meta(4, 2048, 32, 128), meta(99, page_size, 8, 128), meta(4, 2048, dtype=torch.int32)
    assert launched(plan(q, cache, cache, block_table=table, cached=True))[-1].startswith(family)


def test_scratch_ignores_the_pool_and_the_table_s_width(plan):
    def scratch(pages, width):
        q, cache, table = meta(64, 1, 32, 128), meta(pages, 16, 8, 128), meta(64, width, dtype=torch.int32)
        lengths = meta(64, dtype=torch.int32)
        return plan(q, cache, cache, cache_seqlens=lengths, block_table=table, cached=True).scratch_bytes

    assert 0 < scratch(10**3, 10**3) == scratch(10**7, 10**6) < 2**24


def test_sizes_past_the_limits(plan):
    cache, table = meta(9, 2**10, 1, 64), meta(1, 2**20, dtype=torch.int32)
    with pytest.raises(ValueError, match="has 1073741824 keys; the kernels take at most"):
        plan(meta(1, 1, 1, 64), cache, cache, block_table=table, cached=True)
