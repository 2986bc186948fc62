"""FlashAttention 3's functions, and what they add to FlashAttention 2's."""

import inspect
import math
import random
from functools import partial

import pytest
import torch
from fp8_oracle import E4M3, FP8_ERROR
from gradient_oracle import assert_gradients, gradients
from oracle import LSE_TOLERANCE, assert_close_to, make_qkv, plain_attention, poisoned_memory, randn, relative_l2
from ragged_oracle import padded, paged, turned


@pytest.fixture
def flash3(flash, internal, patch_plans):
    """These functions take no strategy, so the family of kernels is set behind them."""
    family = internal("exact.plan").kernel_family
    for module in ("exact.plan", "exact.backward.plan"):
        patch_plans(module, "kernel_family", lambda _, *others: family(flash.strategy, *others))
    return flash.lib.flash3


def chunked(q, k, v, chunk=0, used=(None, None), scale=None, **options):
    """Plain attention of one sequence, (S, H, D). Unused queries see no key."""
    own_q, own_k, own_v = q[: used[0]], k[: used[1]], v[: used[1]]
    places = torch.arange(len(own_k) - len(own_q), len(own_k), device=q.device)[:, None]
    mask = places // chunk == torch.arange(len(own_k), device=q.device) // chunk if chunk else None
    parts = [
        plain_attention(own_q[None], own_k[None], own_v[None], scale, mask=mask, **options),
        plain_attention(q[None, len(own_q) :], k[None, :0], v[None, :0], **options),
    ]
    return torch.cat([x[0][0] for x in parts]), torch.cat([x[1][0] for x in parts], 1)


def joined(results, varlen=True):
    outs, lses = zip(*results)
    return (torch.cat(outs), torch.cat(lses, 1)) if varlen else (torch.stack(outs), torch.stack(lses))


def assert_results(found, plain, inputs):
    exact, exact_lse = plain(*(x.double() for x in inputs))
    assert_close_to(found[0], exact, plain(*inputs)[0])
    torch.testing.assert_close(found[1].double(), exact_lse, rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE)


def random_options(rng, device):
    """Return the oracle's and ours."""
    causal, window = rng.random() < 0.5, rng.choice([(-1, -1), (-1, -1), (20, 7)])
    sinks, softcap = rng.choice([None, randn(device, 2)]), rng.choice([None, None, 3.0])
    ours = {"causal": causal, "window_size": window, "s_aux": sinks, "softcap": softcap or 0.0}
    return {"causal": causal, "window": window, "sinks": sinks, "softcap": softcap}, ours


@pytest.mark.edge
@pytest.mark.seeds(8)
def test_chunks_and_used_lengths_in_both_passes(flash, flash3, seed):
    rng, varlen = random.Random(seed), seed % 2 == 0
    lengths = [(90, 140), (70, 30), (5, 0), (1, 100)] if varlen else [rng.choice([(80, 130), (100, 45), (1, 70)])] * 3
    parts, chunk = flash.sequences(lengths, 2, 1), rng.choice([0, 3, 32, 50, 10**10]) if seed > 1 else 32
    names = [name for name in ("seqused_q", "seqused_k") if rng.random() < 0.6 and seed > 1]
    used = [
        [rng.randint(0, x) if name in names else x for name, x in zip(("seqused_q", "seqused_k"), y)] for y in lengths
    ]
    counts = {name: flash.ints([x[name == "seqused_k"] for x in used]) for name in names}
    offsets = [flash.offsets(x) if varlen else None for x in parts[:2]]
    plain_options, options = random_options(rng, flash.device)

    def plain(*inputs):
        sequences = zip(*(x.split([len(y) for y in own]) if varlen else x for x, own in zip(inputs, parts)))
        return joined((chunked(*x, chunk, own, **plain_options) for x, own in zip(sequences, used)), varlen)

    def ours(*inputs):
        attend = partial(flash3.flash_attn_varlen_func, attention_chunk=chunk, return_attn_probs=True)
        return attend(*inputs, *offsets, 100, 140, **counts, **options)

    inputs = [(torch.cat if varlen else torch.stack)(x) for x in parts]
    with poisoned_memory():
        assert_results(ours(*inputs), plain, inputs)
    assert_gradients(ours, plain, inputs)


