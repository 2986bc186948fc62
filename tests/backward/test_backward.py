"""Gradients of `attention` and of the `flash_attn_*` functions."""

import math
import random
from functools import partial

import pytest
import torch
from conftest import make_flash
from gpus import ARCH
from gradient_oracle import assert_gradients, gradients
from gradient_oracle import check_gradients as check
from oracle import head_sizes, in_random_layout, make_qkv, plain_attention, randn, relative_l2
from ragged_oracle import Flash, expected, random_options

from cute_kernels.instances import BACKWARD, FUSED_BACKWARD

PLACES = ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def flash(trainer):
    return trainer


@pytest.mark.edge
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("instance", [x for x in BACKWARD if x.arch == ARCH], ids=lambda instance: instance.name)
def test_instance(request, lib, internal, force, place, instance):
    own = next(x for x in internal("runtime.instances").BACKWARD if x.name == instance.name)
    force("_deterministic", own)
    force("fastest_float32", own)
    launched = request.getfixturevalue("emulated") if place == "emulated" else [instance.name]
    flash = Flash(lib, place, instance.family)
    inputs = make_qkv(flash.device, 1, 150, 290, 2, 1, *head_sizes(instance), dtype=getattr(torch, instance.dtype))
    check(flash, *inputs, causal=True, softcap=3.0 if instance.general else None)
    assert instance.name in launched


@pytest.mark.edge
@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("instance", [x for x in FUSED_BACKWARD if not x.drops], ids=lambda instance: instance.name)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (70, 20), "scale": -0.1}], ids=str)
def test_fused_instance(request, lib, place, instance, options):
    launched = request.getfixturevalue("emulated") if place == "emulated" else [instance.name]
    flash, dim = Flash(lib, place, "sm90"), instance.head_dim
    options = options | {"mask": randn(flash.device, 2, 4, 200, 290) > 0} if instance.masked else options
    options = options | {"softcap": 3.0} if instance.caps else options
    inputs = make_qkv(flash.device, 2, 200, 290, 4, 2, dim - 8 * bool(options), dim, getattr(torch, instance.dtype))
    check(flash, *inputs, **options)
    assert instance.name in launched


@pytest.mark.edge
@pytest.mark.seeds(8)
@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize("place", PLACES)
def test_any_room_for_the_sums_gives_the_same_gradients(request, lib, force, place, seed):
    """With at most two tiles of keys, the order of a sum's terms does not matter."""
    rng, flash = random.Random(seed), make_flash(request, f"{place}-sm90")
    kv_heads, group, dim = rng.choice([(7, 1, 64), (3, 2, 120), (2, 4, 40), (5, 1, 128), (3, 2, 200), (5, 1, 160)])
    attend = partial(lib.flash_attn_func, causal=rng.random() < 0.5, return_attn_probs=True)
    inputs = make_qkv(flash.device, 2, rng.randint(1, 140), rng.randint(100, 140), kv_heads * group, kv_heads, dim)
    if seed % 2:
        lengths = [(70, 140), (0, 5), (4, 0), (130, 30)]
        rng.shuffle(lengths)
        sequences = flash.sequences(lengths, kv_heads * group, kv_heads, dim)
        offsets = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), map(flash.offsets, sequences)))
        attend = partial(lib.flash_attn_varlen_func, **attend.keywords, **offsets, max_seqlen_q=1, max_seqlen_k=1)
        inputs = [torch.cat(x) for x in sequences]
    force("choose_parts", rng.choice([1, group]))
    force("choose_l2_group", rng.randint(1, 2))
    force("recyclers_find_deltas", False)
    grads, found = [torch.randn_like(inputs[0])], []
    for held in (1000, rng.randint(1, 4)):
        force("held_batch_heads", held)
        found.append(gradients(attend, inputs, grads))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(
    ("queries", "keys", "options", "fused"),
    [
        (128, 512, {}, True),
        (128, 512, {"causal": True}, True),
        (128, 512, {"deterministic": True}, False),
        (128, 512, {"window_size": (30, 30)}, False),
        (128, 256, {}, False),
        (1, 512, {}, True),
    ],
)
def test_who_gets_the_fused_kernel(lib, emulated, patch_plans, queries, keys, options, fused):
    """With 256 keys, there are fewer tiles than SMs."""
    patch_plans("exact.backward.choice", "MIN_FUSED_WORK", 2**19)
    inputs = make_qkv("cpu", 1, queries, keys, 3, 3, 64)
    gradients(partial(lib.flash_attn_func, return_attn_probs=True, **options), inputs, [torch.ones_like(inputs[0])])
    assert any("fused" in name for name in emulated) == fused


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "dim", "dtype", "kernel"),
    [
        (1, 150, 8000, 128, torch.bfloat16, "fused"),
        (1, 150, 150, 128, torch.bfloat16, "sm90_backward"),
        (8, 1000, 1000, 64, torch.float32, "sm90_backward_general_float32"),
        (8, 1000, 1000, 500, torch.float32, "sm90_backward_general_deep_float32"),
        (8, 1000, 1000, 520, torch.float32, "sm90_backward_general_deep_float32"),
        (8, 1000, 1000, 8, torch.float32, "sm80_backward_general_float32"),
        (500, 60, 60, 128, torch.float32, "64x16"),
        (500, 15, 15, 128, torch.float32, "16x16"),
    ],
)
def test_the_kernel_follows_the_sizes(internal, make_gpu, batch, queries, keys, dim, dtype, kernel):
    q, k, v = (torch.empty(batch, rows, 8, dim, dtype=dtype, device="meta") for rows in (queries, keys, keys))
    call = internal("exact.call").Call(q, k, v)
    plan = internal("exact.backward.choice").choose_backward(call, "sm90", make_gpu(), False, False)
    assert kernel in (plan.fused or plan.deterministic).name


