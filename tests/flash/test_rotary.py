"""Rotary embeddings, against products of complex numbers in float64."""

import itertools
import random

import pytest
import torch
from oracle import poisoned_memory

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return request.param.replace("emulated", "cpu")


def tables(positions, pairs, device="cpu", dtype=torch.float32):
    angles = 7 * torch.rand(positions, pairs, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def turned(x, cos, sin, interleaved=False, first=0):
    """`x` is (..., S, H, D)."""
    x, pairs, rows = x.double(), cos.shape[1], slice(first, first + x.shape[-3])
    halves = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs))
    dim = -1 if interleaved else -2
    product = torch.complex(*halves.unbind(dim)) * torch.complex(cos[rows].double(), sin[rows].double())[:, None]
    return torch.cat([torch.stack([product.real, product.imag], dim).flatten(-2), x[..., 2 * pairs :]], -1)


def assert_rounded(found, exact):
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(found.dtype).eps / 2, atol=1e-6)


@pytest.mark.edge
@pytest.mark.seeds(48)
def test_random_calls_and_their_gradients(lib, place, seed):
    draw = random.Random(seed)
    dtype, interleaved, inplace = DTYPES[seed % 3], bool(seed & 1), draw.random() < 0.4
    pairs, heads = draw.choice([1, 5, 8, 16, 32, 64]), draw.randint(1, 9)
    width, ragged = 2 * pairs + draw.choice([0, 0, 3, 8]), draw.random() < 0.5
    lengths = [draw.randint(0, 9) for _ in range(draw.randint(1, 6))] if ragged else [draw.randint(1, 9)] * 2
    shape = (sum(lengths) + 3, heads, width) if ragged else (2, lengths[0], heads, width)
    stored = torch.randn(*shape[:-1], 3 * width, device=place).to(dtype).requires_grad_(seed % 4 > 1)
    columns = draw.choice([slice(width), slice(width), slice(1, width + 1), slice(0, None, 3)])
    cos, sin = tables(20, pairs, place, draw.choice(DTYPES))
    firsts = [draw.randint(0, 11) for _ in lengths] if draw.random() < 0.5 else [draw.randint(0, 11)] * len(lengths)
    given = torch.tensor(firsts, device=place, dtype=draw.choice([torch.int32, torch.int64]))
    offsets = list(itertools.accumulate(lengths, initial=1))
    options = {"seqlen_offsets": given if len(set(firsts)) > 1 else firsts[0]}
    options["cu_seqlens"] = torch.tensor(offsets, device=place, dtype=torch.int32) if ragged else None

    whole = stored.clone()
    x, exact = whole[..., columns], stored[..., columns].double().clone()
    for index, first in enumerate(firsts):
        rows = slice(*offsets[index : index + 2]) if ragged else index
        exact[rows] = turned(exact[rows].clone(), cos, sin, interleaved, first)
    out = lib.rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, **options)
    assert (out is x) == inplace
    assert_rounded(out, exact)
    expected = stored.detach().clone()
    expected[..., columns] = x.detach() if inplace else expected[..., columns].clone()
    assert torch.equal(whole, expected)
    if stored.requires_grad:
        weights = torch.randn_like(out)
        (found,), (wanted,) = (torch.autograd.grad(y, stored, weights.to(y.dtype)) for y in (out, exact))
        torch.testing.assert_close(found, wanted, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.edge
@pytest.mark.parametrize("place", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_bad_indices_give_nan(lib, place):
    x, (cos, sin) = torch.randn(4, 3, 2, 16, device=place), tables(5, 8, place)
    firsts = torch.tensor([0, 3, -1, 2**32], device=place)
    bad = lib.rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=firsts).isnan().flatten(2)
    assert bad.all(2).tolist() == bad.any(2).tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 1, 1]]
    for offsets in ([0, 4, 8, -1], [-9, 12], [2**31 - 1, -(2**31)]):
        offsets = torch.tensor(offsets, dtype=torch.int32, device=place)
        assert lib.rotary.apply_rotary_emb(x.flatten(0, 1), cos, sin, cu_seqlens=offsets).isnan().all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(3, 2, 8)}, ValueError, r"x has shape \(3, 2, 8\)"),
        ({"x": torch.ones(2, 3, 2, 8).double()}, TypeError, "x is float64"),
        ({"x": torch.ones(2, 3, 1, 8).expand(2, 3, 2, 8)}, ValueError, "its elements may overlap"),
        ({"cos": torch.ones(5, 8)}, ValueError, "at most 4 pairs"),
        ({"sin": torch.ones(4, 4)}, ValueError, r"sin has shape \(4, 4\)"),
        ({"seqlen_offsets": 3}, ValueError, "gives positions 3 to 5; cos and sin have 0 to 4"),
        ({"seqlen_offsets": torch.tensor([0, 3])}, ValueError, r"seqlen_offsets\[1\] is 3"),
        ({"seqlen_offsets": torch.tensor([0])}, ValueError, "seqlen_offsets has shape"),
        ({"x": torch.ones(3, 2, 8), "cu_seqlens": torch.tensor([0, 4]).int()}, ValueError, r"cu_seqlens\[1\] is 4"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(lib, changes, error, message):
    arguments = dict(zip(("x", "cos", "sin"), (torch.ones(2, 3, 2, 8), *tables(5, 4)), strict=True)) | changes
    with pytest.raises(error, match=message):
        lib.rotary.apply_rotary_emb(**arguments, inplace=True)
    assert (arguments["x"] == 1).all()


def test_the_tables_lose_no_gradient_silently(lib):
    cos, sin = tables(5, 4)
    with pytest.raises(NotImplementedError, match="cos or sin has no backward pass"):
        lib.rotary.apply_rotary_emb(torch.ones(2, 3, 2, 8), cos, sin.requires_grad_()).sum().backward()


def test_opcheck_and_compile(lib, device, fresh_compiler):
    x, (cos, sin) = torch.randn(2, 5, 3, 2, 16, device=device, requires_grad=True), tables(9, 4, device)
    torch.library.opcheck(
        lib.ops.rotary.default, (x[:, :, 0].detach().requires_grad_(), cos, sin, None, None, 2, True, False)
    )

    def run(qkv, first):
        return lib.rotary.apply_rotary_emb_qkv_(qkv * 2, cos, sin, seqlen_offsets=first)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for first in (2, 3):
        results = [f(x, first) for f in (run, compiled)]
        assert torch.equal(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y[:, :, :2, :, 0].sum(), x) for y in results))


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("packing", ["qkv", "grouped", "kv"])
def test_the_module_turns_queries_and_keys(lib, device, packing, scale_base):
    q, k, v = torch.randn(3, 2, 6, 2, 16, device=device)
    k, v = (k[:, :, :1], v[:, :, :1]) if packing == "grouped" else (k, v)
    module = lib.rotary.RotaryEmbedding(8, 100.0, True, scale_base).to(device, torch.bfloat16)
    with torch.inference_mode():
        module(torch.ones(1, 2, 3, 1, 8, device=device))
    if packing == "kv":
        found_q, kv = module(q.clone(), torch.stack([k, v], 2), seqlen_offset=4)
        found = (found_q, *kv.unbind(2))
    elif packing == "grouped":
        found = module(torch.cat([q, k, v], 2), seqlen_offset=4, num_heads_q=2).split([2, 1, 1], 2)
    else:
        firsts = torch.tensor([4, 4], device=device)
        found = module(torch.stack([q, k, v], 2), seqlen_offset=firsts, max_seqlen=10).unbind(2)

    positions, channels = torch.arange(10.0, device=device)[:, None], torch.arange(0.0, 8, 2, device=device)
    angles = positions * 100 ** (-channels / 8)
    decay = ((channels + 3.2) / 11.2) ** ((positions - 5) / scale_base) if scale_base else 1
    for result, x, factor in ((found[0], q, decay), (found[1], k, 1 / decay)):
        torch.testing.assert_close(result, turned(x, angles.cos() * factor, angles.sin() * factor, True, 4).float())
    assert torch.equal(found[2], v)
    assert not module.state_dict()