@pytest.mark.parametrize(("varlen", "dim"), [(False, 64), (True, 20)])
def test_unused_rows_may_hold_nan(flash, flash3, varlen, dim):
    inputs, used = [randn(flash.device, 2, 40, 1, dim) for _ in range(3)], flash.ints([30, 0])
    for x in inputs:
        x[0, 30:] = x[1] = math.nan
    inputs = [(x.flatten(0, 1) if varlen else x).requires_grad_() for x in inputs]
    offsets = [flash.ints([0, 40, 80]) if varlen else None] * 2
    out = flash3.flash_attn_varlen_func(*inputs, *offsets, 40, 40, used, used)
    for result in (out, *torch.autograd.grad(out, inputs, torch.randn_like(out))):
        assert result.view(80, dim)[:30].isfinite().all()
        assert not result.view(80, dim)[30:].any()


def test_more_sequences_than_one_block_has_threads(flash, flash3):
    lengths = [(index % 3, 4) for index in range(300)]
    parts = flash.sequences(lengths, 1, 1, 16)
    inputs, offsets = [*map(torch.cat, parts)], [flash.offsets(x) for x in parts[:2]]
    out = flash3.flash_attn_varlen_func(*inputs, *offsets, 2, 4, attention_chunk=1)
    assert torch.equal(out, torch.cat([v[4 - len(q) :] for q, v in zip(parts[0], parts[2])]))


def test_the_sinks_of_unused_queries_get_their_gradient(flash, flash3):
    inputs, used = [*make_qkv(flash.device, 2, 20, 30, 2, 2), randn(flash.device, 2)], [(5, 30), (20, 9)]

    def ours(q, k, v, sinks):
        counts = map(flash.ints, zip(*used))
        return flash3.flash_attn_varlen_func(q, k, v, *[None] * 4, *counts, s_aux=sinks, return_attn_probs=True)

    def plain(q, k, v, sinks):
        return joined((chunked(*x, 0, own, sinks=sinks) for *x, own in zip(q, k, v, used)), varlen=False)

    assert_gradients(ours, plain, inputs)


@pytest.mark.edge
@pytest.mark.seeds(10)
def test_packed_queries_on_a_cache_that_is_appended_to(flash, flash3, seed):
    rng = random.Random(seed)
    news, lengths = [rng.choice([0, 1, 70]), 1, 3], [(70, 150), (1, 90), (3, 3)]
    (qs, ks, vs), chunk = flash.sequences(lengths, 2, 1), rng.choice([0, 0, 24, 64])
    pads = [rng.randint(0, 9) for _ in qs] if rng.random() < 0.4 else None
    (plain_options, options), page_size = random_options(rng, flash.device), rng.choice([None, 3, 16])
    starts, order = [pad + len(k) - new for pad, k, new in zip(pads or [0] * 3, ks, news)], [2, 0, 1]
    held = [
        [torch.cat([x[:1].repeat(pad, 1, 1) * math.nan, x]) for pad, x in zip(pads or [0] * 3, own)] for own in (ks, vs)
    ]
    for x, start in zip(held[0] + held[1], starts * 2):
        x[start:] = math.nan
    held = [[own[order.index(slot)] for slot in range(3)] for own in held]
    *caches, table = paged(*held, page_size) if page_size else (*map(padded, held), None)
    new_k, new_v = ([x[len(x) - new :] for x, new in zip(own, news)] for own in (ks, vs))

    angles, positions = torch.rand(250, 16, device=flash.device) * 6, rng.choice([starts, [9, 100, 0]])
    advances = options["causal"] or options["window_size"] != (-1, -1) or chunk > 0
    rotate = partial(turned, cos=angles.cos(), sin=angles.sin(), interleaved=False)
    with poisoned_memory():
        found = flash3.flash_attn_with_kvcache(
            *(torch.cat(qs), *caches, torch.cat(new_k), torch.cat(new_v), None, angles.cos(), angles.sin()),
            *(flash.ints(starts), flash.ints(order), pads and flash.ints(pads), table),
            *(flash.offsets(qs), flash.offsets(new_k), 70, None if positions is starts else flash.ints(positions)),
            attention_chunk=chunk,
            rotary_interleaved=False,
            num_splits=rng.choice([0, 1, 3]),
            return_softmax_lse=True,
            **options,
        )
    for q, k, first in zip(qs, new_k, positions):
        q.copy_(rotate(q, positions=[first + row * advances for row in range(len(q))]))
        k.copy_(rotate(k, positions=[*range(first, first + len(k))]))

    def plain(*inputs):
        return joined(chunked(*inputs[index::3], chunk, **plain_options) for index in range(3))

    exact, exact_lse = plain(*(x.double() for x in (*qs, *ks, *vs)))
    assert_close_to(found[0], exact, plain(*qs, *ks, *vs)[0])
    # A rotated value may round the other way.
    torch.testing.assert_close(found[1].double(), exact_lse, rtol=0, atol=0.01)
    assert [x.shape for x in found[2:]] == [(0,), (0,)]


