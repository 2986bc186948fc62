"""The 13 low-level attention ops, on tensors that the oracle quantized."""

import math
import random
from typing import NamedTuple

import pytest
import sage_oracle as oracle
import torch
from oracle import poisoned_memory
from sage_oracle import assert_follows_recipe, in_layout, make_hnd, relative_l1

OPS = [
    "f16_accum_f32_attn",
    "f16_accum_f16_attn",
    "f16_accum_f16_attn_inst_buf",
    "f16_accum_f16_fuse_v_mean_attn",
    "f8_accum_f32_attn",
    "f8_accum_f32_fuse_v_scale_attn",
    "f8_accum_f32_fuse_v_scale_fuse_v_mean_attn",
    "f8_accum_f32_attn_inst_buf",
    "f8_accum_f32_fuse_v_scale_attn_inst_buf",
    "f8_accum_f16_attn_inst_buf",
    "f8_accum_f16_fuse_v_scale_attn_inst_buf",
    "f8_accum_f32_attn_inst_buf_sm90",
    "f8_accum_f32_fuse_v_scale_attn_inst_buf_sm90",
]
EACH_KERNEL = [OPS[0], OPS[6], OPS[12]]
each_op = pytest.mark.parametrize("name", OPS)
each_kernel = pytest.mark.parametrize("name", EACH_KERNEL)


class Case(NamedTuple):
    op: object
    arguments: dict
    out: torch.Tensor
    lse: torch.Tensor

    def run(self, **changes):
        arguments = self.arguments | changes
        with poisoned_memory():
            lse = self.op(**arguments)
        return in_layout(arguments["output"], arguments["tensor_layout"]).clone(), lse


def prepare(lib, name, q, k, v, layout=1, causal=False, per_thread=True, scale=None):
    """An op's arguments, and the recipe's result."""
    fp8, sm90, scale = name.startswith("f8"), name.endswith("sm90"), q.shape[3] ** -0.5 if scale is None else scale
    q_block, k_block = (64, 128) if sm90 else (128, 64)
    q_span = 16 if sm90 or (name == "f16_accum_f16_attn_inst_buf" and q.shape[3] == 128) else 32
    query, query_scale, q_values = oracle.quantize(q, oracle.query_group, q_span, per_thread, q_block)
    key, key_scale, k_values = oracle.quantize(k, oracle.key_group, k_block, per_thread)
    extras = {}
    if "v_scale" in name:
        value, extras["value_scale"], mean = oracle.quantize_channels(v, 2.25 if "f16" in name else 448, "mean" in name)
    else:
        mean = v.mean(2) * ("mean" in name)
        value = (v.float() - mean[:, :, None]).to(oracle.FP8 if fp8 else torch.float16)
    if "mean" in name:
        extras["value_mean"] = mean

    out, lse = oracle.rounded_attention(
        q_values, k_values, value.float(), scale, causal, fp8, k_block, headroom=int(sm90)
    )
    per_head = (
        x.repeat_interleave(q.shape[1] // k.shape[1], 1)[:, :, None]
        for x in (extras.get("value_scale", 1 + 0 * mean), mean)
    )
    out = out * next(per_head) + next(per_head)
    tensors = (query, key, oracle.transposed(value, k_block) if fp8 else value, torch.full_like(q, math.nan))
    arguments = {
        **{key: in_layout(x, layout) for key, x in zip(("query", "key", "value", "output"), tensors)},
        "query_scale": query_scale,
        "key_scale": key_scale,
        **extras,
        "tensor_layout": layout,
        "is_causal": int(causal),
        "qk_quant_gran": 3 if per_thread else 2,
        "sm_scale": scale,
        "return_lse": 1,
    }
    return Case(getattr(lib.ops, f"qk_int8_sv_{name}"), arguments, out, lse / math.log(2))


def check(lib, name, q, k, v, **options):
    case = prepare(lib, name, q, k, v, **options)
    out, lse = case.run()
    assert_follows_recipe(out, case.out, name.startswith("f8"))
    torch.testing.assert_close(lse.double(), case.lse, rtol=1e-5, atol=2e-3)
    return out


@each_op
@pytest.mark.edge
@pytest.mark.parametrize("dim", [64, 128])
def test_follows_the_recipe_and_exact_attention(lib, device, name, dim):
    """Every pair of these options' values occurs."""
    for layout, causal, per_thread, dtype in (
        (0, False, False, torch.float16),
        (0, True, True, torch.bfloat16),
        (1, False, True, torch.float16),
        (1, True, False, torch.float16),
        (1, False, False, torch.bfloat16),
    ):
        q, k, v = make_hnd(device, 2, 203, 331, dim=dim, dtype=dtype)
        out = check(lib, name, q, k, v, layout=layout, causal=causal, per_thread=per_thread)
        exact, _ = oracle.exact_attention(q, k, v, causal=causal)
        assert relative_l1(out, exact) < (0.04 if name.startswith("f8") else 0.014)


@each_kernel
@pytest.mark.seeds(8)
def test_random_problems(lib, device, name, seed):
    choose = random.Random(seed).choice
    lengths = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 193, 257, 513, 700, 1100]
    kv_heads = choose([1, 2, 3])
    sizes = (choose([1, 3]), choose(lengths), choose(lengths), kv_heads * choose([1, 3]), kv_heads, choose([64, 128]))
    q, k, v = make_hnd(device, *sizes)
    # Rows of unlike size show a scale that is taken from the wrong group.
    q, k = (x * (0.25 + torch.rand_like(x[..., :1])) for x in (q, k))
    options = {"layout": choose([0, 1]), "causal": choose([False, True]), "per_thread": choose([False, True])}
    check(lib, name, q, k, v, scale=choose([None, 0.3, -0.1, 0.0]), **options)


