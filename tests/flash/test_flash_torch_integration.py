"""The `flash_attn_*` functions as citizens of PyTorch: ops, the compiler, autocast, autograd, streams and graphs."""

import pytest
import torch
from oracle import make_qkv, randn

pytestmark = pytest.mark.usefixtures("fresh_compiler")

KINDS = ["func", "varlen", "kvcache"]
each_kind = pytest.mark.parametrize("kind", KINDS)


class Layer(torch.nn.Module):
    def __init__(self, lib, kind):
        super().__init__()
        self.attend = {
            "func": lambda q, k, v, slopes: lib.flash_attn_func(q, k, v, causal=True, alibi_slopes=slopes),
            "varlen": lambda q, k, v, *offsets: lib.flash_attn_varlen_func(
                q, k, v, *offsets, q.shape[0], k.shape[0], causal=True
            ),
            "kvcache": lambda q, k_cache, v_cache, k, v, cos, sin, lengths, table: lib.flash_attn_with_kvcache(
                q, k_cache, v_cache, k, v, cos, sin, lengths, block_table=table, causal=True
            ),
        }[kind]

    def forward(self, *inputs):
        return self.attend(*inputs)


def make_inputs(kind, device, size=150, dtype=torch.bfloat16):
    """The indices are random, and only `size` changes the shapes."""
    if kind == "func":
        return [*make_qkv(device, 3, size, size + 7, dtype=dtype), torch.rand(4, device=device)]
    if kind == "varlen":
        q, k, v = (x[0] for x in make_qkv(device, 1, size, 9 * size, dtype=dtype))
        return [q, k, v, *(torch.randint(len(x), (6,), device=device).sort()[0].int() for x in (q, k))]
    q, k, v = make_qkv(device, 3, 5, 5, dtype=dtype)
    caches = [randn(device, 3 * size, 16, 2, 64, dtype=dtype) for _ in "kv"]
    tables = [randn(device, 16 * size, 24, dtype=dtype) for _ in range(2)]
    lengths, pages = torch.randint(-1, 16 * size - 5, (3,)), torch.randperm(3 * size).view(3, size)
    return [q, *caches, k, v, *tables, *(x.to(device, torch.int32) for x in (lengths, pages))]


def assert_same_effect(function, layer, inputs):
    """The result and the caches."""
    copies = [x.clone() for x in inputs]
    assert torch.equal(function(*inputs), layer(*copies))
    assert all(map(torch.equal, inputs, copies))


@each_kind
def test_opcheck(lib, device, kind):
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append((op, args))
            return op(*args, **kwargs)

    inputs = make_inputs(kind, device, 20)
    with Recorder():
        Layer(lib, kind)(*inputs)
    ops = [lib.ops.append_to_cache.default] * (kind == "kvcache") + [lib.ops.ragged_attention.default]
    assert [op for op, _ in calls] == ops
    for op, arguments in calls:
        for return_lse in (False, True):
            torch.library.opcheck(op, (*arguments[:-1], return_lse))


@each_kind
def test_one_graph_serves_all_lengths(lib, device, kind):
    layer = Layer(lib, kind)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    assert_same_effect(compiled, layer, make_inputs(kind, device, 30))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (47, 130):
            assert_same_effect(compiled, layer, make_inputs(kind, device, size))


def test_a_compiled_append_does_not_copy_the_cache(lib, device):
    compiled = torch.compile(Layer(lib, "kvcache"), fullgraph=True)
    _, (code,) = torch._inductor.utils.run_and_get_code(compiled, *make_inputs("kvcache", device))
    assert "append_to_cache" in code
    assert "empty_strided_" + device + "((450, 16" not in code