def test_each_chunk_has_its_sequence_s_descales(flash, flash3):
    inputs, descales = [x.to(E4M3) for x in make_qkv(flash.device, 3, 70, 70, 2, 2)], torch.rand(3, 3, 2) + 0.5
    descales = descales.to(flash.device)
    out = flash3.flash_attn_func(*inputs, None, True, None, *descales, attention_chunk=40)
    true = [x.double() * descale[:, None, :, None] for x, descale in zip(inputs, descales)]
    assert relative_l2(out, joined((chunked(*x, 40, causal=True) for x in zip(*true)), False)[0]) < FP8_ERROR


def test_pages_before_a_decode_s_chunk_may_be_gone(flash, flash3):
    qs, ks, vs = flash.sequences([(1, 100), (1, 64)])
    *caches, table = paged(ks, vs, 16)
    table[:, :2] = -7
    cache = {"cache_seqlens": flash.ints([100, 64]), "page_table": table, "return_softmax_lse": True}
    found = flash3.flash_attn_with_kvcache(torch.stack(qs), *caches, attention_chunk=32, **cache)
    assert_results(found, lambda *x: joined((chunked(*x[own::2], 32) for own in range(2)), False), [*qs, *ks, *vs])


@pytest.mark.edge
@pytest.mark.parametrize(("name", "count"), [("seqused_q", 21), ("seqused_k", -1), ("seqused_k", 2**31 - 1)])
def test_a_bad_used_length_is_named_or_gives_nan(flash, flash3, name, count):
    inputs, used = make_qkv(flash.device, 2, 20, 30), {name: flash.ints([10, count])}

    def attend(*inputs):
        return [flash3.flash_attn_varlen_func(*inputs, *[None] * 4, **used)]

    if flash.place != "cuda":
        with pytest.raises(ValueError, match=rf"{name}\[1\] is {count}") if flash.place == "cpu" else poisoned_memory():
            attend(*inputs)
    if flash.place != "cpu":
        (out,) = attend(*inputs)
        assert (out[0].isfinite().all(), out[1].isnan().all()) == (True, True)
        assert all(x.isnan().all() for x in gradients(attend, inputs, [inputs[0]]))


@pytest.mark.edge
def test_falling_offsets_with_chunks_give_nan(lib, flash, flash3):
    if flash.place == "cpu":
        pytest.skip("the CPU checks them")
    inputs, offsets = [x[0] for x in make_qkv(flash.device, 1, 60, 60)], flash.ints([0, 50, 10, 60])
    assert flash3.flash_attn_varlen_func(*inputs, offsets, offsets, 60, 60, attention_chunk=4).isnan().all()


def plain_with_qv(q, k, v, qv, **options):
    return chunked(torch.cat([q, qv], -1), torch.cat([k, v], -1), v, **options)


@pytest.fixture
def mla_calls(internal, patch_plans):
    attend, seen = internal("dispatch.mla").attend, []
    patch_plans("dispatch.mla", "attend", lambda call: seen.append(call) or attend(call))
    return seen