@pytest.mark.edge
@pytest.mark.parametrize(
    ("parts", "dim", "options"), [(2, 64, {}), (4, 128, {"causal": True}), (2, 250, {"softcap": 3.0})]
)
def test_a_group_of_heads_in_parts(flash, force, parts, dim, options):
    force("choose_parts", parts)
    check(flash, *make_qkv(flash.device, 1, 70, 140, 8, 2, dim), **options)


@pytest.mark.edge
@pytest.mark.seeds(8)
def test_the_queries_in_shares(flash, force, always_listed, seed):
    """Some shares get no step."""
    rng, device = random.Random(seed), flash.device
    force("choose_parts", rng.choice([1, 2]))
    force("choose_shares", rng.choice([2, 3, 7]))
    dim, dtype = [(64, torch.half), (128, torch.bfloat16), (200, torch.half), (72, torch.float), (300, torch.half)][
        seed % 5
    ]
    queries, keys = rng.choice([(330, 77), (200, 140)])
    extras = {"causal": True, "window": (90, 30), "mask": randn(device, 2, 2, queries, keys) > 0.5}
    extras["mask"][0, 1, 64:] = False
    options = {name: value for name, value in extras.items() if rng.random() < 0.4}
    check(flash, *make_qkv(device, 2, queries, keys, 2, 1, dim, dtype=dtype), **options)


@pytest.mark.edge
@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dim", [24, 48, 64, 104, 192, 256])
def test_recyclers_find_the_deltas(request, place, dim, dtype):
    flash = make_flash(request, f"{place}-sm90")
    check(flash, *make_qkv(flash.device, 2, 150, 70, 2, 2, dim, dim - 8, dtype))


@pytest.mark.parametrize("hopper_stands_by", [False, True])
def test_parts_of_varlen_and_of_a_call_too_large_to_fuse(flash, force, patch_plans, hopper_stands_by):
    patch_plans("exact.backward.choice", "MIN_HOPPER_STANDBY_SCORES", 0 if hopper_stands_by else 2**60)
    force("choose_parts", 2)
    q, k, v = make_qkv(flash.device, 1, 70, 70, 4, 2, 64)
    q[..., 0], k[..., 0], offsets = 64, 1024, flash.ints([0, 70])
    attend = partial(flash.lib.flash_attn_varlen_func, return_attn_probs=True, strategy=flash.strategy)
    grads = [torch.randn_like(q)]
    ours = gradients(lambda *x: attend(*x, offsets, offsets, 70, 70), (q[0], k[0], v[0]), [grads[0][0]])
    exact = gradients(plain_attention, (q, k, v), grads, torch.double)
    assert all(relative_l2(x.double(), y[0]) < 2**-7 for x, y in zip(ours[1:], exact[1:]))


