"""`patch_sdpa`, which replaces torch's function for the whole process."""

import pytest
import torch
from oracle import relative_l2
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

THEIRS = functional.scaled_dot_product_attention


def attend(*arguments, **keywords):
    return functional.scaled_dot_product_attention(*arguments, **keywords)


def inputs(device="cpu", dtype=torch.float32, head_dim=16):
    return [torch.randn(2, 3, length, head_dim, device=device, dtype=dtype) for length in (70, 90, 90)]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_lasts_for_its_block(lib, exact_calls, fresh_compiler, device, compiled):
    q, k, v = inputs(device)
    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    expected = run(q, k, v, is_causal=True)
    with lib.patch_sdpa():
        assert relative_l2(run(query=q, key=k, value=v, is_causal=True), expected) < 1e-5
    assert torch.equal(run(q, k, v, is_causal=True), expected)
    assert len(exact_calls) == 1
    assert functional.scaled_dot_product_attention is THEIRS


def test_the_latest_patch_counts_and_any_can_be_removed_first(lib, exact_calls, sage_calls):
    qkv = inputs(dtype=torch.bfloat16)
    first, second = lib.patch_sdpa(), lib.patch_sdpa(quantized=True)
    first.remove()
    first.remove()
    found = attend(*qkv)
    second.remove()
    assert functional.scaled_dot_product_attention is THEIRS
    assert (sage_calls, exact_calls) == ([True], [])
    assert torch.equal(found, lib.sageattn(*qkv))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantized", [False, True])
def test_leaves_to_torch_what_has_no_kernel(lib, exact_calls, quantized):
    nested = torch.nested.nested_tensor([torch.randn(2, 3, 8), torch.randn(2, 5, 8)])
    wide, doubles = inputs(head_dim=1288), inputs(dtype=torch.float64)
    cases = [wide, doubles, [*doubles, causal_lower_right(70, 90)], [nested] * 3]
    expected = [attend(*case) for case in cases]
    with lib.patch_sdpa(quantized):
        for case, wanted in zip(cases, expected, strict=True):
            assert all(map(torch.equal, attend(*case).unbind(), wanted.unbind()))
        assert attend(*inputs("meta")).is_meta
    assert not exact_calls


@pytest.mark.parametrize(("capability", "supported"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_leaves_older_gpus_to_torch(internal, monkeypatch, make_gpu, capability, supported):
    patch = internal("integrations.patch")
    monkeypatch.setattr(patch, "gpu_of", {torch.device("cuda", 1): make_gpu(capability)}.get)
    assert patch._is_supported(1) is supported


def test_quantized_leaves_gradients_dropout_and_float32_exact(lib, exact_calls, sage_calls):
    q, k, v = inputs(dtype=torch.bfloat16)
    with lib.patch_sdpa(quantized=True):
        attend(*inputs())
        attend(q, k, v, dropout_p=0.5)
        attend(q[0], k, v)
        attend(q.requires_grad_(), k, v).sum().backward()
    assert (len(exact_calls), sage_calls) == (4, [])
    assert q.grad.any()


def test_a_switched_model_keeps_its_own_choice(lib, exact_calls, sage_calls):
    model = lib.use_attention(torch.nn.TransformerEncoderLayer(16, 2).bfloat16().eval())
    with lib.patch_sdpa(quantized=True), torch.no_grad():
        model(torch.randn(70, 16).bfloat16())
    assert (len(exact_calls), sage_calls) == (1, [])


def test_bad_input_patches_nothing(lib):
    with pytest.raises(TypeError, match="quantized is 'yes'"):
        lib.patch_sdpa("yes")
    assert functional.scaled_dot_product_attention is THEIRS