@pytest.mark.edge
@pytest.mark.parametrize("form", ["dense", "varlen", "slots", "pages"])
@pytest.mark.parametrize(("value_dim", "window"), [(512, (-1, -1)), (512, (30, 0)), (256, (-1, -1))])
def test_qv(lib, device, mla_calls, form, value_dim, window):
    lengths = {"dense": [(9, 70)] * 2, "slots": [(1, 70), (1, 9)]}.get(form, [(9, 70), (2, 33)])
    ints, varlen = partial(torch.tensor, dtype=torch.int32, device=device), form in ("varlen", "pages")
    shapes = ((0, 4, 64), (1, 1, 64), (1, 1, value_dim), (0, 4, value_dim))
    qs, ks, vs, qvs = ([randn(device, pair[side], *rest) for pair in lengths] for side, *rest in shapes)
    offsets = [ints([0, first, first + second]) for first, second in zip(*lengths)]
    q, qv = ((torch.cat if varlen else torch.stack)(x) for x in (qs, qvs))
    options = {"qv": qv, "causal": True, "window_size": window}
    if form == "dense":
        found = lib.flash3.flash_attn_func(q, torch.stack(ks), torch.stack(vs), return_attn_probs=True, **options)
    elif form == "varlen":
        inputs = (q, torch.cat(ks), torch.cat(vs), *offsets, 9, 70)
        found = lib.flash3.flash_attn_varlen_func(*inputs, return_attn_probs=True, **options)
    else:
        *caches, table = paged(ks, vs, 16) if varlen else (padded(ks[::-1]), padded(vs[::-1]), None)
        options |= {"page_table": table, "cu_seqlens_q": offsets[0]} if varlen else {"cache_batch_idx": ints([1, 0])}
        new = [torch.stack([x[-1:] for x in own]) for own in (ks, vs)]
        options |= {"cache_seqlens": ints([len(x) - 1 for x in ks]), "return_softmax_lse": True}
        found = lib.flash3.flash_attn_with_kvcache(q, *caches, *new, **options)

    def plain(*x):
        return joined((plain_with_qv(*x[own::2], causal=True, window=window) for own in range(2)), varlen)

    assert_results(found, plain, [*qs, *ks, *vs, *qvs])
    assert len(mla_calls) == (value_dim == 512 and window == (-1, -1))


def test_qv_has_gradients(lib, device):
    inputs = [*make_qkv(device, 1, 9, 20, 2, 1, 64, 512), randn(device, 1, 9, 2, 512)]
    assert_gradients(
        lambda q, k, v, qv: lib.flash3.flash_attn_func(q, k, v, qv=qv, return_attn_probs=True),
        lambda *x: joined([plain_with_qv(*(y[0] for y in x))], False),
        inputs,
    )


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_combine(lib, device, dtype):
    q, k, v = make_qkv(device, 2, 5, 60, dtype=torch.float32)
    outs, lses = zip(*(plain_attention(q, *part) for part in zip(k.split(20, 1), v.split(20, 1))))
    outs, lses = torch.stack([*outs, outs[0] * math.nan]), torch.stack([*lses, lses[0] - math.inf]).mT
    out, lse = lib.flash3.flash_attn_combine(outs, lses, out_dtype=dtype)
    exact, exact_lse = plain_attention(q, k, v)
    torch.testing.assert_close((out, lse.mT), (exact.to(dtype), exact_lse))
    assert lse.mT.is_contiguous()
    target = torch.empty_like(out)
    assert lib.flash3.flash_attn_combine(outs, lses, target)[0] is target
    assert torch.equal(target, out)
    with pytest.raises(ValueError, match=r"lse_partial has shape \(4, 2, 4, 5\)"):
        lib.flash3.flash_attn_combine(outs, lses.mT)


def test_qkvpacked_takes_both_stackings(lib, device):
    q, k, v = make_qkv(device, 2, 30, 30)
    packed = lib.flash3.flash_attn_qkvpacked_func
    assert torch.equal(packed(torch.cat([q, k, v], 2), None, True, num_heads_q=4), lib.attention(q, k, v, causal=True))
    assert torch.equal(packed(torch.stack([k, k, v], 2), 0.3), lib.attention(k, k, v, 0.3))
    with pytest.raises(ValueError, match="num_heads_q is 5"):
        packed(torch.cat([q, k, v], 2), num_heads_q=5)


