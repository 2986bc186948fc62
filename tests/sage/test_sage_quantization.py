"""The 7 quantization ops and the 5 helpers."""

import math

import pytest
import sage_oracle as oracle
import torch
from oracle import poisoned_memory, randn
from sage_oracle import FP8, in_layout, make_hnd, relative_l1

each_shape = pytest.mark.parametrize(
    ("tokens", "dim", "layout"), [(1, 64, 0), (129, 128, 1), (333, 64, 1), (1100, 128, 0)]
)
OPS = [
    "quant_per_block_int8_cuda",
    "quant_per_block_int8_fuse_sub_mean_cuda",
    "quant_per_warp_int8_cuda",
    "sub_mean_cuda",
    "transpose_pad_permute_cuda",
    "scale_fuse_quant_cuda",
    "mean_scale_fuse_quant_cuda",
]
HELPERS = ["per_block_int8", "per_warp_int8", "per_thread_int8", "sub_mean", "per_channel_fp8"]


def uneven(device, tokens, dim, dtype):
    """Rows of unlike size around a mean, and a channel of zeros."""
    x = randn(device, 2, 3, tokens, dim) * (0.1 + torch.rand(2, 3, tokens, 1, device=device)) + randn(
        device, 2, 3, 1, dim
    )
    return x.to(dtype).index_fill_(3, torch.tensor(5, device=device), 0)


def poisoned_like(x):
    return torch.full_like(x.view(torch.uint8), 255).view(x.dtype)


def same_bytes(first, second):
    return first.shape == second.shape and torch.equal(*(x.contiguous().view(torch.uint8) for x in (first, second)))


def assert_same_fp8(out, expected):
    """A mean that differs in its last bit sends a few values to the next e4m3."""
    assert (out.shape, out.dtype) == (expected.shape, FP8)
    assert (out.float() != expected.float()).float().mean() < 0.002
    torch.testing.assert_close(out.float(), expected.float(), rtol=0.126, atol=2**-9)


@each_shape
@pytest.mark.edge
def test_int8_ops(lib, device, dtype, tokens, dim, layout):
    x, mean = uneven(device, tokens, dim, dtype), randn(device, 2, 3, dim, dtype=dtype)
    source = in_layout(x, layout)
    for block in (64, 128):
        for op, before, after, values, span in (
            (OPS[0], (), (0.3, block), x.float() * 0.3, block),
            (OPS[1], (mean,), (block,), x.float() - mean[:, :, None], block),
            (OPS[2], (), (block, 16), x, 16),
            (OPS[2], (), (block, 32), x, 32),
        ):
            integers, scales, _ = oracle.quantize(values, oracle.query_group, span, block=block)
            out, scale = poisoned_like(in_layout(integers, layout)), poisoned_like(scales)
            getattr(lib.ops, op)(source, *before, out, scale, *after, layout)
            assert torch.equal(in_layout(out, layout), integers)
            assert torch.equal(scale, scales)


def test_ties_round_to_even(lib, device):
    x = torch.zeros(1, 1, 1, 64, device=device, dtype=torch.float16)
    x[..., :6] = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -125.5])
    out, scale = torch.empty_like(x, dtype=torch.int8), torch.empty(1, 1, 1, device=device)
    lib.ops.quant_per_block_int8_cuda(x, out, scale, 1.0, 64, 1)
    assert (out[0, 0, 0, :6].tolist(), scale.item()) == ([127, 0, 2, 2, 0, -126], 1)


@each_shape
@pytest.mark.edge
def test_sub_mean_and_transpose_ops(lib, device, dtype, tokens, dim, layout):
    x, mean = uneven(device, tokens, dim, dtype), randn(device, 2, 3, dim, dtype=dtype)
    expected = in_layout((x.float() - mean[:, :, None]).half(), layout)
    out = poisoned_like(expected)
    lib.ops.sub_mean_cuda(in_layout(x, layout), mean, out, layout)
    assert torch.equal(out, expected)
    for multiple in (64, 128, 512):
        expected = in_layout(oracle.transposed(x, multiple), layout)
        out = poisoned_like(expected)
        lib.ops.transpose_pad_permute_cuda(in_layout(x, layout), out, layout)
        assert torch.equal(out, expected)