@pytest.mark.parametrize(
    ("batch", "length", "heads", "kv_heads", "parts"),
    [(1, 3000, 28, 4, 7), (1, 4096, 32, 1, 32), (64, 4096, 32, 8, 1), (1, 128, 32, 8, 1), (1, 3000, 4, 4, 1)],
)
def test_only_few_long_tiles_are_cut_into_parts(internal, make_gpu, batch, length, heads, kv_heads, parts):
    q, k, v = (torch.empty(batch, length, count, 128, device="meta") for count in (heads, kv_heads, kv_heads))
    call = internal("exact.call").Call(q, k, v, causal=True)
    assert internal("exact.backward.parts").choose_parts(call, make_gpu()) == parts


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "shared"),
    [(4, 4096, 77, 10, True), (1, 32760, 512, 12, True), (4, 300, 77, 10, False), (32, 4096, 77, 10, False)],
)
def test_only_few_long_tiles_share_out_their_queries(internal, make_gpu, batch, queries, keys, heads, shared):
    q, k, v = (torch.empty(batch, rows, heads, 64, dtype=torch.half, device="meta") for rows in (queries, keys, keys))
    shares = internal("exact.backward.parts").choose_shares(internal("exact.call").Call(q, k, v), 1, make_gpu())
    assert (shares > 1) == shared


@pytest.mark.edge
@pytest.mark.seeds(24)
def test_random_calls(flash, seed):
    rng, device = random.Random(seed), flash.device
    batch, queries, keys = rng.choice([(2, 1, 200), (1, 130, 65), (2, 70, 150), (1, 260, 530), (3, 33, 9)])
    kv_heads, group = rng.choice([(1, 1), (2, 1), (1, 3)] if queries < 200 else [(1, 1)])
    dim, value_dim = (rng.choice([64, 64, 128, rng.randint(2, 256)]) for _ in "dv")
    dtype, heads = rng.choice([torch.bfloat16, torch.half, torch.bfloat16, torch.half, torch.float]), kv_heads * group
    inputs = (
        in_random_layout(rng, x) for x in make_qkv(device, batch, queries, keys, heads, kv_heads, dim, value_dim, dtype)
    )
    bias = randn(device, *(rng.choice([1, size]) for size in (batch, heads, queries)), keys, dtype=dtype)
    extras = {
        "causal": True,
        "scale": rng.choice([0.05, -0.1]),
        "window": (rng.choice([-1, 17, 150]), rng.choice([-1, 0, 40])),
        "softcap": 3.0,
        "sinks": randn(device, heads, dtype=dtype),
        "mask": rng.choice([bias > -0.5, bias, bias.mT.contiguous().mT.masked_fill(bias < -1, -math.inf)]),
    }
    options = {name: value for name, value in extras.items() if rng.random() < 0.35}
    learnt = ["mask"] * ("mask" in options and options["mask"].is_floating_point())
    check(flash, *inputs, learnt, rng.random() < 0.5, **options)


@pytest.mark.edge
@pytest.mark.parametrize("shape", [(2, 3, 70, 90), (3, 70, 90), (2, 1, 1, 90), (70, 90)], ids=str)
def test_a_bias_gets_its_gradient(flash, shape):
    inputs, bias = make_qkv(flash.device, 2, 70, 90, 3, 1), randn(flash.device, *shape, dtype=torch.float32)
    check(flash, *inputs, ["mask"], mask=bias, softcap=4.0, causal=True)


def test_sinks_get_their_gradient(flash, dtype):
    inputs, sinks = make_qkv(flash.device, 1, 40, 30, 32, 2, 16, dtype=dtype), randn(flash.device, 32, dtype=dtype) + 2
    check(flash, *inputs, ["sinks"], sinks=sinks, causal=True)


@pytest.mark.edge
@pytest.mark.seeds(10)
def test_varlen(flash, force, seed):
    rng = random.Random(seed)
    force("choose_shares", 3 if seed % 3 == 2 else 1)
    lengths = [(70, 90), *(rng.choice([(0, 5), (4, 0), (1, 1), (130, 130), (64, 200), (140, 20)]) for _ in range(3))]
    rng.shuffle(lengths)
    sequences = flash.sequences(lengths, 2, 1, rng.choice([40, 64, 128, 192, 256]))
    options = random_options(rng, flash.device, len(lengths), 2)
    offsets, sizes = [flash.offsets(x) for x in sequences[:2]], [[len(x) for x in part] for part in sequences]

    def plain(*inputs):
        return expected(*(x.split(own) for x, own in zip(inputs, sizes)), **options)

    def ours(q, k, v):
        function = partial(flash.lib.flash_attn_varlen_func, return_attn_probs=True, strategy=flash.strategy)
        return function(q, k, v, *offsets, 1, 1, **options)

    assert_gradients(ours, plain, [torch.cat(x) for x in sequences])


