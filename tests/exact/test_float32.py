"""float32 attention is true float32, whatever the size of its values."""

import math
import random

import pytest
import torch
from oracle import FLOAT32_ERROR, check, in_random_layout, make_qkv, plain_attention, randn, relative_l2
from ragged_oracle import expected as ragged_attention

each_family = pytest.mark.usefixtures("each_family")


def floats(device, queries, keys, dim):
    return [randn(device, rows, dim, dtype=torch.float32) for rows in (queries, keys, keys)]


def exact(q, k, v, scale=None, **options):
    return plain_attention(*(x.double()[None, :, None] for x in (q, k, v)), scale, **options)[0][0, :, 0]


@each_family
@pytest.mark.edge
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (512, 512, 64), (1, 70001, 128), (3000, 3, 32), (130, 5000, 96), (77, 333, 255), (300, 900, 256)],
)
def test_error_on_normal_inputs(lib, device, shape):
    q, k, v = floats(device, *shape)
    assert relative_l2(lib.attention(q, k, v), exact(q, k, v)) <= FLOAT32_ERROR


@each_family
@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys", "dim"), [(40000, 32768, 128), (40000, 2**20, 32), (2, 2**22, 64)])
@pytest.mark.parametrize("mean", [0, 5])
def test_error_does_not_grow_with_the_keys(lib, queries, keys, dim, mean):
    q, k, v = floats("cuda", queries, keys, dim)
    v += mean
    assert relative_l2(lib.attention(q, k, v)[:32], exact(q[:32], k, v)) <= FLOAT32_ERROR


@each_family
@pytest.mark.parametrize(
    ("q_size", "k_size", "v_size"),
    [(1e30, 1e-30, 1e30), (1e-35, 1e35, 1e-35), (1e17, 1e17, 1e-20), (1e-17, 1e-17, 1e35), (1e-4, 1e-4, 7e4)],
)
def test_very_large_and_very_small_values(lib, device, q_size, k_size, v_size):
    q, k, v = (x * size for x, size in zip(floats(device, 200, 700, 64), (q_size, k_size, v_size)))
    scale = 0.125 / q_size / k_size
    assert relative_l2(lib.attention(q, k, v, scale), exact(q, k, v, scale)) <= FLOAT32_ERROR


@each_family
def test_huge_rows_do_not_blunt_their_neighbours(lib, device):
    q, k, v = floats(device, 300, 300, 64)
    q[1::2] *= 1e20
    k[1::3] *= 1e12
    v[2::3] *= 1e25
    mask = torch.arange(300, device=device) % 3 == 0
    assert relative_l2(lib.attention(q, k, v, mask=mask)[::2], exact(q, k, v, mask=mask)[::2]) <= FLOAT32_ERROR


@each_family
def test_channels_of_different_sizes_each_keep_their_precision(lib, device):
    q, k, v = floats(device, 300, 300, 64)
    sizes = torch.logspace(-2, 2, 64, device=device)
    q, k, v = q * sizes, k / sizes, v * sizes
    assert relative_l2(lib.attention(q, k, v) / sizes, exact(q, k, v) / sizes) <= FLOAT32_ERROR


def worst_channel(out, expected):
    out, expected = out.flatten(0, -2), expected.flatten(0, -2)
    return ((out - expected).norm(dim=0) / expected.norm(dim=0)).max().item()


