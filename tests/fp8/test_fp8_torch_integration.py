"""Calls in e4m3 as citizens of PyTorch, and their bad input."""

import pytest
import torch
from fp8_oracle import E4M3
from oracle import make_qkv

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def arguments(device, q_dtype=torch.bfloat16, size=40):
    q, k, v = make_qkv(device, 2, size, size + 9)
    descales = {f"{name}_descale": torch.rand(2, 2, device=device) + 0.5 for name in "kv"}
    return {"q": q.to(q_dtype), "k": k.to(E4M3), "v": v.to(E4M3), **descales}


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("k", lambda x: x.to(torch.float8_e5m2), TypeError, "k is float8_e5m2; it must be bfloat16 or float8_e4m3fn"),
        ("v", lambda x: x.to(torch.float8_e5m2), TypeError, "v is float8_e5m2; it must be float8_e4m3fn, like k"),
        ("q", lambda x: x.to(torch.float8_e5m2), TypeError, "q is float8_e5m2"),
        ("v", lambda x: x.bfloat16(), TypeError, "v is bfloat16; it must be float8_e4m3fn"),
        ("k", lambda x: x.bfloat16(), TypeError, "v is float8_e4m3fn; it must be bfloat16"),
        ("q", lambda x: x.float(), TypeError, "k is float8_e4m3fn; it must be float32"),
        ("v", lambda x: x.repeat(1, 1, 1, 5), ValueError, "v has head size 320; it must be 1 to 256"),
        ("k_descale", lambda x: x.half(), TypeError, "k_descale is float16; it must be float32"),
        ("k_descale", lambda x: 0.5, TypeError, "k_descale is a float"),
        ("v_descale", lambda x: x.repeat(1, 2), ValueError, r"v_descale has shape \(2, 4\); .* \(2, 2\)"),
        ("v_descale", lambda x: x[None], ValueError, r"v_descale has shape \(1, 2, 2\)"),
    ],
)
def test_bad_input_is_named(lib, device, name, change, error, message):
    given = arguments(device)
    for function in (lib.flash_attn_func, lib.flash3.flash_attn_func):
        if function is lib.flash_attn_func or "it must be bfloat16" not in message or name != "k":
            with pytest.raises(error, match=message):
                function(**given | {name: change(given[name])})


def test_only_flash3_ignores_the_descales_of_16_bit_tensors(lib, device):
    inputs, descale = make_qkv(device), torch.full((2, 2), 3.0, device=device)
    with pytest.raises(ValueError, match="k_descale was given, but K is bfloat16"):
        lib.attention(*inputs, k_descale=descale)
    assert torch.equal(lib.flash3.flash_attn_func(*inputs, k_descale=descale), lib.attention(*inputs))
    given = arguments(device)
    assert torch.equal(lib.flash3.flash_attn_func(**given, q_descale=descale), lib.flash_attn_func(**given))


def test_the_drop_in_refuses_fp8_as_torch_does(lib, device):
    with pytest.raises(TypeError, match="query is float8_e4m3fn"):
        lib.scaled_dot_product_attention(*(x.to(E4M3) for x in make_qkv(device, heads=2, keys=70)))


@pytest.mark.parametrize("source", ["q", "k", "v_descale"])
@pytest.mark.parametrize(("q_dtype", "named"), [(torch.bfloat16, "[kK]"), (E4M3, "[qQ]")], ids=["cache", "all"])
def test_a_gradient_raises_and_names_the_argument(lib, device, q_dtype, named, source):
    given = arguments(device, q_dtype)
    expected = lib.flash_attn_func(**given)
    given[source].requires_grad_()
    out = lib.flash_attn_func(**given)
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match=f"attention with {named} in float8_e4m3fn has no backward"):
        out.sum().backward()


@pytest.mark.parametrize("q_dtype", [torch.float16, E4M3], ids=str)
def test_ops_and_the_compiler(lib, device, q_dtype):
    def layer(q, k, v, k_descale, v_descale):
        descales = {"k_descale": k_descale, "v_descale": v_descale}
        new, angles = q[:, :2, :2], torch.ones(k.shape[1], 8, device=q.device)
        cached = lib.flash_attn_with_kvcache(q[:, :1], k, v, new, new, angles, angles, 5, **descales)
        return cached, lib.attention(q, k, v, causal=True, **descales)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (40, 75):
        given = arguments(device, q_dtype, size)
        copies = {name: x.clone() for name, x in given.items()}
        assert all(map(torch.equal, compiled(**given), layer(**copies)))
        assert torch.equal(given["k"].float(), copies["k"].float())
    # torch cannot compare FP8 tensors, as the check of the schema would.
    checks = ("test_faketensor", "test_autograd_registration", "test_aot_dispatch_dynamic")
    torch.library.opcheck(lib.ops.attention.default, (), given, test_utils=checks)


def test_autocast_casts_only_the_queries(lib, device):
    given = arguments(device)
    with torch.autocast(device, torch.bfloat16):
        out = lib.flash_attn_func(**given | {"q": given["q"].float()})
    assert torch.equal(out, lib.flash_attn_func(**given))


def test_vmap_takes_each_sample_s_descales(lib, device):
    q, k, v, descale, _ = arguments(device).values()
    found = torch.vmap(lambda x: lib.attention(q, k, v, k_descale=x))(descale)
    assert all(torch.equal(x, lib.attention(q, k, v, k_descale=own)) for x, own in zip(found, descale))


@pytest.mark.parametrize(
    ("queries", "q_dtype", "capability", "kernel"),
    [
        (4096, E4M3, (9, 0), "sm90_windowed_ragged_e4m3_d128"),
        (4096, torch.bfloat16, (9, 0), "sm90_windowed_ragged_float16_on_e4m3_d128"),
        (1, torch.bfloat16, (9, 0), "float16_on_e4m3_d128_v128_16x64_for_90a"),
        (4096, E4M3, (8, 9), "float16_on_e4m3_d128_v128_16x64_for_80"),
    ],
)
def test_explain_names_the_kernel(lib, queries, q_dtype, capability, kernel):
    q, k, v = make_qkv("meta", 2, queries, 4096, 32, 8, 128, dtype=E4M3)
    assert kernel in lib.explain(q.to(q_dtype), k, v, capability=capability).lines["kernel"]
    mask = torch.ones(4096, dtype=torch.bool, device="meta")
    assert "16 bits" in lib.explain(q.to(q_dtype), k, v, mask=mask, capability=capability).lines["copies"]
