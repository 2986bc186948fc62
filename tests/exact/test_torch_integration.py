"""`attention` as a citizen of PyTorch: ops, the compiler, export, autocast and autograd."""

import pytest
import torch
from oracle import assert_matches, make_qkv, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(internal, device, return_lse):
    ops = internal("_ops").ops
    q, k, v = make_qkv(device, dim=96, value_dim=40)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    options = {"scale": 0.2, "causal": True, "return_lse": return_lse}
    torch.library.opcheck(ops.attention, (q, k, v), options)
    torch.library.opcheck(ops.attention_into, (q.new_zeros(2, 70, 4, 40), q, k, v), options)
    torch.library.opcheck(ops.attention, (q.requires_grad_(), k, v), options)


def test_opcheck_with_every_option(internal, device):
    options = {"mask": randn(device, 70, 150), "window_left": 40, "softcap": 5.0, "sinks": randn(device, 4)}
    torch.library.opcheck(internal("_ops").ops.attention, make_qkv(device), options)


def test_one_graph_serves_all_lengths(lib, device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lib.attention, fullgraph=True, dynamic=True, backend=counter)
    for length in (130, 200, 333):
        q, k, v = make_qkv(device, queries=length, keys=length + 7)
        assert_matches(*compiled(q, k, v, causal=True, return_lse=True), q, k, v, causal=True)
    assert counter.frame_count == 1


@pytest.mark.parametrize("dim", [96, 20])
def test_compiled_result_has_eager_strides(lib, device, dim):
    q, k, v = (randn(device, 2, 4, 130, dim).transpose(1, 2) for _ in range(3))
    eager, compiled = lib.attention(q, k, v, 0.3), torch.compile(lib.attention, fullgraph=True)(q, k, v, 0.3)
    assert compiled.stride() == eager.stride()
    assert torch.equal(compiled, eager)


def test_compiles_with_every_option(lib, device):
    compiled = torch.compile(lib.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, scale in ((70, 0.1), (90, 0.3)):
        q, k, v = make_qkv(device, queries=length)
        options = {"mask": randn(device, length, 150), "window": (length, 9), "softcap": 5.0, "sinks": randn(device, 4)}
        assert torch.equal(compiled(q, k, v, scale, **options), lib.attention(q, k, v, scale, **options))


always_exporting = pytest.mark.xfail(
    torch.__version__.startswith("2.11."),
    reason="this torch's compiler always says that it is exporting, so the op's schema refuses the integer instead",
    raises=RuntimeError,
    strict=True,
)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=always_exporting)])
def test_compiled_call_names_an_integer_past_64_bits(lib, dynamic):
    compiled = torch.compile(lib.attention, dynamic=dynamic, backend="eager")
    with pytest.raises(ValueError, match=r"window is .* must fit 64 bits"):
        compiled(*make_qkv("cpu"), window=(2**70, 0))


@pytest.mark.parametrize("flat", [False, True])
def test_compiled_call_writes_out(lib, device, flat):
    q, k, v = (x[0, :, 0] if flat else x for x in make_qkv(device))
    out = q.new_zeros(q.shape)
    result = torch.compile(lib.attention, fullgraph=True, dynamic=True)(q, k, v, out=out)
    assert result is out
    assert torch.equal(out, lib.attention(q, k, v))


