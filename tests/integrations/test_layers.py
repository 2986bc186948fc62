"""The layers, through `kernels.kernelize`."""

import kernels
import pytest
import torch
from oracle import make_qkv, relative_l2

from builder.manifest import BUILD


@kernels.use_kernel_forward_from_hub("SDPA")
class Plain(torch.nn.Module):
    def forward(self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def kernelized(name, device, mode):
    layer = kernels.LocalLayerRepository(BUILD, layer_name=name)
    with kernels.use_kernel_mapping({"SDPA": {device: layer}}, inherit_mapping=False):
        return kernels.kernelize(Plain(), mode=mode | kernels.Mode.TORCH_COMPILE, device=device, use_fallback=False)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("name", "function"), [("ScaledDotProductAttention", "scaled_dot_product_attention"), ("SageAttention", "sageattn")]
)
def test_a_layer_runs_our_function(lib, device, fresh_compiler, name, function, masked):
    inputs = [x.transpose(1, 2) for x in make_qkv(device, 2, 70, 90, 4, 2)]
    options = {"attn_mask": torch.rand(70, 90, device=device) > 0.3} if masked else {"is_causal": True}
    options |= {"scale": 0.1, "enable_gqa": True}
    layer, ours = kernelized(name, device, kernels.Mode.INFERENCE), getattr(lib, function)(*inputs, **options)
    assert torch.equal(layer(*inputs, **options), ours)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs, **options), ours)
    assert relative_l2(ours.double(), Plain()(*(x.double() for x in inputs), **options)) < 0.05


def test_only_the_exact_layer_trains(lib, device):
    inputs = [x.transpose(1, 2).requires_grad_() for x in make_qkv(device, 2, 70, 90, 2, 2)]
    layer = kernelized("ScaledDotProductAttention", device, kernels.Mode.TRAINING)
    outs = layer(*inputs), lib.scaled_dot_product_attention(*inputs)
    assert all(map(torch.equal, *(torch.autograd.grad(x.sum(), inputs) for x in outs)))
    with pytest.raises(ValueError, match="does not support"):
        kernelized("SageAttention", device, kernels.Mode.TRAINING)
