"""The quantized functions as citizens of PyTorch: ops, the compiler, autocast, autograd, streams and graphs."""

import pytest
import torch
from sage_oracle import BUDGET, FP16, SM90, make_hnd

pytestmark = pytest.mark.usefixtures("fresh_compiler")

each_function = pytest.mark.parametrize("name", BUDGET)
# The plain path; one with chunked statistics and a tile counter; one that copies.
SHAPES = [(2, 70, 150, 4, 2, 64), (8, 1100, 1100, 16, 4, 128), (2, 70, 150, 4, 2, 21)]


@each_function
def test_opcheck(lib, device, name):
    q, k, v = make_hnd(device, dim=96, value_dim=40)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    options = (name, True, True, 0.2, True, name == FP16, False, "per_warp", "fp32", False, -1, -1)
    torch.library.opcheck(lib.ops.sageattn, (q, k, v, *[None] * 5, *options, None))


@each_function
def test_no_mask_may_be_spelt_out(lib, device, name):
    inputs = make_hnd(device)
    assert torch.equal(getattr(lib, name)(*inputs, attn_mask=None), getattr(lib, name)(*inputs))


@each_function
def test_one_graph_serves_all_lengths(lib, device, name):
    function = getattr(lib, name)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for length in (130, 200, 333):
        inputs = [x.transpose(1, 2) for x in make_hnd(device, queries=length, keys=length + 7, dim=96)]
        with torch.compiler.set_stance("default" if length == 130 else "fail_on_recompile"):
            results = [f(*inputs, "NHD", True, return_lse=True) for f in (compiled, function)]
        for result, expected in zip(*results):
            assert result.stride() == expected.stride()
            assert torch.equal(result, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_dynamic_lengths(lib, device, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return lib.sageattn(q, k, v, is_causal=True, dropout_p=0.0, scale=0.1)

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = ({2: queries}, {2: keys}, {2: keys})
    program = torch.export.export(Layer(), make_hnd(device), dynamic_shapes=shapes, strict=strict)
    inputs = make_hnd(device, queries=33, keys=400)
    assert torch.equal(program.module()(*inputs), Layer()(*inputs))


@each_function
@pytest.mark.parametrize("compiled", [False, True])
def test_follows_autocast_and_backward_says_why_not(lib, device, dtype, name, compiled):
    function = getattr(lib, name)
    q, k, v = make_hnd(device, dtype=torch.float32)
    expected = function(q.to(dtype), k.to(dtype), v.to(dtype))
    with torch.autocast(device, dtype):
        out = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(
            q, k.requires_grad_(), v
        )
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match="sageattn has no backward"):
        out.sum().backward()


@pytest.mark.gpu
@each_function
@pytest.mark.parametrize("shape", SHAPES)
def test_graph_replays_on_new_inputs(lib, name, shape):
    function, inputs, graph = getattr(lib, name), make_hnd("cuda", *shape), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*inputs, is_causal=True)
    for _ in range(3):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert torch.equal(out, function(*inputs, is_causal=True))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [FP16, SM90])
def test_queues_on_the_current_stream_without_waiting(lib, name):
    function, (q, k, v) = getattr(lib, name), make_hnd("cuda", *SHAPES[1])
    expected = function(q, k, v)
    late_k, side = torch.zeros_like(k), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        # Fill this stream's memory pool, as a first allocation may wait for the GPU.
        function(q, late_k, v)
        torch.cuda._sleep(5 * 10**8)
        out = function(q, late_k.copy_(k), v)
        assert not side.query()
    side.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("name", "change", "options", "error", "message"),
    [
        ("sageattn", None, {"attn_mask": torch.ones(1, dtype=torch.int32)}, TypeError, "attn_mask is int32"),
        ("sageattn", None, {"dropout_p": 0.1}, NotImplementedError, "dropout_p is 0.1"),
        ("sageattn", None, {"is_casual": True}, TypeError, "is_casual"),
        ("sageattn", None, {"scale": 0.1, "sm_scale": 0.1}, ValueError, "scale and sm_scale are both set"),
        ("sageattn", None, {"enable_gqa": False}, ValueError, "enable_gqa is False, but k has 2 heads and q has 4"),
        ("sageattn", None, {"tensor_layout": "hnd"}, ValueError, "tensor_layout is 'hnd'; it must be 'HND' or 'NHD'"),
        ("sageattn", None, {"sm_scale": float("inf")}, ValueError, "sm_scale is inf; it must be finite"),
        ("sageattn", None, {"is_causal": "yes"}, TypeError, "is_causal is 'yes'"),
        ("sageattn", lambda x: x.float(), {}, TypeError, "q is float32; it must be float16 or bfloat16"),
        ("sageattn", lambda x: x.half(), {}, TypeError, "k is bfloat16; it must be float16, like q"),
        ("sageattn", lambda x: x[0], {}, ValueError, "q has shape .* 4-D"),
        ("sageattn", lambda x: x[:, :3], {}, ValueError, "k and v have 2 heads; that must divide q's 3 heads"),
        ("sageattn", lambda x: None, {}, TypeError, "q is a NoneType"),
        (SM90, lambda x: x.repeat(1, 1, 1, 3), {}, ValueError, "q has head size 192; it must be 1 to 128"),
        (SM90, lambda x: x[:, :, :1].expand(-1, -1, 2**30, -1), {}, ValueError, "q has length 1073741824"),
        (SM90, None, {"qk_quant_gran": "per_block"}, ValueError, "qk_quant_gran is 'per_block'"),
        (SM90, None, {"attn_mask": torch.ones(1)}, NotImplementedError, "attn_mask is set, but .* has no mask"),
        ("sageattn", None, {"return_quantized": "yes"}, TypeError, "return_quantized is 'yes'"),
        (SM90, None, {"smooth_v": True}, TypeError, "smooth_v"),
        (
            FP16,
            None,
            {"pv_accum_dtype": "fp32+fp16"},
            ValueError,
            r"pv_accum_dtype is 'fp32\+fp16'; it must be 'fp32' or",
        ),
        (FP16, None, {"pv_accum_dtype": torch.float32}, TypeError, "pv_accum_dtype is torch.float32"),
    ],
)
def test_bad_input(lib, device, name, change, options, error, message):
    q, k, v = make_hnd(device)
    with pytest.raises(error, match=message):
        getattr(lib, name)(change(q) if change else q, k, v, **options)
