"""Tensors whose memory is not their value."""

import pytest
import torch
from oracle import assert_close_to, make_qkv, plain_attention, randn, relative_l2
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils._pytree import tree_map_only

each_bias = pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")


def heads_first(tensors):
    return [x.transpose(1, 2) for x in tensors]


def assert_right(out, inputs, **options):
    exact, plain = (plain_attention(*x, **options)[0] for x in ([x.double() for x in inputs], inputs))
    assert_close_to(out.as_subclass(torch.Tensor), exact, plain)


@each_bias
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(8, 12), (150, 70), (40, 40), (1, 300)])
def test_a_causal_bias_means_what_it_does_in_torch(lib, device, bias, queries, keys, causal):
    inputs, mask = make_qkv(device, 2, queries, keys, 2, 2), bias(queries, keys)
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(
        (keys - queries) * (bias is causal_lower_right)
    )
    assert_right(lib.attention(*inputs, mask=mask, causal=causal), inputs, mask=seen, causal=causal)

    seen = seen.tril() if causal else seen
    out = lib.scaled_dot_product_attention(*heads_first(inputs), mask, is_causal=causal)
    assert type(out) is torch.Tensor
    assert_right(out.transpose(1, 2), inputs, mask=seen)
    out = lib.sageattn(*inputs, "NHD", causal, attn_mask=mask)
    if device == "cpu" and seen.all():
        # The bias hides nothing, so the call is quantized like one without it.
        assert torch.equal(out, lib.sageattn(*inputs, "NHD"))
    else:
        assert relative_l2(out, plain_attention(*(x.double() for x in inputs), mask=seen)[0]) < 0.04


@each_bias
def test_a_causal_bias_compiles_and_has_gradients(lib, device, fresh_compiler, bias):
    inputs, mask = (
        [x.requires_grad_() for x in heads_first(make_qkv(device, 2, 8, 12, 2, 2, dtype=torch.float32))],
        bias(8, 12),
    )
    compiled = torch.compile(lib.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    found, expected = (torch.autograd.grad(f(*inputs, mask).square().sum(), inputs) for f in (compiled, torch_sdpa))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@each_bias
def test_a_causal_bias_anywhere_else_is_refused(lib, bias):
    inputs = make_qkv("cpu", 2, 8, 12, 2, 2, dtype=torch.float32)
    with pytest.raises(ValueError, match="mask is for 8 queries and 13 keys; there are 8 and 12"):
        lib.attention(*inputs, mask=bias(8, 13))
    for call in (
        lambda: lib.attention(*inputs, sinks=bias(8, 12)),
        lambda: lib.flash_attn_func(*inputs, alibi_slopes=bias(8, 12)),
        lambda: lib.scaled_dot_product_attention(bias(8, 12), *inputs[1:]),
        lambda: lib.ops.attention(*inputs, mask=bias(8, 12)),
        lambda: lib.ops.attention_into(torch.empty_like(inputs[0]), *inputs, mask=bias(8, 12)),
    ):
        with pytest.raises(TypeError, match="is a CausalBias"):
            call()


class Negated(torch.Tensor):
    """Like `CausalBias`, it has its meaning only in torch's attention."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch_sdpa:
            args, kwargs = tree_map_only(cls, lambda x: -x.as_subclass(torch.Tensor), (args, kwargs or {}))
            return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)


class Passing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


class Bare(torch.Tensor):
    pass


class Doubled(torch.Tensor):
    """It has no memory at all."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, half):
        made = torch.Tensor._make_wrapper_subclass(cls, half.shape, half.stride(), dtype=half.dtype, device=half.device)
        made.half_value = half
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: 2 * x.half_value, (args, kwargs or {}))
        return func(*args, **kwargs)


SAME_VALUE = {
    "negated": lambda x: (-x).as_subclass(Negated),
    "passing": lambda x: x.as_subclass(Passing),
    "bare": lambda x: x.as_subclass(Bare),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "wrapper": lambda x: Doubled(x / 2),
    "negative view": lambda x: (-x)._neg_view(),
}


@pytest.mark.parametrize("kind", SAME_VALUE)
@pytest.mark.parametrize("place", range(4), ids=["query", "key", "value", "mask"])
def test_a_subclass_gives_its_value_or_an_error(lib, exact_calls, device, place, kind):
    inputs, mask = make_qkv(device, heads=2), randn(device, 70, 150)
    given = [*heads_first(inputs), mask]
    given[place] = SAME_VALUE[kind](given[place])
    assert_right(lib.scaled_dot_product_attention(*given).transpose(1, 2), inputs, mask=mask)
    assert exact_calls
    if place < 3 and kind == "negated":
        return
    given = [*inputs, mask]
    given[place] = SAME_VALUE[kind](given[place])
    for call in (
        lambda: lib.attention(*given[:3], mask=given[3]),
        lambda: lib.sageattn(*given[:3], "NHD", attn_mask=given[3]),
    ):
        if place == 3 and kind in ("negated", "passing"):
            with pytest.raises(TypeError, match="whose memory may not be its value"):
                call()
        else:
            assert_right(call(), inputs, mask=mask)
    if place < 3:
        assert_right(lib.attention(*given[:3]), inputs)
        assert_right(lib.flash_attn_with_kvcache(*given[:3]), inputs)


def test_a_subclass_meets_the_drop_in_in_torch_s_place(lib, exact_calls, monkeypatch):
    inputs = make_qkv("cpu", heads=2)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lib.scaled_dot_product_attention)
    out = torch.nn.functional.scaled_dot_product_attention(*(x.as_subclass(Passing) for x in heads_first(inputs)))
    assert type(out) is Passing
    assert_right(out.transpose(1, 2), inputs)
    assert len(exact_calls) == 1


@pytest.mark.parametrize("kind", ["passing", "bare", "parameter"])
def test_a_subclass_compiles(lib, fresh_compiler, kind):
    inputs = make_qkv("cpu", heads=2)
    compiled = torch.compile(lib.scaled_dot_product_attention, fullgraph=True, backend="eager")
    assert_right(compiled(*map(SAME_VALUE[kind], heads_first(inputs))).transpose(1, 2), inputs)
