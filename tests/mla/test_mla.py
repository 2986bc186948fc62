"""MLA's results, on the CPU and with each GPU kernel."""

import math
import random

import pytest
import torch
from mla_oracle import assert_right, check, for_decode, make_batch
from oracle import poisoned_memory

KERNELS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90", "sm90-wgmma", "sm80")]
each_kernel = pytest.mark.parametrize("strategy", KERNELS, indirect=True)
# Few enough keys for a single launch; and enough for a schedule with splits.
each_size = pytest.mark.parametrize("long", [70, 1500])


@pytest.fixture(params=["auto", *KERNELS])
def strategy(request, patch_plans):
    """Hopper has a kernel of its own for few tokens, and these tests have few."""
    name, _, only = request.param.partition("-")
    if only:
        patch_plans("mla.plan", "_plan_few_tokens", lambda *_: None)
    return name


@pytest.fixture
def device(strategy):
    return "cpu" if strategy == "auto" else "cuda"


@pytest.mark.edge
@each_size
@pytest.mark.parametrize(("heads", "page_size"), [(16, 1), (8, 4), (20, 13), (128, 64)])
def test_mixed_batch(lib, device, strategy, dtype, heads, page_size, long):
    batch = make_batch(device, [1, 9, 0, 5, 2, 3], [long, 13, 4, long + 3, 0, 1], heads, page_size, dtype)
    check(lib, batch, strategy, causal=dtype == torch.bfloat16)


@pytest.mark.seeds(16)
def test_random_batches(lib, device, strategy, seed):
    choose = random.Random(seed).choice
    requests = range(choose([1, 2, 7]))
    q_lens = [choose([0, 1, 1, 2, 4, 5, 17, 70]) for _ in requests]
    kv_lens = [choose([0, 1, 31, 32, 33, 63, 64, 65, 129, 400, 2500]) for _ in requests]
    sizes = (choose([1, 3, 16, 20, 65]), choose([1, 1, 2, 16, 100]), choose([torch.bfloat16, torch.float16]))
    options = {"causal": choose([True, True, False]), "sm_scale": choose([None, 0.135, -0.05, 0.0])}
    check(lib, make_batch(device, q_lens, kv_lens, *sizes), strategy, **options)


@pytest.mark.edge
@each_size
@pytest.mark.parametrize("heads", [16, 20, 128])
def test_decode(lib, device, strategy, heads, long):
    batch = make_batch(device, [1] * 5, [long, 0, 1, 64, 2 * long], heads, 4)
    with poisoned_memory():
        assert_right(*lib.mla_paged_decode(**for_decode(batch), strategy=strategy), batch)


@pytest.mark.seeds(12)
def test_random_small_decodes_with_some_longer_requests(lib, device, strategy, seed):
    choose = random.Random(seed).choice
    q_lens = [choose([1, 2, 5]), *(choose([0, 1]) for _ in range(choose([0, 3, 40]))), 0, 0, 0, 0]
    kv_lens = [choose([0, 1, 32, 65, 129, 193, 700, 3000]) for _ in q_lens]
    sizes = (choose([1, 5, 16]), choose([1, 3, 64]), choose([torch.bfloat16, torch.float16]))
    check(lib, make_batch(device, q_lens, kv_lens, *sizes), strategy, causal=choose([True, False]))


@each_kernel
@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "heads"),
    [
        ([1500], [1503], 16),
        ([300, *[1] * 40], [9000, 60000, *range(100, 4000, 100)], 16),
        ([2] * 35, [4096] * 35, 128),
        ([1], [100000], 16),
        ([3000], [100], 16),
        ([900], [900], 16),
        ([1] * 66, [50000, *range(0, 650, 10)], 16),
    ],
)
def test_many_works_for_each_block(lib, strategy, q_lens, kv_lens, heads):
    batch = make_batch("cuda", q_lens, kv_lens, heads)
    first = check(lib, batch, strategy)
    assert all(map(torch.equal, first, lib.mla_paged_prefill(**batch, strategy=strategy)))


@each_kernel
@pytest.mark.parametrize(("heads", "page_size"), [(16, 64), (128, 192)])
def test_whole_pages_in_any_layout_give_the_bits_of_single_keys(lib, strategy, heads, page_size):
    """Hopper loads them by TMA."""
    batch = make_batch("cuda", [300, 1, 2, 7], [1000, 5000, 64, 191], heads, page_size)
    expected = check(lib, batch, strategy)
    caches = {name: batch[name] for name in ("ckv_cache", "kpe_cache")}
    by_keys = {name: x.transpose(0, 1).contiguous().transpose(0, 1) for name, x in caches.items()}
    keys = batch["kv_indices"][:, None] * page_size + torch.arange(page_size, device="cuda").int()
    singly = {name: x.flatten(0, 1)[:, None] for name, x in caches.items()}
    singly |= {"kv_indices": keys.flatten(), "kv_indptr": batch["kv_indptr"] * page_size}
    for changes in (by_keys, singly):
        assert all(map(torch.equal, lib.mla_paged_prefill(**batch | changes, strategy=strategy), expected))
    batch["kv_indices"][batch["kv_indptr"][1] + 3] = len(batch["ckv_cache"])
    out, _ = lib.mla_paged_prefill(**batch, strategy=strategy)
    assert out[300].isnan().all()
    assert torch.equal(out[301:], expected[0][301:])