@each_op
def test_the_signature(lib, name):
    schema = getattr(lib.ops, f"qk_int8_sv_{name}").default._schema
    extras = ["value_scale"] * ("v_scale" in name) + ["value_mean"] * ("v_mean" in name)
    flags = ["tensor_layout", "is_causal", "qk_quant_gran", "sm_scale", "return_lse"]
    tensors = ["query", "key", "value", "output", "query_scale", "key_scale"]
    assert [argument.name for argument in schema.arguments] == tensors + extras + flags
    assert [argument.name for argument in schema.arguments if argument.is_write] == ["output"]


@pytest.mark.parametrize(
    ("name", "value", "overflows"),
    [
        (OPS[0], 2000, False),
        (OPS[1], 500, True),
        (OPS[2], 500, False),
        (OPS[2], 2000, True),
        (OPS[7], 8, False),
        (OPS[9], 2, False),
        (OPS[9], 8, True),
    ],
)
def test_sums_in_the_type_that_its_name_says(lib, device, name, value, overflows):
    q, k, v = make_hnd(device, 1, 16, 512, 1, 1)
    out, _ = prepare(lib, name, q.zero_(), k, v.fill_(value)).run()
    assert (out == (math.inf if overflows else value)).all()


@pytest.mark.parametrize("name", [OPS[8], OPS[12]])
def test_a_flushed_sum_of_one_sign_does_not_shrink(lib, device, name):
    q, k, v = make_hnd(device, 1, 64, 4096, 1, 1, dtype=torch.float16)
    case = prepare(lib, name, q, k, v.abs() + 1)
    assert abs((case.run()[0] / case.out).mean() - 1) < 0.004


@each_kernel
@pytest.mark.edge
def test_any_strides_and_garbage_around(lib, device, name):
    case = prepare(lib, name, *make_hnd(device))
    expected = case.run()

    def scattered(x, step, start):
        raw = torch.full(
            (*x.shape[:-2], x.shape[-2] + 3, (x.shape[-1] + 16) * step * x.itemsize), 255, dtype=torch.uint8
        )
        return raw.to(device).view(x.dtype)[..., : x.shape[-2], start : start + x.shape[-1] * step : step].copy_(x)

    for step, start in ((1, 0), (1, 1), (2, 0)):
        views = {key: scattered(x, step, start) for key, x in case.arguments.items() if isinstance(x, torch.Tensor)}
        views["output"].fill_(math.nan)
        assert all(map(torch.equal, case.run(**views), expected))