@pytest.mark.edge
@pytest.mark.parametrize("side", [0, 1], ids=["queries", "keys"])
@pytest.mark.parametrize("bad", [[0, 150, 60, 200], [200, 0, 100, 200], [0, 70, 200, 0], [*[0] * 600, 200, 199]])
def test_offsets_that_fall_make_all_gradients_nan(trainer, side, bad):
    """Memory is not poisoned here, since that would hide a row that no block writes."""
    if trainer.place == "cpu":
        pytest.skip("the CPU refuses such offsets")
    inputs = [x[0] for x in make_qkv(trainer.device, 1, 200, 200, 2, 1)]
    offsets = [trainer.ints(bad if index == side else sorted(bad)) for index in range(2)]
    attend = partial(trainer.lib.flash_attn_varlen_func, strategy=trainer.strategy)
    found = gradients(lambda *x: [attend(*x, *offsets, 200, 200)], inputs, [torch.ones_like(inputs[0])])
    assert all(x.isnan().all() for x in found)


@pytest.mark.edge
def test_rows_outside_the_offsets_get_zeros_and_nan_stays_in_its_sequence(flash):
    q, k, v = (x[0] for x in make_qkv(flash.device, 1, 200, 200))
    sinks, offsets = randn(flash.device, 4), flash.ints([10, 90, 150])

    def run(q, k, v, sinks):
        function = partial(flash.lib.flash_attn_varlen_func, return_attn_probs=True, strategy=flash.strategy)
        return function(q, k, v, offsets, offsets, 80, 80, s_aux=sinks)

    grads = [torch.randn_like(q), torch.ones(4, 200, device=q.device)]
    clean = gradients(run, (q, k, v, sinks), grads)
    outside = [grads[0] * 0, grads[1].index_fill(1, torch.arange(10, 150, device=q.device), 0)]
    assert gradients(run, (q, k, v, sinks), outside)[3].tolist() == [60] * 4
    for x in (q, k, v, grads[0]):
        x[:10] = x[90:] = math.nan
    for found, right in zip(gradients(run, (q, k, v, sinks), grads)[:3], clean):
        assert torch.equal(found[10:90], right[10:90])
        assert not found[:10].any()
        assert not found[150:].any()


@pytest.mark.edge
def test_rows_with_no_key_get_zeros(flash):
    q, k, v = make_qkv(flash.device, 1, 300, 2)
    assert not check(flash, q, k, v, causal=True)[0][:, :298].any()


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_input(flash, shape):
    inputs = make_qkv(flash.device, *shape)
    attend = partial(flash.lib.attention, return_lse=True, strategy=flash.strategy)
    for found, given in zip(gradients(attend, inputs, [torch.ones_like(inputs[0])]), inputs):
        assert torch.equal(found, torch.zeros_like(given))


@pytest.mark.parametrize("key", [-8192.0, 2.0**100])
def test_equal_huge_scores_share_the_gradient(flash, key):
    """The lse has no bits left for the number of keys."""
    q, k, v = make_qkv(flash.device, 1, 1, 64, 1, 1, 128)
    attend = partial(flash.lib.attention, return_lse=True, strategy=flash.strategy)
    found = gradients(attend, (q.fill_(1), k.fill_(key), v), [torch.ones_like(q)])
    assert torch.equal(found[2], torch.full_like(v, 1 / 64))
    assert all(x.isfinite().all() for x in found)


@pytest.mark.parametrize("score", [-5600.0, -600.0, 600.0, 5600.0, 6000.0])
def test_a_large_offset_of_all_scores(flash, score):
    """The tile's unused keys score 0."""
    q, k, v = make_qkv(flash.device, 1, 20, 70, 1, 1, 64)
    q[..., 0], k[..., 0] = 8, score
    ours, exact = (
        gradients(partial(function, **own), (q, k, v), [torch.ones_like(q)], dtype)
        for function, own, dtype in (
            (flash.lib.attention, {"return_lse": True, "strategy": flash.strategy}, None),
            (plain_attention, {}, torch.double),
        )
    )
    assert ours[0].isfinite().all()
    assert all(relative_l2(x.double(), y) < 2**-7 for x, y in zip(ours[1:], exact[1:]))