@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_dynamic_lengths(lib, device, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return lib.attention(q, k, v, causal=True)

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = ({1: queries}, {1: keys}, {1: keys})
    program = torch.export.export(Layer(), make_qkv(device), dynamic_shapes=shapes, strict=strict)
    inputs = make_qkv(device, queries=33, keys=400)
    assert torch.equal(program.module()(*inputs), Layer()(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_exports_a_window_that_follows_a_named_length(lib, strict):
    class Layer(torch.nn.Module):
        def forward(self, q):
            return lib.attention(q, q, q, window=(q.shape[1] // 2, 0))

    shapes = ({1: torch.export.Dim("length")},)
    program = torch.export.export(Layer(), (randn("cpu", 2, 9, 2, 32),), dynamic_shapes=shapes, strict=strict)
    longer = randn("cpu", 2, 40, 2, 32)
    assert torch.equal(program.module()(longer), Layer()(longer))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda f, inputs: make_fx(f)(*inputs), torch.jit.trace], ids=["make_fx", "jit"])
def test_tracers_of_real_tensors_record_the_op(lib, device, trace):
    traced = trace(lambda q, k, v: lib.attention(q, k, v), make_qkv(device))
    inputs = make_qkv(device)
    assert torch.equal(traced(*inputs), lib.attention(*inputs))


def test_vmap(lib, device):
    q, k, v = (x.unflatten(0, (3, 2)) for x in make_qkv(device, batch=6))
    assert_matches(torch.vmap(lib.attention)(q, k, v).flatten(0, 1), None, *(x.flatten(0, 1) for x in (q, k, v)))


def test_meta_tensors(lib):
    out, lse = lib.attention(*make_qkv("meta", value_dim=32), return_lse=True)
    assert (out.shape, out.device.type, lse.shape) == ((2, 70, 4, 32), "meta", (2, 4, 70))


@pytest.mark.parametrize("compiled", [False, True])
def test_follows_autocast(lib, device, dtype, compiled):
    function = torch.compile(lib.attention, fullgraph=True, backend="aot_eager") if compiled else lib.attention
    q, k, v = make_qkv(device, dtype=torch.float32)
    expected = lib.attention(q.to(dtype), k.to(dtype), v.to(dtype))
    with torch.autocast(device, dtype):
        result = function(q, k, v.to(dtype))
        targets = [torch.zeros_like(q), torch.zeros_like(expected)]
        for out in targets:
            assert function(q, k, v, out=out) is out
    assert result.dtype == dtype
    for out in (result, *targets):
        assert torch.equal(out.to(dtype), expected)


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_gradients_are_refused(lib, device):
    q, k, v = make_qkv(device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        lib.attention(forward_ad.make_dual(q, torch.ones_like(q)), k, v)


@pytest.mark.parametrize("name", ["Q", "K", "V", "mask", "sinks"])
def test_out_refuses_to_lose_a_gradient(lib, device, fresh_compiler, name):
    inputs = dict(zip("QKV", make_qkv(device))) | {"mask": randn(device, 70, 150), "sinks": randn(device, 4)}
    inputs[name] = inputs[name].requires_grad_() * 2
    out = torch.ones_like(inputs["Q"], requires_grad=False)
    q, k, v, mask, sinks = inputs.values()
    for call in (
        lambda: lib.attention(**inputs, out=out),
        lambda: lib.ops.attention_into(out, q, k, v, mask=mask, sinks=sinks),
        lambda: torch.compile(lib.attention, backend="aot_eager")(**inputs, out=out),
    ):
        with pytest.raises(NotImplementedError, match="an input requires gradients, but a call with out has none"):
            call()
    assert (out == 1).all()
    with torch.no_grad():
        assert torch.equal(lib.attention(**inputs, out=out), lib.attention(**inputs))


def test_out_spoils_saved_values_loudly(lib, device):
    q, k, v = make_qkv(device)
    out = torch.ones_like(q)
    earlier = (q.requires_grad_() * out).sum()
    assert not lib.attention(q.detach(), k, v, out=out).requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_inference_mode(lib, device):
    with torch.inference_mode():
        q, k, v = make_qkv(device)
        assert torch.equal(lib.attention(q, k, v, out=torch.empty_like(q)), lib.attention(q, k, v))


@pytest.mark.parametrize("operand", range(3))
def test_out_may_be_an_input(lib, device, operand):
    inputs = make_qkv(device, 8, 600, 600, 8, 8)
    expected = lib.attention(*inputs)
    assert torch.equal(lib.attention(*inputs, out=inputs[operand]), expected)


def test_inputs_are_left_unchanged(lib, device):
    inputs = (*make_qkv(device), *make_qkv("cpu", 1, 9, 9, 1, 1, dtype=torch.float32))
    before = [x.clone() for x in inputs]
    lib.attention(*inputs[:3], causal=True)
    lib.attention(*inputs[3:], causal=True, softcap=2.0)
    assert all(map(torch.equal, inputs, before))