@each_kernel
def test_offsets_past_32_bits(lib, device, name):
    """The buffer is 8 GiB, of which only the used pages are ever touched."""
    case = prepare(lib, name, *make_hnd(device, 1, 260, 260, 2, 2, 128), layout=0)
    buffer, views = torch.empty(260 * 2**25, dtype=torch.uint8, device=device), {}
    for index, key in enumerate(("query", "key", "value", "output")):
        x = case.arguments[key]
        rows = buffer.view(260, -1) if x.shape[1] == 260 else buffer.view(x.shape[1], -1)
        views[key] = (
            rows[:, 2**12 * index :][:, : x[0, 0].nbytes].view(x.dtype).unflatten(1, x.shape[2:])[None].copy_(x)
        )
    assert all(map(torch.equal, case.run(**views), case.run()))


@each_kernel
@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 65536)])
def test_more_than_65535_sequences_or_heads(lib, device, name, batch, heads):
    case = prepare(lib, name, *make_hnd(device, 1, 2, 2, 1, 1))
    many = {
        key: x.expand(batch, heads, *x.shape[2:]) for key, x in case.arguments.items() if isinstance(x, torch.Tensor)
    }
    results = case.run(**many | {"output": many["output"].contiguous()})
    for result, one in zip(results, case.run()):
        torch.testing.assert_close(result, one.expand_as(result))


def test_output_may_be_the_value(lib, device):
    case = prepare(lib, OPS[0], *make_hnd(device, 1, 1300, 1300, 2, 2, dtype=torch.float16))
    assert torch.equal(case.run()[0], case.run(output=case.arguments["value"])[0])


@each_kernel
@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_input(lib, device, name, empty):
    case = prepare(lib, name, *make_hnd(device))
    by_length = {"queries": ("query", "output", "query_scale"), "keys": ("key", "value", "key_scale")}
    changes = {key: x[:0] for key, x in case.arguments.items() if isinstance(x, torch.Tensor) and empty == "batch"}
    for key in by_length.get(empty, ()):
        changes[key] = case.arguments[key].narrow(3 if key == "value" and name.startswith("f8") else 2, 0, 0)
    out, lse = case.run(**changes)
    assert torch.equal(out, torch.zeros_like(out))
    assert torch.equal(lse, torch.full(out.shape[:3], -math.inf, device=device))