def test_the_module_survives_being_built_without_memory(lib, tmp_path):
    """transformers builds a model on the meta device, and then gives its unsaved buffers uninitialised memory."""
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.linear, self.rotary = torch.nn.Linear(2, 2), lib.rotary.RotaryEmbedding(8)
            self.post_init()

    qkv, model = torch.randn(1, 6, 3, 2, 8), Model(transformers.PreTrainedConfig())
    model.save_pretrained(tmp_path)
    with poisoned_memory():
        loaded = Model.from_pretrained(tmp_path)
    assert torch.equal(loaded.rotary(qkv.clone()), model.rotary(qkv.clone()))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", ["in place", "assigned", "registered"])
def test_the_module_takes_other_frequencies(lib, fresh_compiler, way, compiled):
    module, qkv = lib.rotary.RotaryEmbedding(8), torch.randn(1, 6, 3, 2, 8)
    halved = lib.rotary.RotaryEmbedding(8).inv_freq / 2
    if way == "in place":
        module.inv_freq.div_(2)
    elif way == "assigned":
        module.inv_freq = halved
    else:
        module.register_buffer("inv_freq", halved, persistent=False)
    for own, frequencies in ((module, halved), (lib.rotary.RotaryEmbedding(8), 2 * halved)):
        found = (torch.compile(own, fullgraph=True, backend="aot_eager") if compiled else own)(qkv.clone())
        angles = torch.arange(6.0)[:, None] * frequencies
        torch.testing.assert_close(found[:, :, 0], turned(qkv[:, :, 0], angles.cos(), angles.sin(), False, 0).float())
