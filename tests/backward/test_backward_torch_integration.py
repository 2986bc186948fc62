"""The backward pass as a citizen of PyTorch: ops, the compiler, and bad input."""

from functools import partial

import pytest
import torch
from gradient_oracle import gradients
from oracle import make_qkv, poisoned_memory, randn
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def function_and_inputs(lib, kind, device, length):
    q, k, v = make_qkv(device, 2, length, length + 7, value_dim=40)
    if kind == "dense":
        inputs = (q, k, v, randn(device, 2, 4, length, length + 7), randn(device, 4, dtype=torch.float32))
        return lambda q, k, v, mask, sinks: lib.attention(q, k, v, mask=mask, sinks=sinks, return_lse=True), inputs
    offsets = torch.tensor([0, 9, 20], dtype=torch.int32, device=device)

    def varlen(q, k, v):
        return lib.flash_attn_varlen_func(q, k, v, offsets, offsets, 11, 11, causal=True, return_attn_probs=True)[:2]

    return varlen, [x[0] for x in (q, k, v)]


each_kind = pytest.mark.parametrize("kind", ["dense", "varlen"])


@each_kind
def test_one_graph_serves_all_lengths(lib, device, kind):
    function, _ = function_and_inputs(lib, kind, device, 30)
    compiled = torch.compile(
        function, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for index, length in enumerate((130, 200)):
        inputs = function_and_inputs(lib, kind, device, length)[1]
        grads = [torch.randn_like(x) for x in function(*inputs)]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert all(map(torch.equal, gradients(compiled, inputs, grads), gradients(function, inputs, grads)))


@each_kind
def test_opcheck(lib, device, kind):
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "attention" in op._opname:
                calls.append((op, args))
            return op(*args, **kwargs)

    function, inputs = function_and_inputs(lib, kind, device, 20)
    grads = [torch.randn_like(x) for x in function(*inputs)]
    with Recorder():
        gradients(function, inputs, grads)
    (forward, given), (backward, arguments) = calls
    torch.library.opcheck(forward, given)
    torch.library.opcheck(backward, tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments))


@each_kind
def test_eager_gradients_are_the_op_s(lib, device, kind):
    """A mode sends both passes through the dispatcher."""
    function, inputs = function_and_inputs(lib, kind, device, 20)
    grads = [torch.randn_like(x) for x in function(*inputs)]
    with FlopCounterMode(display=False) as counter:
        observed = gradients(function, inputs, grads)
    assert any(op.__name__.endswith("attention_backward") for op in counter.get_flop_counts()["Global"])
    assert all(map(torch.equal, gradients(function, inputs, grads), observed))


@pytest.mark.parametrize("name", ["attention", "flash_attn_func"])
def test_a_gradient_whose_zeros_or_sign_are_a_flag(flash, name):
    inputs = make_qkv(flash.device)
    grad = torch.randn_like(inputs[0])

    def given(grad):
        return gradients(lambda *qkv: [getattr(flash.lib, name)(*qkv, strategy=flash.strategy)], inputs, [grad])

    assert all(map(torch.equal, given(torch._neg_view(grad)), given(-grad)))
    assert not any(x.any() for x in given(torch._efficientzerotensor(grad.shape, dtype=grad.dtype, device=grad.device)))


def test_the_op_has_gradients_without_its_lse(lib, device):
    inputs = make_qkv(device)
    grads = [torch.randn_like(inputs[0])]
    direct, public = lib.ops.attention, partial(lib.attention, return_lse=True)
    assert all(map(torch.equal, gradients(direct, inputs, grads), gradients(public, inputs, grads)))


def test_deterministic_mode_orders_a_broadcast_bias_s_sum(lib, device):
    inputs = (*make_qkv(device, 16, 200, 200), randn(device, 200, dtype=torch.float32))
    grads = [torch.randn_like(inputs[0])]
    with poisoned_memory():
        runs = [gradients(lambda q, k, v, bias: [lib.attention(q, k, v, mask=bias)], inputs, grads) for _ in range(2)]
    assert all(map(torch.equal, *runs))


def test_second_gradients_are_refused(lib, device):
    q, k, v = make_qkv(device)
    (grad,) = torch.autograd.grad(lib.attention(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="attention_backward has no backward"):
        grad.sum().backward()


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda x: x[:, 1:], ValueError, "grad_out has shape"),
        (2, lambda x: x.float(), TypeError, "out is float32"),
        (3, lambda x: x.mT, ValueError, "lse has shape"),
        (4, lambda x: True, ValueError, "needs a floating mask"),
    ],
)
def test_the_op_checks_its_arguments(lib, device, index, change, error, message):
    inputs = make_qkv(device)
    out, lse = lib.attention(*inputs, return_lse=True)
    arguments = [out, None, out, lse, False, False, *inputs]
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=message):
        lib.ops.attention_backward(*arguments)