@each_op
def test_opcheck_and_compile(lib, device, name):
    case = prepare(lib, name, *make_hnd(device, 1, 20, 70))
    # The schema test cannot compare FP8 tensors.
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(
        case.op, tuple(case.arguments.values()), test_utils=tests + ["test_schema"] * name.startswith("f16")
    )
    inputs = {key: x for key, x in case.arguments.items() if isinstance(x, torch.Tensor) and key != "output"}
    before = {key: x.view(torch.uint8).clone() for key, x in inputs.items()}
    out, lse = case.run(return_lse=0)
    assert lse.shape == (0,)
    assert all(torch.equal(inputs[key].view(torch.uint8), before[key]) for key in inputs)

    torch.compiler.reset()
    compiled = torch.compile(lambda **x: case.op(**x), fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(case._replace(op=compiled).run(output=torch.zeros_like(out))[0], out)


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_says_why_not(lib, device, compiled):
    case = prepare(lib, OPS[0], *make_hnd(device))

    def attend(value):
        output = torch.empty_like(case.arguments["output"])
        return output, case.op(**case.arguments | {"value": value, "output": output})

    for through in (0, 1):
        function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
        result = function(case.arguments["value"].clone().requires_grad_())[through]
        assert torch.equal(result, case.run()[through])
        with pytest.raises(NotImplementedError, match=f"{OPS[0]} has no backward"):
            result.sum().backward()


@each_op
@pytest.mark.gpu
def test_graph_replays_on_new_inputs(lib, name):
    case, later = (prepare(lib, name, *make_hnd("cuda")) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lse = case.op(**case.arguments)
    for key, x in later.arguments.items():
        if isinstance(x, torch.Tensor):
            case.arguments[key].copy_(x)
    graph.replay()
    assert all(map(torch.equal, (case.arguments["output"], lse), later.run()))


@pytest.mark.parametrize(
    ("name", "argument", "change", "error", "message"),
    [
        (OPS[0], "query", lambda x: x.half(), TypeError, "query is float16; it must be int8"),
        (OPS[0], "query", lambda x: x[..., :32], ValueError, "head size 32; it must be 64 or 128"),
        (OPS[0], "query", lambda x: x[:, :3], ValueError, "must divide query's 3 heads"),
        (OPS[0], "key", lambda x: x[0], ValueError, "key has shape .* 4-D"),
        (OPS[0], "key", lambda x: x.to("meta"), ValueError, "key is on meta"),
        (OPS[0], "value", lambda x: x.bfloat16(), TypeError, "value is bfloat16; it must be float16"),
        (OPS[0], "value", lambda x: x[:, :, 1:], ValueError, r"value has shape \(2, 2, 149, 64\)"),
        (OPS[6], "value", lambda x: x[..., :128], ValueError, "128 positions; for 150 keys .* 192"),
        (OPS[0], "output", lambda x: x.float(), TypeError, "output is float32; it must be float16 or bfloat16"),
        (OPS[0], "output", lambda x: x[:1].expand_as(x), ValueError, "output has strides"),
        (OPS[0], "output", lambda x: x.requires_grad_(), ValueError, "output requires gradients"),
        (OPS[12], "query_scale", lambda x: x[..., 1:], ValueError, r"query_scale .* must be \(2, 4, 64\)"),
        (OPS[0], "key_scale", lambda x: x.half(), TypeError, "key_scale is float16"),
        (OPS[6], "value_scale", lambda x: x[:1], ValueError, "value_scale has shape"),
        (OPS[3], "value_mean", lambda x: x.float(), TypeError, "value_mean is float32; it must be bfloat16"),
        (OPS[0], "tensor_layout", lambda x: 2, ValueError, "tensor_layout is 2; it must be 0 or 1"),
        (OPS[0], "qk_quant_gran", lambda x: 1, ValueError, "qk_quant_gran is 1; it must be 2 or 3"),
        (OPS[0], "is_causal", lambda x: 2, ValueError, "is_causal is 2"),
        (OPS[0], "sm_scale", lambda x: math.nan, ValueError, "sm_scale is nan; it must be finite"),
    ],
)
def test_bad_input(lib, device, name, argument, change, error, message):
    case = prepare(lib, name, *make_hnd(device))
    with pytest.raises(error, match=message):
        case.run(**{argument: change(case.arguments[argument])})
    assert case.arguments["output"].isnan().all()


@each_op
@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 9), (9, 0), (12, 0)])
def test_names_the_capability_that_it_needs(lib, internal, patch_plans, make_gpu, name, capability):
    check, gpu = internal("runtime.checks").check_device, make_gpu(capability)
    patch_plans(
        "dispatch.sage_attention_ops", "check_device", lambda op, device, _, needed: check(op, device, gpu, needed)
    )
    needed = (9, 0) if name.endswith("sm90") else (8, 9) if name.startswith("f8") else (8, 0)
    case = prepare(lib, name, *make_hnd("cpu", 1, 2, 2))
    if capability == needed or (capability > needed and needed != (9, 0)):
        assert case.run()[0].isfinite().all()
    else:
        with pytest.raises(RuntimeError, match=f"{name} needs compute capability {needed[0]}.{needed[1]}"):
            case.run()
