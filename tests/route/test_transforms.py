"""`torch.func`'s transforms give what they give on plain attention, in one call for all samples."""

import random
from functools import partial

import pytest
import torch
from oracle import make_qkv, plain_attention, randn
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

close = partial(assert_close, rtol=2e-4, atol=2e-5)
SAMPLES = 3


def tiny(device, batch=2):
    return make_qkv(device, batch, 5, 7, 4, 2, 8, dtype=torch.float32)


@pytest.fixture(params=["attention", "flash_attn_func", "scaled_dot_product_attention", "varlen", "softmax_attention"])
def pair(request, lib):
    """One of our functions and plain attention, both on the tensors of `tiny`."""

    def varlen(q, k, v):
        offsets = (torch.arange(3, dtype=torch.int32, device=q.device) * x.shape[1] for x in (q, k))
        return lib.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, 5, 7).view(q.shape)

    def drop_in(*inputs):
        return lib.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), enable_gqa=True).transpose(1, 2)

    def plain(*inputs):
        return plain_attention(*inputs)[0]

    if request.param == "softmax_attention":
        return lambda *x: lib.softmax_attention(*(y[0, :, 0] for y in x), 8**-0.5), lambda *x: plain(*x)[0, :, 0]
    own = {"varlen": varlen, "scaled_dot_product_attention": drop_in}
    return own.get(request.param) or getattr(lib, request.param), plain


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def with_batched_gradients(function, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = function(*leaves)
    return torch.autograd.grad(out, leaves, torch.stack([out.detach(), out.detach().cos()]), is_grads_batched=True)


def with_outer_autograd(function, q, k, v):
    leaf = k.clone().requires_grad_()
    _, value = torch.func.grad_and_value(loss_of(function))(q, leaf, v)
    return torch.autograd.grad(value, leaf)


TRANSFORMS = {
    "grad": lambda f, *x: grad(loss_of(f), (0, 1, 2))(*x),
    "vjp": lambda f, *x: vjp(f, *x)[1](f(*x).cos()),
    "jacrev": lambda f, *x: jacrev(f, (0, 1, 2))(*x),
    "vmap": lambda f, q, k, v: vmap(f, (0, None, 2))(torch.stack([q, -q]), k, torch.stack([v, v.cos()], 2)),
    "vmap of grad": lambda f, q, k, v: vmap(grad(loss_of(f), (0, 1, 2)), (0, None, None))(torch.stack([q, -q]), k, v),
    "grad of vmap": lambda f, q, k, v: grad(loss_of(vmap(f, (0, None, None))), (0, 1))(torch.stack([q, -q]), k, v),
    "vmap of vmap": lambda f, q, k, v: vmap(vmap(f, (0, None, None)), (None, 0, None))(
        torch.stack([q, -q]), torch.stack([k, k.cos()]), v
    ),
    "is_grads_batched": with_batched_gradients,
    "autograd outside": with_outer_autograd,
}


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_agrees_with_plain_attention(pair, device, name):
    inputs = tiny(device)
    close(*(TRANSFORMS[name](function, *inputs) for function in pair))


@pytest.mark.parametrize("name", ["grad", "vmap", "vmap of grad"])
def test_a_transform_compiles(lib, fresh_compiler, name):
    function, inputs = partial(TRANSFORMS[name], lib.attention), tiny("cpu")
    close(torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs), function(*inputs))


@pytest.mark.seeds(24)
def test_any_tensor_may_be_batched_in_any_dimension(lib, device, exact_calls, seed):
    rng = random.Random(seed)
    tensors = dict(zip("qkv", tiny(device)))
    if rng.random() < 0.7:
        tensors["mask"] = randn(device, *rng.choice([(7,), (5, 7), (4, 1, 7), (2, 1, 5, 7), (2, 4, 5, 7)])).float()
    if rng.random() < 0.4:
        tensors["sinks"] = randn(device, 4).float()
    dims = {name: rng.choice([None, 0, rng.randint(0, x.dim())]) for name, x in tensors.items()}
    dims[rng.choice(list(dims))] = 0
    for name, dim in dims.items():
        if dim is not None:
            tensors[name] = torch.stack([torch.randn_like(tensors[name]) for _ in range(SAMPLES)], dim)

    def per_sample(function):
        def loss(x):
            out, lse = function(x["q"], x["k"], x["v"], mask=x.get("mask"), sinks=x.get("sinks"), causal=True)
            return out.sin().sum() + lse.cos().sum()

        return vmap(torch.func.grad_and_value(loss), (dims,))(tensors)

    close(per_sample(partial(lib.attention, return_lse=True)), per_sample(plain_attention))
    assert len(exact_calls) == 1


def test_per_sample_gradients_in_half_precision_are_those_of_each_sample(lib, device, dtype):
    q, k, v = (torch.stack([x, x.flip(1)]) for x in make_qkv(device, dtype=dtype))
    function = grad(loss_of(partial(lib.attention, causal=True)), (0, 1, 2))
    expected = [torch.stack(x) for x in zip(*map(function, q, k, v))]
    assert_close(list(vmap(function)(q, k, v)), expected, rtol=0.02, atol=0.02)


def test_each_sample_may_have_its_own_lengths(lib, device):
    (q, k, v), lengths = tiny(device), torch.tensor([[7, 3], [1, 6], [4, 4]], dtype=torch.int32, device=device)

    def attend(own):
        return lib.flash_attn_with_kvcache(q, k, v, cache_seqlens=own)

    close(vmap(attend)(lengths), torch.stack([attend(own) for own in lengths]))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmap_s_randomness(lib, device, randomness):
    q, k, v = tiny(device)
    attend = partial(lib.flash_attn_func, k=k, v=v, dropout_p=0.5)
    out = vmap(attend, randomness=randomness)(torch.stack([q, q]))
    assert torch.equal(out[0], out[1]) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(attend)(torch.stack([q, q]))


def test_jacrev_drops_the_weights_that_the_forward_pass_dropped(lib, device):
    q, k, v = tiny(device, 1)
    jacobian, out = jacrev(lambda x: (lib.flash_attn_func(q, k, x, 0.5),) * 2, has_aux=True)(v)
    close(torch.tensordot(jacobian, v, 4), out)


def test_gradients_that_do_not_exist_raise(lib, device):
    q, k, v = tiny(device)
    loss = loss_of(lambda x: lib.attention(x, k, v))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        grad(loss_of(grad(loss)))(q)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        jvp(loss, (q,), (q,))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        grad(loss_of(lambda x: lib.flash_attn_with_kvcache(x, k, v)))(q)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        grad(loss_of(lambda x: lib.sageattn(x, x, x)))(q.half())