def channel_sizes(device, kind, dim):
    places = torch.arange(dim, device=device)
    return {
        "halves": torch.where(places < dim // 2, 1e-6, 1e6),
        "one small": torch.where(places == 5, 1e-9, 1.0),
        "one large": torch.where(places == dim - 1, 1e9, 1.0),
        "just too small": torch.where(places % 2 == 0, 2.0**-19, 1.0),
        "all sizes": torch.logspace(-15, 15, dim, device=device),
    }[kind]


KINDS = ("halves", "one small", "one large", "just too small", "all sizes")


@pytest.mark.edge
@pytest.mark.seeds(15)
def test_channels_far_apart_in_size_each_keep_their_precision(flash, seed):
    """In V, in Q against K, and in a channel of K that Q ignores."""
    rng, dim = random.Random(seed), (64, 128, 32, 96, 200)[seed // 3 % 5]
    lengths = [(rng.choice([8, 70]), rng.choice([1, 3, 65, 130])) for _ in range(2)]
    qs, ks, vs = flash.sequences(lengths[:1] * 2 if seed % 2 else lengths, 2, 1, dim, dtype=torch.float32)
    sizes, options = (
        channel_sizes(flash.device, KINDS[seed % 5], dim),
        {"window_size": rng.choice([(-1, -1), (90, 70)])},
    )
    factors = [(1, 1, sizes), (sizes, 1 / sizes, 1), ((sizes < 2).float(), sizes.clamp(min=1), 1)][seed % 3]
    qs, ks, vs = ([x * factor for x in part] for part, factor in zip((qs, ks, vs), factors))
    wanted = ragged_attention(*([x.double() for x in part] for part in (qs, ks, vs)), **options)[0]
    outs = [flash.varlen_of(qs, ks, vs, rng.choice([None, 16]), **options)[0]]
    if seed % 2:
        outs.append(flash.kvcache_of(qs, ks, vs, num_splits=2, **options)[0].flatten(0, 1))
        outs.append(flash.dense(*map(torch.stack, (qs, ks, vs)), **options)[0].flatten(0, 1))
    assert all(worst_channel(out, wanted) <= FLOAT32_ERROR for out in outs)


@each_family
@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(2100, 2100, 32), (2100, 4097, 64), (2100, 2100, 96), (2100, 2100, 128), (64, 20001, 128), (300, 300, 256)],
)
def test_channels_far_apart_in_size_in_large_calls(lib, shape, masked, kind):
    q, k, v = make_qkv("cuda", 1, shape[0], shape[1], 4, 4, shape[2], dtype=torch.float32)
    sizes, options = channel_sizes("cuda", kind, shape[2]), {"mask": randn("cuda", *shape[:2]) > 0} if masked else {}
    for inputs in ((q, k, v * sizes), (q * sizes, k / sizes, v)):
        wanted = plain_attention(*(x.double() for x in inputs), **options)[0]
        assert worst_channel(lib.attention(*inputs, **options), wanted) <= FLOAT32_ERROR


@pytest.mark.edge
@pytest.mark.parametrize("dim", [8, 64])
@pytest.mark.parametrize("outlier", [1e9, math.inf])
def test_one_huge_element_leaves_the_rest_of_its_row_precise(flash, outlier, dim):
    q, k, v = make_qkv(flash.device, 1, 20, 150, 1, 1, dim, dtype=torch.float32)
    v[0, 100, 0, 0] = outlier
    out, wanted = flash.dense(q, k, v)[0], plain_attention(q.double(), k.double(), v.double())[0]
    assert worst_channel(out[..., 1:], wanted[..., 1:]) <= FLOAT32_ERROR
    assert torch.equal(out.isposinf(), wanted.isposinf())

    # A score of -inf hides its key.
    q[..., 1], k[0, 70, 0, 1], v[0, 100, 0, 0] = 1, -outlier, 0
    assert (
        worst_channel(flash.dense(q, k, v)[0], plain_attention(q.double(), k.double(), v.double())[0]) <= FLOAT32_ERROR
    )


@pytest.mark.parametrize("queries", [5, 600], ids=["in turns", "staged"])
def test_small_channels_under_a_mask_emulated(lib, emulated, queries):
    q, k, v = make_qkv("cpu", 1, queries, 200, 2, 1, 64, dtype=torch.float32)
    v, mask = v * channel_sizes("cpu", "halves", 64), randn("cpu", queries, 200) > 0
    wanted = plain_attention(q.double(), k.double(), v.double(), mask=mask)[0]
    assert worst_channel(lib.attention(q, k, v, mask=mask), wanted) <= FLOAT32_ERROR
    assert any("staged" in name for name in emulated) == (queries == 600)


@each_family
@pytest.mark.parametrize("scale", [0.0, 1e6, -1e30])
def test_huge_scores_keep_their_ties_across_splits(lib, device, scale):
    q, k, v = floats(device, 5, 3000, 8)
    q, k = q.sign(), k.sign()
    assert relative_l2(lib.attention(q, k, v, scale), exact(q, k, v, scale)) <= FLOAT32_ERROR