@pytest.mark.parametrize("rise", [0.002, 0.01, 0.1])
def test_scores_that_keep_rising(lib, device, strategy, dtype, rise):
    """The softmax lets its maximum lag. One late key stands out for every other head."""
    batch = make_batch(device, [2], [500], dtype=dtype)
    batch["q_pe"][..., 0], batch["q_pe"][..., 1] = 8, torch.arange(16, device=device) % 2 * 8
    batch["kpe_cache"][batch["kv_indices"], 0, 0] = (torch.arange(500, device=device) * rise * 4).to(dtype)
    batch["kpe_cache"][batch["kv_indices"][470], 0, 1] = 24
    check(lib, batch, strategy, sm_scale=1 / 32)


def test_without_kv_lens_every_page_is_full(lib, device, strategy):
    batch = make_batch(device, [3, 2], [8, 20], page_size=4)
    assert_right(*lib.mla_paged_prefill(**batch | {"kv_lens": None}, strategy=strategy), batch)


def test_alignment_rows_with_no_key_and_the_lse_s_base(lib, device, strategy):
    batch = make_batch(device, [2, 5, 1], [5, 2, 256], heads=1)
    batch["q_nope"].zero_(), batch["q_pe"].zero_()
    batch["ckv_cache"][batch["kv_indices"]] = torch.tensor([0, 1, 2, 3, 4, 1, 3] + [1] * 256).to(batch["q_pe"])[
        :, None, None
    ]
    out, lse = lib.mla_paged_prefill(**batch, strategy=strategy)
    assert torch.equal(out, out.new_tensor([1.5, 2, 0, 0, 0, 1, 2, 1])[:, None, None].expand_as(out))
    torch.testing.assert_close(lse[:, 0], lse.new_tensor([4, 5, 0, 0, 0, 1, 2, 256]).log2())


@each_size
@pytest.mark.parametrize("scale", [-1e4, 1e30])
def test_huge_scores_stay_finite(lib, device, strategy, scale, long):
    batch = make_batch(device, [1], [long])
    out, lse = lib.mla_paged_prefill(**batch, sm_scale=scale, strategy=strategy)
    keys = torch.cat([batch["ckv_cache"], batch["kpe_cache"]], 2)[batch["kv_indices"], 0]
    best = (torch.cat([batch["q_nope"], batch["q_pe"]], 2).double() @ keys.double().T * scale).max(2)
    assert torch.equal(out, keys[best.indices, :512])
    torch.testing.assert_close(lse, (best.values / math.log(2)).float(), rtol=1e-5, atol=0)


@pytest.mark.edge
@each_size
def test_tokens_of_no_request_give_zero_and_spare_entries_may_hold_anything(lib, device, strategy, long):
    batch = make_batch(device, [5, 3, 9], [4, long, 4], page_size=2)
    expected = lib.mla_paged_prefill(**batch, strategy=strategy)
    batch["kv_indices"][:2] = batch["kv_indices"][-2:] = -1
    inner = {
        "qo_indptr": batch["qo_indptr"][1:3],
        "kv_indptr": batch["kv_indptr"][1::2],
        "kv_lens": batch["kv_lens"][1:2],
    }
    with poisoned_memory():
        results = lib.mla_paged_prefill(**batch | inner, strategy=strategy)
    for result, whole, nothing in zip(results, expected, (0, -math.inf)):
        torch.testing.assert_close(result[5:8], whole[5:8])
        assert (torch.cat([result[:5], result[8:]]) == nothing).all()


@pytest.mark.edge
@pytest.mark.parametrize(("q_lens", "kv_lens", "heads"), [([], [], 16), ([0], [5], 16), ([3], [0], 16), ([3], [5], 0)])
def test_empty_input(lib, device, strategy, q_lens, kv_lens, heads):
    out, lse = lib.mla_paged_prefill(**make_batch(device, q_lens, kv_lens, heads, spare_pages=0), strategy=strategy)
    assert torch.equal(out, out.new_zeros(sum(q_lens), heads, 512))
    assert torch.equal(lse, lse.new_full((sum(q_lens), heads), -math.inf))


