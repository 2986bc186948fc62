"""The guard of `sageattn`: heads that would err are exact, and the others stay quantized."""

import math
import random

import pytest
import torch
from oracle import poisoned_memory, randn
from sage_oracle import SM90, exact_attention, head_errors, in_layout, make_hnd

LIMIT, ROUNDING = 0.08, 0.004


def check(lib, q, k, v, layout="HND", causal=False, scale=None, **options):
    """Returns which heads were quantized."""
    with poisoned_memory():
        inputs = (in_layout(x, layout) for x in (q, k, v))
        out, lse, quantized = lib.sageattn(*inputs, layout, causal, scale, True, return_quantized=True, **options)
    exact, exact_lse = exact_attention(q, k, v, scale, causal)
    assert (head_errors(in_layout(out, layout), exact) <= torch.where(quantized, LIMIT, ROUNDING)).all()
    torch.testing.assert_close(lse[~quantized].double(), exact_lse[~quantized], rtol=1e-4, atol=1e-3)
    return quantized


def attack(rng, q, k, v):
    """Changes one head, (S, D) in float32, in a few of the ways that hurt quantized attention."""
    keys, dim = k.shape

    def log_uniform(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    if rng.random() < 0.5:
        rng.choice([q, k, q[rng.randrange(len(q)) :], k[rng.randrange(keys) :]]).mul_(log_uniform(0.1, 30))
    for tensor in (q, k, v):
        if rng.random() < 0.3:
            tensor[:, rng.sample(range(dim), rng.randint(1, 3))] *= log_uniform(2, 100)
        if rng.random() < 0.3:
            tensor += log_uniform(0.1, 30) * torch.randn_like(tensor[:1])
    if rng.random() < 0.15:
        v[rng.randrange(keys)] *= log_uniform(10, 1e6)
    if rng.random() < 0.6:
        channel, height = rng.randrange(dim), rng.uniform(3, 25)
        q[:, channel], k[:, channel] = dim**0.5, 0
        for own_height in rng.choice([[height], [height / 2, height]]):
            sinks = rng.choice([[0], [keys - 1], rng.sample(range(keys), 3), range(0, keys, rng.choice([64, 200]))])
            k[sinks] *= rng.choice([0, 1])
            k[sinks, channel] = own_height
            v[sinks] *= rng.choice([0, 0.01, 0.1, 1])


@pytest.mark.seeds(12)
def test_every_head_is_within_the_limit(lib, guarded, device, seed):
    rng, long = random.Random(seed), 8 if device == "cuda" else 1
    causal, keys = rng.random() < 0.4, rng.choice([130, 700, 700 * long, 2100 * long])
    sizes = (2, min(keys, 1000) if causal else 100, keys, 8, 8, rng.choice([40, 64, 128]))
    inputs = make_hnd(device, *sizes, dtype=torch.float32)
    for head in zip(*(x.flatten(0, 1) for x in inputs)):
        attack(rng, *head)
    check(lib, *(x.bfloat16() for x in inputs), causal=causal)


@pytest.mark.edge
@pytest.mark.parametrize("dim", [60, 128])
@pytest.mark.parametrize(("layout", "causal"), [("HND", True), ("NHD", False)])
def test_only_the_heads_that_need_it_are_exact(lib, guarded, device, dtype, dim, layout, causal):
    q, k, v = make_hnd(device, 2, 400, 300 if causal else 650, 6, 3, dim, dtype=dtype)
    assert check(lib, q, k, v, layout, causal, smooth_k=causal).all()
    # The screen sees the first, and only the attention kernel the second.
    q[0, 1] *= 60
    q[1, 4, 390] *= 200
    expected = (
        [[1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 1]] if guarded == (9, 0) else [[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]
    )
    assert check(lib, q, k, v, layout, causal).int().tolist() == expected
    assert not check(lib, q, k * 60, v, layout, causal).any()


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles_of_both_kinds_for_each_block(lib, guarded, causal):
    q, k, v = make_hnd("cuda", 5, 1100, 1300, 24, 24, 128)
    early, late = (torch.rand(5, 24, device="cuda") < 0.3 for _ in range(2))
    q[early] *= 60
    q[:, :, 500][late] *= 200
    assert torch.equal(check(lib, q, k, v, causal=causal), ~(early | late))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
def test_long_tiles_are_cut_short_beside_sound_ones(lib, guarded, dim, causal):
    q, k, v = make_hnd("cuda", 2, 5000, 5000, 7, 7, dim)
    sunk = torch.arange(14, device="cuda").view(2, 7) % 3 == 0
    q[..., 0], k[..., 0] = dim**0.5, 0
    k[:, :, 0][sunk], v[:, :, 0][sunk] = 0, 0
    k[:, :, 0, 0][sunk] = 12
    q[0, 1, 20] *= 200
    sound = ~sunk
    sound[0, 1] = False
    assert torch.equal(check(lib, q, k, v, causal=causal), sound)

    offsets = torch.tensor([0, 5000, 10000], device="cuda")
    packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out, quantized = lib.sageattn_varlen(*packed, offsets, offsets, 5000, 5000, causal, return_quantized=True)
    errors = head_errors(out.unflatten(0, (2, -1)).transpose(1, 2), exact_attention(q, k, v, causal=causal)[0])
    assert torch.equal(quantized, sound)
    assert (errors <= torch.where(sound, LIMIT, ROUNDING)).all()


@pytest.mark.parametrize("guarded", [(9, 0)], indirect=True)
def test_quantized_heads_have_the_named_function_s_bits(lib, guarded, device):
    q, k, v = make_hnd(device, 2, 300, 650, 4, 2, 128)
    q[0, 1] *= 60
    out, quantized = lib.sageattn(q, k, v, return_quantized=True)
    assert torch.equal((out == getattr(lib, SM90)(q, k, v)).flatten(2).all(2), quantized)


@pytest.mark.edge
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 6e4])
def test_a_later_key_does_not_spoil_earlier_rows(lib, guarded, device, dtype, value):
    q, k, v = make_hnd(device, 1, 700, 700, 2, 2, 128, dtype=dtype)
    expected = exact_attention(q, k, v, causal=True)[0]
    k[0, 1, -1, 3] = value
    out, quantized = lib.sageattn(q, k, v, is_causal=True, return_quantized=True)
    assert quantized.tolist() == [[True, False]]
    assert (head_errors(out[:, :, :-1], expected[:, :, :-1]) <= LIMIT).all()


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_goes_where_exact_attention_takes_it(lib, guarded, device, operand, value):
    inputs = make_hnd(device, 1, 300, 300, 2, 2)
    inputs[operand][0, 1, 250, 7] = value
    out, quantized = lib.sageattn(*inputs, return_quantized=True)
    assert quantized.tolist() == [[True, False]]
    assert torch.equal(out.isfinite(), lib.scaled_dot_product_attention(*inputs).isfinite())


