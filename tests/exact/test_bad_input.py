"""Each fault gets an error that names the argument and what it was, and leaves everything usable."""

import math

import pytest
import torch
from oracle import check, make_qkv

# Changes to a good call with Q (2, 70, 4, 64) and K, V (2, 150, 2, 64).
FAULTS = [
    (lambda q, k, v: {"Q": [1.0]}, TypeError, "Q is a list"),
    (lambda q, k, v: {"V": None}, TypeError, "V is a NoneType"),
    (lambda q, k, v: {"K": k.float().to_sparse()}, TypeError, "K is a torch.sparse_coo"),
    (lambda q, k, v: {"Q": q[0]}, ValueError, r"Q has shape \(70, 4, 64\)"),
    (lambda q, k, v: {"K": k[0, :, 0]}, ValueError, r"K has shape \(150, 64\)"),
    (lambda q, k, v: {"Q": q[0, :, 0]}, ValueError, "K has shape .* 2-D"),
    (lambda q, k, v: {"Q": q.double(), "K": k.double(), "V": v.double()}, TypeError, "Q is float64"),
    (lambda q, k, v: {"Q": q.int()}, TypeError, "Q is int32"),
    (lambda q, k, v: {"V": v.half()}, TypeError, "V is float16; it must be bfloat16"),
    (lambda q, k, v: {"K": k.to("meta")}, ValueError, "K is on meta"),
    (lambda q, k, v: {"K": k[:1]}, ValueError, "K has batch size 1; it must be 2"),
    (lambda q, k, v: {"K": k[..., :32]}, ValueError, "K has head size 32; it must be 64"),
    (lambda q, k, v: {"V": v[:1]}, ValueError, "V has batch size 1"),
    (lambda q, k, v: {"V": v[:, :9]}, ValueError, "V has length 9; it must be 150"),
    (lambda q, k, v: {"V": v[:, :, :1]}, ValueError, "V has head count 1"),
    (lambda q, k, v: {"Q": q.new_ones(2, 70, 6, 64), "K": q, "V": q}, ValueError, "4 heads; that must divide Q's 6"),
    (lambda q, k, v: {"K": k[:, :, :0], "V": v[:, :, :0]}, ValueError, "0 heads"),
    (lambda q, k, v: {"Q": q[..., :0], "K": k[..., :0]}, ValueError, "Q has head size 0"),
    (lambda q, k, v: {"V": v.new_ones(2, 150, 2, 1281)}, ValueError, "V has head size 1281; it must be 1 to 1280"),
    (lambda q, k, v: {"scale": math.nan}, ValueError, "scale is nan"),
    (lambda q, k, v: {"scale": -math.inf}, ValueError, "scale is -inf"),
    (lambda q, k, v: {"scale": 10**400}, ValueError, "scale is too large"),
    (lambda q, k, v: {"scale": True}, TypeError, "scale is True"),
    (lambda q, k, v: {"scale": q.new_ones(3)}, TypeError, "scale is a Tensor"),
    (lambda q, k, v: {"causal": "no"}, TypeError, "causal is 'no'"),
    (lambda q, k, v: {"return_lse": "no"}, TypeError, "return_lse is 'no'"),
    (lambda q, k, v: {"casual": True}, TypeError, "casual"),
    (lambda q, k, v: {"strategy": "fast"}, ValueError, "strategy is 'fast'"),
    (lambda q, k, v: {"strategy": None}, TypeError, "strategy is None"),
    (lambda q, k, v: {"window": 8}, TypeError, "window is 8"),
    (lambda q, k, v: {"window": (1.5, 0)}, TypeError, "window is"),
    (lambda q, k, v: {"window": (-2, 0)}, ValueError, r"window is \(-2, 0\)"),
    (lambda q, k, v: {"window": (2**70, 0)}, ValueError, "window is"),
    (lambda q, k, v: {"softcap": -1}, ValueError, "softcap is -1"),
    (lambda q, k, v: {"mask": q.new_ones(70, 149)}, ValueError, r"mask has shape \(70, 149\)"),
    (lambda q, k, v: {"mask": q.new_ones(1, 1, 1, 1, 150)}, ValueError, "mask has shape"),
    (lambda q, k, v: {"mask": q.new_ones(150).int()}, TypeError, "mask is int32"),
    (lambda q, k, v: {"sinks": q.new_ones(2)}, ValueError, r"sinks has shape \(2,\)"),
    (lambda q, k, v: {"sinks": q.new_ones(4).long()}, TypeError, "sinks is int64"),
    (lambda q, k, v: {"out": v.clone()}, ValueError, r"out has shape \(2, 150, 2, 64\)"),
    (lambda q, k, v: {"out": q.float()}, TypeError, "out is float32"),
    (lambda q, k, v: {"out": q[:1].clone().expand_as(q)}, ValueError, "out has strides"),
    (lambda q, k, v: {"out": q.clone().as_strided(q.shape, (8, 8, 8, 1))}, ValueError, "out has"),
    (lambda q, k, v: {"out": q.clone().requires_grad_()}, ValueError, "out requires gradients"),
]


@pytest.mark.parametrize("function", ["attention", "explain"])
@pytest.mark.parametrize(("change", "error", "message"), FAULTS, ids=[message for _, _, message in FAULTS])
def test_fault_is_named(lib, device, function, change, error, message):
    q, k, v = make_qkv(device)
    with pytest.raises(error, match=message):
        getattr(lib, function)(**{"Q": q, "K": k, "V": v, **change(q, k, v)})
    check(lib, q, k, v)


def test_a_refused_call_leaves_out_alone(lib, device):
    q, k, v = make_qkv(device)
    out = torch.ones_like(q)
    with pytest.raises(ValueError, match="scale"):
        lib.attention(q, k, v, math.nan, out=out)
    assert (out == 1).all()


def test_a_kernel_strategy_needs_a_gpu(lib):
    with pytest.raises(ValueError, match="'sm90' needs CUDA tensors, but Q is on cpu"):
        lib.attention(*make_qkv("cpu"), strategy="sm90")


@pytest.mark.gpu
def test_tensors_on_different_devices(lib):
    q, k, v = make_qkv("cuda")
    with pytest.raises(ValueError, match="V is on cpu; it must be on cuda:0"):
        lib.attention(q, k, v.cpu())


@pytest.mark.parametrize(
    ("capability", "strategy", "message"),
    [
        ((7, 5), "auto", "8.0 or later, but meta has 7.5"),
        ((8, 0), "sm90", "9.0, but meta has 8.0"),
        ((12, 0), "sm90", "9.0, but meta has 12.0"),
        ((11, 0), "auto", "8.x, 9.x, 10.x, 12.x, not 11.0"),
    ],
)
def test_a_gpu_without_a_kernel(lib, capability, strategy, message):
    with pytest.raises(RuntimeError, match=f"compute capability {message}"):
        lib.explain(*make_qkv("meta"), strategy=strategy, capability=capability)


def test_a_kernel_missing_from_the_build(internal):
    with pytest.raises(RuntimeError, match=r"no absent for compute capability 9\.0"):
        internal("runtime.device").find_kernel("absent", internal("runtime.device").HOPPER)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 2**30, 1), "Q has length"), ((1, 1, 2**30), "K has length"), ((2**29, 1, 1), "tiles")]
)
def test_sizes_past_the_limits(lib, shape, message):
    with pytest.raises(ValueError, match=f"{message}.* at most"):
        lib.explain(*make_qkv("meta", *shape))