@pytest.mark.edge
@pytest.mark.parametrize(("tokens", "dim", "layout"), [(1, 64, 0), (133, 128, 1), (2100, 64, 0), (66000, 64, 1)])
@pytest.mark.parametrize(("limit", "centred"), [(448, False), (448, True), (2.25, True), (1000, False)])
def test_fp8_ops_ignore_the_padding(lib, device, dtype, tokens, dim, layout, limit, centred):
    x = uneven(device, tokens, dim, dtype)[: 1 if tokens > 5000 else 2, :2]
    padding = oracle.transposed(torch.ones_like(x), 64) == 0
    source = in_layout(oracle.transposed(x, 64).masked_fill(padding, math.nan), layout)
    values, scales, means = oracle.quantize_channels(x, limit, centred)
    expected = in_layout(oracle.transposed(values, 64), layout)
    out, scale, mean = map(poisoned_like, (expected, scales, means))
    getattr(lib.ops, OPS[5 + centred])(source, out, *[mean] * centred, scale, tokens, limit, layout)
    assert_same_fp8(out, expected)
    torch.testing.assert_close(scale, scales)
    if centred:
        torch.testing.assert_close(mean, means)


@each_shape
@pytest.mark.edge
def test_int8_helpers(lib, device, dtype, tokens, dim, layout):
    q, k, name = uneven(device, tokens + 7, dim, dtype), uneven(device, tokens, dim, dtype), ["NHD", "HND"][layout]
    km = k.mean(2, keepdim=True)
    for helper, options, factor, q_format, k_format in (
        (HELPERS[0], {}, dim**-0.5 * math.log2(math.e), (128, False, 128), (64, False)),
        (
            HELPERS[0],
            {"BLKQ": 64, "BLKK": 128, "sm_scale": 0.5},
            0.5 * math.log2(math.e),
            (64, False, 64),
            (128, False),
        ),
        (HELPERS[1], {}, 1, (32, False, 128), (64, False)),
        (HELPERS[1], {"BLKQ": 64, "WARPQ": 16, "BLKK": 128}, 1, (16, False, 64), (128, False)),
        (HELPERS[2], {}, 1, (32, True, 128), (64, True)),
        (HELPERS[2], {"BLKQ": 64, "WARPQ": 16, "BLKK": 128, "WARPK": 128}, 1, (16, True, 64), (128, True)),
    ):
        with poisoned_memory():
            result = getattr(lib, helper)(*(in_layout(x, name) for x in (q, k, km)), tensor_layout=name, **options)
        q_int8, q_scale, _ = oracle.quantize(q.float() * factor, oracle.query_group, *q_format)
        k_int8, k_scale, _ = oracle.quantize(k.float() - km, oracle.key_group, *k_format)
        assert all(map(torch.equal, result, (in_layout(q_int8, name), q_scale, in_layout(k_int8, name), k_scale)))


@each_shape
@pytest.mark.edge
def test_value_helpers(lib, device, dtype, tokens, dim, layout):
    v, name = uneven(device, tokens, dim, dtype), ["NHD", "HND"][layout]
    centred, mean = lib.sub_mean(in_layout(v, name), name)
    torch.testing.assert_close(mean, v.double().mean(2).to(dtype))
    assert torch.equal(in_layout(centred, name), (v.float() - mean[:, :, None]).half())
    for limit, smooth in ((448.0, True), (2.25, False)):
        with poisoned_memory():
            out, scale, mean = lib.per_channel_fp8(in_layout(v, name), name, limit, smooth)
        values, scales, means = oracle.quantize_channels(v, limit, smooth)
        assert_same_fp8(out, in_layout(oracle.transposed(values, 64), name))
        torch.testing.assert_close((scale, mean), (scales, means if smooth else None))


def test_helpers_feed_the_ops_in_one_compiled_graph(lib, device):
    def attend(q, k, v):
        q_int8, q_scale, k_int8, k_scale = lib.per_thread_int8(q, k, k.mean(2, keepdim=True), 64, 16, 128, 128)
        v_fp8, v_scale, _ = lib.per_channel_fp8(v, smooth_v=False)
        out = torch.empty_like(q)
        op = lib.ops.qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf_sm90
        op(q_int8, k_int8, v_fp8, out, q_scale, k_scale, v_scale, 1, 0, 3, 0.125, 0)
        return out

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for length in (130, 333):
        inputs = make_hnd(device, queries=length, keys=length + 3)
        assert relative_l1(compiled(*inputs), oracle.exact_attention(*inputs)[0]) < 0.04


