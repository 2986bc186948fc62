"""Plans, checked without a GPU."""

import random

import pytest
import torch
from oracle import make_qkv, randn

from cute_kernels.instances import BIASED, FORWARD, PLAIN, WINDOWED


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
    assert lib.explain(q, make_k(), v).lines["copies"].partition(":")[0] == ("K" if copied else "none")


def test_explain_tells_of_copies_into_out(lib):
    q, k, v = make_qkv("meta")
    assert "overlaps an input" in str(lib.explain(q, k, v, out=q))
    assert "note" not in str(lib.explain(q, k, v, out=torch.empty_like(q)))
    with torch.autocast("cpu"):
        q, k, v = make_qkv("cpu", dtype=torch.float32)
        assert "converted to float32" in str(lib.explain(q, k, v, out=torch.empty_like(q)))


@pytest.mark.parametrize(
    ("capabilities", "arch"), [([(8, 0), (8, 6)], "8.0"), ([(9, 0)], "9.0a"), ([(10, 3)], "10.0"), ([(12, 0)], "12.0")]
)
def test_random_plans_cover_their_problem_and_use_every_instance(lib, internal, capabilities, arch):
    rng = random.Random(0)
    used = set()
    for capability in capabilities * (8000 // len(capabilities)):
        batch, kv_heads, group = rng.choice([1, 2, 33, 200]), rng.choice([1, 8]), rng.choice([1, 7])
        queries, keys = (int(2 ** rng.uniform(0, 16)) for _ in range(2))
        dim = rng.randint(1, rng.choice([64, 128, 256, 256, 1280]))
        value_dim = rng.choice([dim, rng.randint(1, 256)])
        dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
        shapes = [(queries, kv_heads * group, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim)]
        inputs = [torch.empty(batch, *shape, dtype=dtype, device="meta") for shape in shapes]
        options = {
            "causal": rng.random() < 0.5,
            "softcap": rng.choice([None, None, 9.0]),
            "strategy": rng.choice(["auto", "sm80"]),
        }
        options["window"] = rng.choice([None, None, (300, 0)])
        options["mask"] = rng.choice([None, None, torch.empty(keys, dtype=torch.bool, device="meta")])
        plan = lib.explain(*inputs, **options, capability=capability).plan
        if isinstance(plan, internal("exact.ragged.plan").RaggedPlan):
            continue
        instance, schedule = plan.instance, plan.schedule
        assert getattr(torch, instance.dtype) == dtype
        assert dim > 128 if instance.deep else instance.head_dim >= dim
        assert instance.value_columns >= min(value_dim, 128 if dtype == torch.float32 else 256)
        assert instance.scope >= (BIASED if options["softcap"] else WINDOWED if options["window"] else PLAIN)
        assert instance.scope != BIASED or options["mask"] is None
        assert instance.masked or options["mask"] is None
        assert 0 <= schedule.row_tiles * instance.tile_rows - queries < instance.tile_rows
        pieces = (schedule.tiles - plan.tail.whole) * plan.tail.pieces
        assert 0 <= pieces <= 132
        assert pieces == 0 or (instance.cuts_tiles and 1 < plan.tail.pieces <= instance.warpgroups)
        resident = 132 * (instance.blocks_per_sm if instance.family == "sm90" else 1)
        assert schedule.blocks in (min(plan.tail.whole + pieces, resident), schedule.tiles * plan.splits)
        assert plan.splits <= max(8, 9 * 132 // schedule.tiles)
        assert 1 <= schedule.l2_group <= batch * kv_heads * group
        used.add(instance.name)
    assert used == {instance.name for instance in FORWARD if instance.arch == arch}


def test_few_queries_pack_their_heads_and_split_their_keys(lib):
    inputs = make_qkv("meta", 1, 1, 32768, 32, 8, 128)
    plan = dict(line.split(maxsplit=1) for line in str(lib.explain(*inputs, causal=True)).splitlines())
    assert "the queries of 4 heads together" in plan["tiles"]
    assert 3 * 132 < int(plan["grid"].split()[0]) == 8 * int(plan["splits"].partition(",")[0]) <= 4 * 132
    assert "splits   1\n" in str(lib.explain(*make_qkv("meta", 512, 1, 4096, 32, 8, 128)))
    for batch, splits in ((16, 2), (12, 4)):
        assert f"splits   {splits}," in str(lib.explain(*make_qkv("meta", batch, 1, 8192, 32, 8, 128)))
    assert "kernel   sm90" in str(lib.explain(*inputs, strategy="sm90"))
    for mask in (randn("meta", 32768), randn("meta", 32, 1, 32768) > 0):
        masked = dict(line.split(maxsplit=1) for line in str(lib.explain(*inputs, mask=mask)).splitlines())
        assert (masked["tiles"], masked["splits"]) == (plan["tiles"], plan["splits"])


def test_few_float32_queries_split_their_keys(lib):
    few, many = (lib.explain(*make_qkv("meta", 1, queries, 16384, 1, 1, dtype=torch.float32)) for queries in (1, 2**17))
    assert (few.plan.splits >= 64, many.plan.splits) == (True, 1)


@pytest.mark.parametrize("shape", [(4096,), (2, 1, 1, 4096), (4, 4096, 4096)])
def test_a_mask_s_scratch_memory_is_broadcast_like_it(internal, dry_run, make_gpu, shape):
    mask, exact = torch.empty(shape, dtype=torch.bool, device="meta"), internal("exact.plan")
    for given in (mask, mask.expand(2, 4, 4096, 4096)):
        program = dry_run(exact.plan_attention, exact.Call(*make_qkv("meta", 2, 4096, 4096), given), make_gpu())
        cells = mask.numel() // 64 // (64 if len(shape) == 3 else 1)
        assert 512 * cells < program.scratch_bytes < 520 * cells + 4096


@pytest.mark.parametrize(("heads", "causal", "cut"), [(34, False, 4), (34, True, 0), (33, False, 0), (60, False, 0)])
def test_a_last_round_that_would_leave_most_sms_idle_is_cut(lib, heads, causal, cut):
    text = str(lib.explain(*make_qkv("meta", 1, 512, 512, heads, heads, 256), causal=causal))
    assert f"{4 * heads} of 128 queries, in steps of 80 keys{f'; the last {cut} are cut in 2' * (cut > 0)}\n" in text


@pytest.mark.parametrize(("batch", "l2_group"), [(1, 4), (8, 2)])
def test_few_causal_tiles_are_ordered_in_larger_groups(lib, batch, l2_group):
    plan = lib.explain(*make_qkv("meta", batch, 6000, 6000, 16, 16, 256), causal=True)
    assert plan.plan.schedule.l2_group == l2_group


def test_a_small_problem_gets_small_tiles(lib):
    small, large = (lib.explain(*make_qkv("meta", batch, 1024, 1024, 8, 8)).plan for batch in (1, 128))
    assert small.instance.tile_rows < large.instance.tile_rows