def test_the_private_functions_serve_a_ring(lib, device):
    """The backward pass of some keys gets the output and the lse of all."""
    inputs, private = make_qkv(device, 2, 30, 50), lib.flash3
    q, k, v = inputs
    out, grad_out = torch.empty_like(q), torch.randn_like(q)
    _, lse, *_ = private._flash_attn_forward(q, k, v, out_=out)
    grads = [torch.empty_like(x) for x in (q, k[:, :20], v[:, :20])]
    private._flash_attn_backward(grad_out, q, k[:, :20], v[:, :20], out, lse, *[None] * 6, *grads)
    for found, exact in zip(grads[1:], gradients(plain_attention, inputs, [grad_out], torch.double)[1:]):
        assert relative_l2(found, exact[:, :20]) < 0.01
    lengths = torch.tensor([20, 20], dtype=torch.int32, device=device)
    cached = private._flash_attn_forward(q, k, v, k[:, 20:].clone(), v[:, 20:].clone(), seqused_k=lengths)
    assert relative_l2(cached[0], out) < 0.01


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("flash_attn_func", "q k v softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk"),
        ("flash_attn_varlen_func", "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"),
        ("flash_attn_with_kvcache", "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx"),
        ("flash_attn_qkvpacked_func", "qkv softmax_scale causal q_descale k_descale v_descale window_size"),
    ],
)
def test_the_order_of_the_parameters(lib, name, start):
    names = " ".join(inspect.signature(getattr(lib.flash3, name)).parameters)
    assert (names.startswith(start), names.endswith("s_aux")) == (True, True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"attention_chunk": -1}, ValueError, "attention_chunk is -1"),
        ({"attention_chunk": 1.5}, TypeError, "attention_chunk is 1.5"),
        ({"sm_margin": -1}, ValueError, "sm_margin is -1"),
        ({"page_table": [0, 1]}, ValueError, r"page_table has shape \(2,\)"),
        ({"page_table": [[0], [5]]}, ValueError, r"page_table\[1, 0\] is 5"),
        ({"page_table": [[0], [1]], "cache_batch_idx": [0, 2]}, ValueError, r"cache_batch_idx\[1\] is 2"),
        ({"cu_seqlens_q": [0, 1, 2]}, ValueError, r"q has shape .* \(total, H, D\)"),
        ({"qv": [1]}, TypeError, "qv is int32; it must be bfloat16"),
    ],
)
def test_bad_input_is_named(lib, device, monkeypatch, changes, error, message):
    monkeypatch.setenv("ATTENTION_CHECK", "1")
    given = {
        name: torch.tensor(x, dtype=torch.int32, device=device) if isinstance(x, list) else x
        for name, x in changes.items()
    }
    with pytest.raises(error, match=message):
        lib.flash3.flash_attn_with_kvcache(*make_qkv(device, 2, 1, 8), cache_seqlens=4, **given)


@pytest.mark.parametrize("length", [100, 300, 4096])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_margin_bounds_the_grids_of_both_passes(internal, dry_run, make_gpu, length, deterministic):
    q, k, v = make_qkv("meta", 32768 // length, length, length, 16, 16, 128)
    call = internal("exact.call").Call(q, k, v, causal=True, sm_margin=20, deterministic=deterministic)
    ((name, forward),) = [
        x for x in dry_run(internal("exact.plan").plan_attention, call, make_gpu()).steps if x[0] != "memset"
    ]
    assert name.startswith("sm90")
    assert "_64x" not in name
    assert 100 < forward["blocks"] <= 112

    lse = q.new_empty(call.lse_shape, dtype=torch.float32)
    tensors, options = internal("exact.backward.call").BackwardCall(q, None, q, lse, False, False, call).split()
    program = internal("runtime.program").dry_program(tensors, make_gpu())
    internal("exact.backward.plan").plan_backward(program, *program.inputs, *options)
    name, backward = program.steps[0]
    assert name.startswith("sm90")
    for side in ("queries", "keys"):
        assert 100 < (backward["grid"]["workers"] if "fused" in name else backward["args"][side]["most_blocks"]) <= 112
    with pytest.raises(ValueError, match="sm_margin is 132; the GPU has only 132"):
        dry_run(internal("exact.plan").plan_attention, call._replace(sm_margin=132), make_gpu())


@pytest.mark.edge
def test_a_margin_changes_no_result(flash, flash3):
    inputs = make_qkv(flash.device, 2, 150, 150)
    ours = partial(flash3.flash_attn_func, causal=True, sm_margin=9, return_attn_probs=True)
    assert_results(ours(*inputs), partial(plain_attention, causal=True), inputs)
    assert_gradients(ours, partial(plain_attention, causal=True), inputs)