def test_a_row_that_a_finite_mask_hides_wholly(flash):
    q, k, v = make_qkv(flash.device, 1, 40, 70)
    mask = torch.zeros(40, 70, device=q.device).index_fill(0, flash.ints([3]).long(), -1e30)
    check(flash, q, k, v, through_lse=False, mask=mask)


def test_top_left_causal_and_an_expanded_gradient(lib, flash):
    q, k, v = (x.transpose(1, 2).requires_grad_() for x in make_qkv(flash.device, 1, 70, 150, 2, 2))
    ours = lib.scaled_dot_product_attention(q, k, v, is_causal=True)
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    for pair in zip(*(torch.autograd.grad(x.sum(), (q, k, v)) for x in (ours, exact))):
        assert relative_l2(*(x.double() for x in pair)) < 2**-7


@pytest.mark.gpu
@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize("strategy", ["sm90", "sm80"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_large_calls_are_right_and_repeat_bit_for_bit(lib, strategy, dim):
    inputs = make_qkv("cuda", 2, 2000, 2500, 8, 2, dim)
    check(Flash(lib, "cuda", strategy), *inputs, causal=True)
    attend = partial(lib.flash_attn_func, causal=True, deterministic=True, return_attn_probs=True, strategy=strategy)
    grads = [torch.randn_like(inputs[0])]
    assert_gradients(attend, partial(plain_attention, causal=True), inputs)
    first = gradients(attend, inputs, grads)
    for _ in range(10):
        assert all(map(torch.equal, gradients(attend, inputs, grads), first))


@pytest.mark.gpu
@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("spread", [1, 1000, 10000])
def test_many_tiles_for_each_block_agree_with_ordered_sums(lib, dim, spread):
    """The widest spread is past the fused kernel's range."""
    q, k, v = make_qkv("cuda", 5, 1100, 1100, 32, 16, dim)
    attend = partial(lib.flash_attn_func, causal=True, return_attn_probs=True)
    inputs, grads = (q * spread, k, v), [torch.randn_like(q)]
    ordered = gradients(partial(attend, deterministic=True), inputs, grads)
    for _ in range(5):
        for found, right in zip(gradients(attend, inputs, grads), ordered):
            assert (found - right).abs().max() <= 2**-7 * right.abs().max()


@pytest.mark.gpu
@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("held", [1, 3, 100])
def test_blocks_that_wait_for_room_lose_no_sum_while_other_streams_take_sms(lib, force, dim, held):
    force("choose_l2_group", 1)
    force("held_batch_heads", held)
    two_tiles = 2 * next(x.tile_rows for x in FUSED_BACKWARD if x.head_dim == dim)
    inputs = make_qkv("cuda", 16, 300, two_tiles, 16, 16, dim)
    attend, grads = partial(lib.flash_attn_func, return_attn_probs=True), [torch.randn_like(inputs[0])]
    assert_gradients(attend, plain_attention, inputs)
    first, found = gradients(attend, inputs, grads), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(4)] * 3:
        with torch.cuda.stream(stream):
            found.append(gradients(attend, inputs, grads))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, own, first)) for own in found)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["sm90", "sm80"])
@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 65536)])
def test_past_the_grid_limit(lib, strategy, batch, heads):
    check(Flash(lib, "cuda", strategy), *make_qkv("cuda", batch, 2, 2, heads, heads, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["sm90", "sm80"])
def test_offsets_past_32_bits(lib, strategy):
    inputs, buffer = (
        make_qkv("cuda", 1, 260, 260, 2, 2, 128),
        torch.empty(260, 2**24, dtype=torch.bfloat16, device="cuda"),
    )
    views = [
        buffer[None, :, 256 * index : 256 * index + 256].unflatten(2, (2, 128)).copy_(x)
        for index, x in enumerate(inputs)
    ]
    attend, grads = partial(lib.attention, return_lse=True, strategy=strategy), [torch.randn_like(inputs[0])]
    assert all(map(torch.equal, gradients(attend, views, grads), gradients(attend, inputs, grads)))