@each_family
@pytest.mark.edge
@pytest.mark.seeds(30)
def test_random_calls(lib, device, seed):
    rng = random.Random(seed)
    queries, keys = (rng.choice([1, 2, 63, 64, 65, 129, rng.randint(1, 1500)]) for _ in range(2))
    dim, value_dim = (rng.choice([32, 64, 96, 128, 256, 4 * rng.randint(1, 64), rng.randint(1, 256)]) for _ in "dv")
    kv_heads = rng.randint(1, 3)
    shape = (rng.randint(1, 3), queries, keys, kv_heads * rng.randint(1, 3), kv_heads, dim, value_dim)
    q, k, v = (in_random_layout(rng, x) for x in make_qkv(device, *shape, dtype=torch.float32))
    expected, _ = check(lib, q, k, v, causal=(causal := rng.random() < 0.5))

    out = in_random_layout(rng, torch.full_like(expected, math.nan))
    assert torch.equal(lib.attention(q, k, v, causal=causal, out=out), expected)
    assert (~out._base.isnan()).sum() == out.numel(), "wrote outside of out"


@each_family
@pytest.mark.parametrize("operand", range(3))
def test_nan_reaches_exactly_the_rows_that_read_it(lib, device, operand):
    tensors = make_qkv(device, queries=300, keys=300, dtype=torch.float32)
    tensors[operand][1, 200, 1, 5] = math.nan
    assert check(lib, *tensors)[0].isnan().any()


@each_family
@pytest.mark.edge
def test_offsets_past_32_bits(lib, device):
    compact = floats(device, 260, 260, 128)
    q, k, v, out = torch.empty(260, 2**23, device=device)[:, :512].split(128, 1)
    for view, values in zip((q, k, v), compact):
        view.copy_(values)
    assert torch.equal(lib.attention(q, k, v, out=out), lib.attention(*compact))


@each_family
@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 65536)])
def test_more_than_65535_sequences_or_heads(lib, device, batch, heads):
    check(lib, *make_qkv(device, batch, 2, 2, heads, heads, 16, dtype=torch.float32), causal=True)


@pytest.mark.gpu
def test_a_graph_replays_all_three_launches(lib):
    q, k, v = floats("cuda", 4096, 4096, 64)
    plan = lib.explain(q, k, v).plan
    assert (plan.instance.stages > 0, plan.splits > 1) == (True, True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = lib.softmax_attention(q, k, v, 0.125)
    for tensor in (q, k, v):
        tensor.normal_()
        graph.replay()
        assert relative_l2(out, exact(q, k, v)) <= FLOAT32_ERROR


@pytest.mark.parametrize(("queries", "keys"), [(70, 150), (0, 5), (5, 0)])
def test_softmax_attention(lib, device, queries, keys):
    q, k, v = floats(device, queries, keys, 48)
    expected = lib.attention(q, k, v, 0.3)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(lib.softmax_attention(q, k, v, 0.3), expected)
    assert torch.equal(lib.ops.softmax_attention(q, k, v, 0.3), expected)
    for moved in (
        [x.T.contiguous().T for x in (q, k, v)],
        [x[:, 1:] for x in (q, k, v)],
        [x[::2, :8] for x in (q, k, v)],
    ):
        assert torch.equal(lib.softmax_attention(*moved, 0.3), lib.attention(*moved, 0.3))


def test_softmax_attention_is_a_citizen_of_torch(lib, device):
    q, k, v = floats(device, 70, 150, 48)
    torch.library.opcheck(lib.ops.softmax_attention, (q.T.contiguous().T, k, v, 0.3))
    compiled = torch.compile(lib.softmax_attention, fullgraph=True, dynamic=True)
    out = compiled(q.requires_grad_(), k, v, 0.3)
    assert torch.equal(out, lib.attention(q, k, v, 0.3))
    exact = (q.double() @ k.double().T * 0.3).softmax(1) @ v.double()
    assert relative_l2(*(torch.autograd.grad(x.square().sum(), q)[0] for x in (out, exact))) < 2e-6


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, v: (q.half(), k, v, 1.0), TypeError, "Q is float16; it must be float32"),
        (lambda q, k, v: (q, k[None], v, 1.0), ValueError, r"K has shape \(1, 9, 8\)"),
        (lambda q, k, v: (q, k, v[:, :4], 1.0), ValueError, r"V has shape \(9, 4\)"),
        (lambda q, k, v: (q, k, v[:4], 1.0), ValueError, "V has length 4"),
        (lambda q, k, v: (q, k, v, None), TypeError, "scale is None"),
        (lambda q, k, v: (q, k, v, math.inf), ValueError, "scale is inf"),
    ],
)
def test_softmax_attention_names_a_fault(lib, device, change, error, message):
    with pytest.raises(error, match=message):
        lib.softmax_attention(*change(*floats(device, 5, 9, 8)))