def op_arguments(name, device, tokens=70, batch=2):
    x, padded = uneven(device, tokens, 64, torch.bfloat16)[:batch], -(-tokens // 64) * 64
    empty = x.new_zeros
    int8, channels = empty(x.shape, dtype=torch.int8), [empty(batch, 3, 64, dtype=torch.float32) for _ in range(2)]
    blocks, mean = empty(batch, 3, padded // 64, dtype=torch.float32), randn(device, batch, 3, 64)
    columns, fp8 = randn(device, batch, 3, 64, padded), empty(batch, 3, 64, padded, dtype=FP8)
    return {
        OPS[0]: [x, int8, blocks, 0.5, 64, 1],
        OPS[1]: [x, mean, int8, blocks, 64, 1],
        OPS[2]: [x, int8, blocks.repeat(1, 1, 2), 64, 32, 1],
        OPS[3]: [x, mean, int8.half(), 1],
        OPS[4]: [x, columns, 1],
        OPS[5]: [columns, fp8, channels[0], tokens, 448.0, 1],
        OPS[6]: [columns, fp8, *channels, tokens, 448.0, 1],
    }[name]


def call_on_copies(op, arguments, copy=torch.clone):
    """The tensors as the op leaves them."""
    arguments = [copy(x) if isinstance(x, torch.Tensor) else x for x in arguments]
    op(*arguments)
    return [x for x in arguments if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize("name", OPS)
def test_ops_pass_opcheck_and_compile(lib, device, name):
    op, arguments = getattr(lib.ops, name), op_arguments(name, device)
    # opcheck cannot compare FP8 tensors.
    comparing = ["test_schema", "test_aot_dispatch_dynamic"] * (name not in OPS[5:])
    torch.library.opcheck(op, arguments, test_utils=["test_autograd_registration", "test_faketensor", *comparing])
    eager = call_on_copies(op, arguments)
    changed = [not same_bytes(before, after) for before, after in zip(arguments, eager)]
    assert changed == [argument.is_write for argument in op.default._schema.arguments[: len(eager)]]
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: op(*x), fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(same_bytes, call_on_copies(compiled, arguments), eager))


@pytest.mark.edge
@pytest.mark.parametrize("name", OPS)
def test_ops_take_any_strides_and_empty_tensors(lib, device, name):
    def shifted(x):
        return poisoned_like(x.new_empty(*x.shape[:-1], x.shape[-1] + 1))[..., 1:].copy_(x)

    op, arguments = getattr(lib.ops, name), op_arguments(name, device)
    assert all(map(same_bytes, call_on_copies(op, arguments, shifted), call_on_copies(op, arguments)))
    for sizes in ({"tokens": 0}, {"batch": 0}):
        assert all(x.float().isfinite().all() for x in call_on_copies(op, op_arguments(name, device, **sizes)))


@pytest.mark.parametrize("name", OPS)
def test_ops_take_offsets_past_32_bits(lib, device, name):
    """Each buffer is 4 GiB, of which only the used pages are ever touched."""

    def far_apart(x):
        if x.dim() < 4:
            return x.clone()
        return x.new_empty_strided(x.shape, (2**32 // x.itemsize, *x.stride()[1:])).copy_(x)

    op, arguments = getattr(lib.ops, name), op_arguments(name, device)
    assert all(map(same_bytes, call_on_copies(op, arguments, far_apart), call_on_copies(op, arguments)))


@pytest.mark.parametrize("name", OPS)
def test_ops_take_70000_sequences(lib, device, name):
    op = getattr(lib.ops, name)
    arguments = [x[:1, :1] if isinstance(x, torch.Tensor) else x for x in op_arguments(name, device, tokens=2)]
    many = call_on_copies(op, arguments, lambda x: x.expand(70000, *x.shape[1:]).contiguous())
    for result, one in zip(many, call_on_copies(op, arguments)):
        assert same_bytes(result[::69999], torch.cat([one, one]))


@pytest.mark.parametrize("name", OPS)
def test_ops_follow_autocast(lib, device, name):
    op, (source, *others) = getattr(lib.ops, name), op_arguments(name, device)
    with torch.autocast(device, torch.bfloat16):
        written = call_on_copies(op, [source.float(), *others])[1:]
    assert all(map(same_bytes, written, call_on_copies(op, [source, *others])[1:]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_graph_replays_on_new_inputs(lib, name):
    op, arguments, graph = getattr(lib.ops, name), op_arguments(name, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(*arguments)
    arguments[0].normal_()
    expected = call_on_copies(op, arguments)
    graph.replay()
    assert all(map(same_bytes, arguments, expected))


@pytest.mark.parametrize("name", HELPERS)
def test_helpers_compile_follow_autocast_and_refuse_gradients(lib, device, name):
    helper, inputs = getattr(lib, name), make_hnd(device)[: 2 if name.endswith("int8") else 1]
    expected = helper(*inputs)
    torch.compiler.reset()
    for function in (helper, torch.compile(helper, fullgraph=True, dynamic=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16):
            result = function(*(x.float().requires_grad_() for x in inputs))
        assert all(map(same_bytes, (x.detach() for x in result), expected))
        with pytest.raises(NotImplementedError, match="has no backward"):
            result[1].sum().backward()
    assert all(x.shape[0] == 0 for x in helper(*(x[:0] for x in inputs)))
    assert all(x.float().isfinite().all() for x in helper(*(x[:, :, :0] for x in inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", HELPERS)
def test_helpers_replay_on_new_inputs(lib, name):
    helper, inputs = getattr(lib, name), make_hnd("cuda")[: 2 if name.endswith("int8") else 1]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = helper(*inputs)
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    assert all(map(same_bytes, results, helper(*inputs)))


def test_the_helpers_ops_pass_opcheck(lib, device):
    q, k, v = make_hnd(device)
    torch.library.opcheck(lib.ops.quantize_qk, (q, k, k[:, :, :1], [128, 32, 8], [64, 64, 4], True, False, None))
    torch.library.opcheck(lib.ops.sub_mean, (v, False))
    torch.library.opcheck(
        lib.ops.per_channel_fp8, (v, True, 448.0, True), test_utils=["test_schema", "test_faketensor"]
    )


@pytest.mark.parametrize(
    ("name", "index", "change", "error", "message"),
    [
        (OPS[0], 0, lambda x: x.float(), TypeError, "input is float32; it must be float16 or bfloat16"),
        (OPS[0], 0, lambda x: x[..., :40], ValueError, "input has head size 40"),
        (OPS[0], 1, lambda x: x[:1], ValueError, "output has shape"),
        (OPS[0], 2, lambda x: x[..., :1], ValueError, r"scale has shape \(2, 3, 1\); it must be \(2, 3, 2\)"),
        (OPS[0], 3, lambda x: math.inf, ValueError, "sm_scale is inf"),
        (OPS[0], 4, lambda x: 32, ValueError, "block_size is 32; it must be 64 or 128"),
        (OPS[1], 1, lambda x: x[:, :, None], ValueError, "mean has shape"),
        (OPS[2], 4, lambda x: 0, ValueError, "warp_block_size is 0; it must be 16 or 32"),
        (OPS[3], 2, lambda x: x.bfloat16(), TypeError, "output is bfloat16; it must be float16"),
        (OPS[4], 1, lambda x: x[..., :64], ValueError, "output has 64 positions; for 70 tokens .* 128"),
        (OPS[5], 3, lambda x: 129, ValueError, "num_tokens is 129"),
        (OPS[5], 4, lambda x: 0.0, ValueError, "scale_max is 0.0"),
        (OPS[6], 2, lambda x: x.half(), TypeError, "mean is float16; it must be float32"),
    ],
)
def test_ops_refuse_bad_input(lib, device, name, index, change, error, message):
    arguments = op_arguments(name, device)
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=message):
        getattr(lib.ops, name)(*arguments)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        (HELPERS[0], {"BLKQ": 100}, ValueError, "BLKQ is 100; it must be 64 or 128"),
        (HELPERS[0], {"km": torch.zeros(2, 2, 64)}, ValueError, r"km has shape .* \(2, 2, 1, 64\)"),
        (HELPERS[1], {"BLKQ": 64, "WARPQ": 128}, ValueError, "WARPQ is 128; it must be 16 or 32 or 64"),
        (HELPERS[2], {"sm_scale": 0.1}, ValueError, "sm_scale is set"),
        (HELPERS[2], {"WARPK": 64.0}, TypeError, "WARPK is 64.0; it must be an integer"),
        (HELPERS[3], {"tensor_layout": "BHSD"}, ValueError, "tensor_layout is 'BHSD'; it must be 'HND' or 'NHD'"),
        (HELPERS[4], {"scale_max": -1}, ValueError, "scale_max is -1.0"),
    ],
)
def test_helpers_refuse_bad_input(lib, name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(lib, name)(*make_hnd("cpu")[: 2 if name.endswith("int8") else 1], **options)