def test_compiles_with_lengths_as_ints_and_tensors(lib, device):
    def attend(q, k, v, offsets, length):
        longest = offsets.diff().max()
        packed = lib.flash_attn_varlen_qkvpacked_func(torch.stack([k[0], k[1], v[0]], 1), offsets, longest)
        counted = lib.flash_attn_varlen_func(k[0], k[1], v[0], offsets, offsets, longest.item(), longest.item())
        width = offsets[1].item()
        torch._check(width >= 0)
        read = lib.flash_attn_with_kvcache(q, k, v, cache_seqlens=longest.item(), window_size=(width, 0))
        return (
            packed,
            counted,
            read,
            lib.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, return_softmax_lse=True),
        )

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (40, 90):
        inputs = (*make_qkv(device), torch.tensor([0, length, 150], dtype=torch.int32, device=device), length)
        torch.testing.assert_close(compiled(*inputs), attend(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
@each_kind
def test_exports_with_dynamic_lengths(lib, device, kind, strict):
    layer, inputs = Layer(lib, kind), tuple(make_inputs(kind, device))
    shapes = (tuple(dict.fromkeys(range(min(x.dim(), 2)), torch.export.Dim.AUTO) for x in inputs),)
    program = torch.export.export(layer, inputs, dynamic_shapes=shapes, strict=strict)
    assert_same_effect(program.module(), layer, make_inputs(kind, device, 33))


@each_kind
def test_meta_tensors(lib, kind):
    inputs = [x.to("meta") for x in make_inputs(kind, "cpu")]
    out = Layer(lib, kind)(*inputs)
    assert (out.shape, out.is_meta) == (inputs[0].shape, True)


@pytest.mark.parametrize("kind", ["func", "varlen"])
def test_follows_autocast(lib, device, dtype, kind):
    layer, inputs = Layer(lib, kind), make_inputs(kind, device, dtype=torch.float32)
    expected = layer(*(x.to(dtype) for x in inputs[:3]), *inputs[3:])
    with torch.autocast(device, dtype):
        torch.testing.assert_close(layer(*inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float32])
def test_autocast_does_not_swallow_an_append(lib, device, cache_dtype):
    def mixed(q, k_cache, v_cache, k, v, *others):
        with torch.autocast(device, torch.bfloat16):
            return layer(q.float(), k_cache, v_cache, k.float(), v.bfloat16(), *others)

    layer, inputs = Layer(lib, "kvcache"), make_inputs("kvcache", device, dtype=cache_dtype)
    inputs[4] = inputs[4].bfloat16().to(cache_dtype)
    assert_same_effect(mixed, layer, inputs)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kind", "source"), [("func", 3), ("kvcache", 0), ("kvcache", 4)])
def test_forward_works_and_backward_says_why_not(lib, device, compiled, kind, source):
    layer, inputs = Layer(lib, kind), make_inputs(kind, device, 20)
    expected = layer(*(x.clone() for x in inputs))
    inputs[source].requires_grad_()
    out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(*inputs)
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match="has no backward"):
        out.sum().backward()


@each_kind
def test_inference_mode(lib, device, kind):
    layer = Layer(lib, kind)
    assert_same_effect(torch.inference_mode()(layer), layer, make_inputs(kind, device, 20))
    with torch.inference_mode():
        assert_same_effect(layer, layer, make_inputs(kind, device, 20))


@pytest.mark.gpu
@each_kind
def test_a_graph_replays_on_new_lengths(lib, monkeypatch, kind):
    monkeypatch.setenv("ATTENTION_CHECK", "1")
    layer, held = Layer(lib, kind), make_inputs(kind, "cuda", 600)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*held)
    for _ in range(5):
        for tensor, new in zip(held, make_inputs(kind, "cuda", 600)):
            tensor.copy_(new)
        assert_same_effect(lambda *_: graph.replay() or out, layer, held)


@pytest.mark.gpu
@each_kind
def test_queues_on_the_current_stream_without_waiting(lib, kind):
    layer, (q, *others) = Layer(lib, kind), make_inputs(kind, "cuda")
    expected, late_q, side = layer(q, *others), torch.zeros_like(q), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        # Fill this stream's memory pool, as a first allocation may wait for the GPU.
        layer(late_q, *others)
        torch.cuda._sleep(5 * 10**8)
        out = layer(late_q.copy_(q), *others)
        assert not side.query()
    side.synchronize()
    assert torch.equal(out, expected)
