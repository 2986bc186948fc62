"""Options given as NumPy values, CPU tensors or symbolic sizes."""

import numpy as np
import pytest
import torch
from oracle import make_qkv


@pytest.mark.parametrize(
    ("name", "given", "plain"),
    [
        ("window_size", torch.tensor([9, 3]), (9, 3)),
        ("window_size", np.array([9, 3]), (9, 3)),
        ("window_size", (torch.tensor(9), np.int32(3)), (9, 3)),
        ("softmax_scale", torch.tensor(0.25), 0.25),
        ("softmax_scale", np.float32(0.25), 0.25),
        ("softcap", np.array(2.0), 2.0),
        ("num_splits", torch.tensor(2), 2),
        ("causal", np.bool_(True), True),
        ("causal", torch.tensor(True), True),
        ("causal", None, False),
    ],
    ids=str,
)
def test_an_option_means_its_python_value(lib, device, name, given, plain):
    inputs = make_qkv(device)
    assert torch.equal(lib.flash_attn_func(*inputs, **{name: given}), lib.flash_attn_func(*inputs, **{name: plain}))


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "sageattn"])
def test_the_other_functions_take_them_too(lib, device, name):
    function, inputs = getattr(lib, name), [x.transpose(1, 2) for x in make_qkv(device, heads=2)]
    out = function(*inputs, is_causal=np.bool_(True), scale=torch.tensor(0.25))
    assert torch.equal(out, function(*inputs, is_causal=True, scale=0.25))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": torch.tensor(0.25, requires_grad=True)}, "scale is a Tensor that requires gradients"),
        ({"scale": torch.tensor(0.25, device="meta")}, "scale is a Tensor on meta"),
        ({"scale": torch.ones(3)}, "scale is a Tensor; it must be a number"),
        ({"causal": torch.tensor(2)}, "causal is 2; it must be True or False"),
        ({"window": torch.tensor([1.5, 2])}, r"window is \[1.5, 2.0\]; it must be two integers"),
    ],
)
def test_what_would_wait_or_lose_a_gradient_is_refused(lib, options, message):
    with pytest.raises(TypeError, match=message):
        lib.attention(*make_qkv("cpu"), **options)


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "sageattn"])
def test_a_symbolic_causal_flag(lib, device, fresh_compiler, name):
    def attend(q, k, v):
        return getattr(lib, name)(q, k, v, is_causal=q.shape[2] > 8)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (20, 5, 33):
        inputs = [x.transpose(1, 2) for x in make_qkv(device, 2, length, length, 3, 3)]
        assert torch.equal(compiled(*inputs), attend(*inputs))