@pytest.mark.edge
def test_any_layout_gives_the_same_bits(lib, device, strategy):
    batch = make_batch(device, [5, 1], [9, 30], page_size=4)
    expected = lib.mla_paged_prefill(**batch, strategy=strategy)
    for view in (
        lambda x: x.contiguous(),
        lambda x: x.transpose(0, x.dim() // 2).contiguous().transpose(0, x.dim() // 2),
        lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ):
        out, lse = (view(torch.zeros_like(x)) for x in expected)
        results = lib.mla_paged_prefill(
            **{name: view(x) for name, x in batch.items()}, out=out, lse=lse, strategy=strategy
        )
        assert results[0] is out
        assert results[1] is lse
        assert all(map(torch.equal, results, expected))
    assert torch.equal(lib.mla_paged_prefill(**batch, out=batch["q_nope"], strategy=strategy)[0], expected[0])


def test_pages_past_2_to_the_23(lib, device, strategy):
    """The pool is 9 GiB, of which only the used pages are ever touched."""
    batch = make_batch(device, [5], [70])
    pool = torch.empty(2**23 + 73, 1, 576, dtype=torch.bfloat16, device=device)
    pool[2**23 :] = torch.cat([batch["ckv_cache"], batch["kpe_cache"]], 2)
    moved = {"ckv_cache": pool[..., :512], "kpe_cache": pool[..., 512:], "kv_indices": batch["kv_indices"] + 2**23}
    results = (lib.mla_paged_prefill(**x, strategy=strategy) for x in (batch, batch | moved))
    assert all(map(torch.equal, *results))


@each_kernel
def test_70000_requests(lib, strategy):
    batch = make_batch("cuda", [70000], [70000], heads=2)
    batch |= {"kv_indptr": torch.arange(70001, device="cuda").int(), "kv_lens": None}
    expected = batch["ckv_cache"][batch["kv_indices"]].expand(-1, 2, -1)
    assert torch.equal(lib.mla_paged_decode(**for_decode(batch), strategy=strategy)[0], expected)
    assert torch.equal(
        lib.mla_paged_prefill(**batch | {"qo_indptr": batch["kv_indptr"]}, strategy=strategy)[0], expected
    )


@each_kernel
@each_size
@pytest.mark.edge
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("kv_indices", 4, -1), ("kv_indices", -5, 2**31 - 1), ("kv_lens", 1, 9999), ("kv_lens", 1, -1)],
)
def test_a_bad_entry_spoils_its_whole_request_and_no_other(lib, strategy, long, name, index, value):
    batch = make_batch("cuda", [3, 66, 3], [4, long, 4])
    expected = lib.mla_paged_prefill(**batch, strategy=strategy)
    batch[name][index] = value
    for result, clean in zip(lib.mla_paged_prefill(**batch, strategy=strategy), expected):
        assert result[3:-3].isnan().all()
        assert torch.equal(torch.cat([result[:3], result[-3:]]), torch.cat([clean[:3], clean[-3:]]))


@each_kernel
@each_size
@pytest.mark.edge
def test_bad_offsets_stay_in_bounds(lib, strategy, long):
    batch, choose = make_batch("cuda", [3, 20, 3], [4, long, 4]), random.Random(0).choice
    for _ in range(20):
        name = choose(["qo_indptr", "kv_indptr"])
        offsets = batch[name].new_tensor([choose([-(2**31), -1, 0, 2, 26, 27, long, 2**31 - 1]) for _ in range(4)])
        lib.mla_paged_prefill(**batch | {name: offsets, "kv_lens": choose([None, batch["kv_lens"]])}, strategy=strategy)
    check(lib, batch, strategy)


@each_kernel
@pytest.mark.edge
def test_a_small_decode_with_bad_entries_and_spare_tokens(lib, strategy):
    batch, choose = make_batch("cuda", [1] * 6, [40, 900, 900, 5, 0, 70]), random.Random(0).choice
    expected = lib.mla_paged_prefill(**batch, strategy=strategy)
    for _ in range(20):
        name = choose(["qo_indptr", "kv_indptr"])
        offsets = batch[name].new_tensor([choose([-(2**31), -1, 0, 0, 6, 6, 1915, 2**31 - 1]) for _ in range(7)])
        lib.mla_paged_prefill(**batch | {name: offsets, "kv_lens": choose([None, batch["kv_lens"]])}, strategy=strategy)
    batch["kv_indices"][500], batch["kv_lens"][3], batch["qo_indptr"][-1] = -1, 6, 5
    with poisoned_memory():
        results = lib.mla_paged_prefill(**batch, strategy=strategy)
    for result, clean, nothing in zip(results, expected, (0, -math.inf)):
        assert result[[1, 3]].isnan().all()
        torch.testing.assert_close(result[[0, 2, 4]], clean[[0, 2, 4]], rtol=2**-6, atol=2**-8)
        assert (result[5] == nothing).all()


@each_kernel
def test_one_graph_serves_other_lengths(lib, strategy):
    batch, graph = make_batch("cuda", [20, 20, 1], [3000, 3000, 3000], page_size=8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = lib.mla_paged_prefill(**batch, strategy=strategy)
    for q_lens, kv_lens in (([1, 1, 39], [8000, 5, 39]), ([0, 7, 2], [0, 7, 100])):
        for name, values in make_batch("cuda", q_lens, kv_lens, page_size=8).items():
            batch[name][: len(values)] = values
        graph.replay()
        assert_right(out, lse, batch)