@pytest.mark.parametrize("giant", [1e4, 1e5, 1e6, 1e12])
def test_a_giant_value_that_no_query_sees(lib, guarded, device, giant):
    q, k, v = make_hnd(device, 1, 64, 4000, 1, 1)
    q[..., 0], k[..., 0], k[:, :, 9, 0] = 8, 0, -50
    v.fill_(1)[:, :, 9] = giant
    check(lib, q / 4, k, v, scale=0.5)


@pytest.mark.parametrize("period", [128, 4096])
def test_keys_beside_sinks_whose_values_are_zero(lib, guarded, device, period):
    q, k, v = make_hnd(device, 1, 64, 4096 if period == 128 else 100, 1, 1)
    q[..., 0], k[..., 0], k[:, :, ::period, 0] = 8, 0, 14
    v += 1
    v[:, :, ::period] = 0
    check(lib, q, k, v)


@pytest.mark.parametrize("size", [2.0**-70, 2.0**70])
def test_sizes_whose_squares_leave_float32(lib, guarded, device, size):
    q, k, v = make_hnd(device)
    assert check(lib, q * size, k / size, v).all()
    assert not check(lib, q * size * 60, k / size, v).any()
    assert not check(lib, q, k, v * size).any()


def test_exact_calls_report_no_head(lib, device):
    for inputs, mask in ((make_hnd(device, dim=192), None), (make_hnd(device), randn(device, 150))):
        assert lib.sageattn(*inputs, attn_mask=mask, return_quantized=True)[1].tolist() == [[False] * 4] * 2


def test_it_compiles(lib, guarded, device, fresh_compiler):
    q, k, v = make_hnd(device)
    q[0, 1] *= 60
    compiled = torch.compile(lib.sageattn, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, *(f(q, k, v, return_quantized=True) for f in (compiled, lib.sageattn))))


@pytest.mark.gpu
def test_a_graph_chooses_again_at_each_replay(lib, guarded):
    (q, k, v), graph = make_hnd("cuda", 2, 1100, 1100, 4, 4, 128), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = lib.sageattn(q, k, v, return_quantized=True)
    for loud in (0, 3, 4, 1, 0):
        q.normal_()[:, :loud] *= 60
        graph.replay()
        assert results[1].sum() == 2 * (4 - loud)
        assert all(map(torch.equal, results, lib.sageattn(q, k, v, return_quantized=True)))


@pytest.mark.parametrize("family", ["sm90", "sm80"])
@pytest.mark.parametrize(
    ("summary", "flags"), [(0, [0, 0, 0, 0]), (3, [0, 1, 1, 0]), (1, [0] * 4), (-(2**31), [0] * 4)]
)
def test_the_exact_kernels_write_only_what_is_flagged(lib, internal, emulated, family, summary, flags):
    q, k, v = (randn("cpu", 300, 2, 64, dtype=torch.bfloat16) for _ in range(3))
    offsets, out = torch.tensor([10, 150, 290], dtype=torch.int32), torch.full_like(q, 7)
    verdicts = offsets.new_tensor([summary, *flags])

    def planner(program, q, k, v, offsets, out, verdicts):
        call = internal("exact.call").Call(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        shape = internal("exact.ragged.shape").shape_of(call)
        division = internal("exact.ragged.choice").undivided(shape, family, program.gpu)
        internal("exact.ragged.plan").RaggedPlan(shape, division, program.gpu).write(program, call, out, None, verdicts)
        return ()

    internal("runtime.execute").execute(planner, (q, k, v, offsets, out, verdicts), ())

    wanted = torch.full((300, 2), summary != 0)
    wanted[10:290] = ((verdicts[1:] != 0) | (summary < 0)).view(2, 2).repeat_interleave(140, 0)
    expected = lib.flash_attn_varlen_func(q, k, v, offsets, offsets, 140, 140)
    torch.testing.assert_close(out, torch.where(wanted[..., None], expected, 7), rtol=0.01, atol=0.004)


def test_a_real_model_with_large_scores(lib):
    from benchmarks.activations import COLUMNS, text_row

    row = dict(zip(COLUMNS, text_row(lib, "EleutherAI/pythia-70m", 512), strict=True))
    assert float(row["Worst head"]) <= LIMIT < float(row["Worst layer, unguarded"])
    assert int(row["Heads quantized"].rstrip("%")) >= 50
