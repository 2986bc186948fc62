"""A call's route must not show: through its op or not, planned anew or found in the cache."""

import gc
import random
import weakref
from functools import partial

import pytest
import torch
from oracle import assert_matches, in_random_layout, make_qkv, poisoned_memory, randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class Watcher(TorchDispatchMode):
    """Sends calls through their ops, and notes the names of ours."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "aten":
            self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def both_passes(function, inputs, grad):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return function(*inputs), out, *torch.autograd.grad(out, leaves, grad)


@pytest.mark.edge
@pytest.mark.seeds(30)
def test_a_direct_call_gives_the_op_s_bits_and_strides(lib, device, seed):
    rng = random.Random(seed)
    sizes = [rng.choice(x) for x in ([1, 2], [0, 1, 70, 300], [90, 300], [4], [1, 2, 4], [64, 128, 40], [64, 24])]
    inputs = make_qkv(device, *sizes, rng.choice([torch.bfloat16, torch.half, torch.float]))
    inputs = [in_random_layout(rng, x) if rng.random() < 0.2 else x for x in inputs]
    causal, scale = rng.choice([False, True]), rng.choice([None, 0.3])
    function = partial(lib.attention, causal=causal, scale=scale)
    if seed % 3 == 1:
        function = partial(lib.flash_attn_func, causal=causal, softmax_scale=scale)
    if seed % 3 == 2:
        inputs = [x.transpose(1, 2).contiguous() if rng.random() < 0.5 else x.transpose(1, 2) for x in inputs]
        function = partial(lib.scaled_dot_product_attention, is_causal=causal, scale=scale, enable_gqa=True)
    grad = torch.randn_like(function(*inputs))
    grad = rng.choice([grad, grad.contiguous(), in_random_layout(rng, grad)])
    with poisoned_memory():
        direct = both_passes(function, inputs, grad)
        with Watcher() as watcher:
            observed = both_passes(function, inputs, grad)
    assert watcher.names == ["attention", "attention", "attention_backward"]
    assert all(map(torch.equal, direct, observed))
    assert [x.stride() for x in direct] == [x.stride() for x in observed]


def test_neither_pass_needs_an_op_even_under_a_profiler(lib, patch_plans, device):
    inputs = make_qkv(device, 2, 70, 70, 4, 4, 64)
    patch_plans("dispatch.exact", "attention_op", None)
    patch_plans("dispatch.backward", "attention_backward_op", None)
    for function in (lib.attention, lib.flash_attn_func, lib.scaled_dot_product_attention):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
            both_passes(function, inputs, torch.randn_like(inputs[0]))
        names = [event.name.partition("::")[2] for event in profile.events() if event.name.startswith("_attention")]
        assert names == [function.__name__, function.__name__, "backward"]


@pytest.mark.parametrize(
    "unpack",
    [lambda x: x.mT.contiguous().mT, lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)],
    ids=["transposed", "misaligned"],
)
def test_saved_tensors_may_come_back_in_another_layout(lib, device, unpack):
    inputs = make_qkv(device, 2, 70, 70, 4, 4, 64)
    run = partial(both_passes, lib.attention, inputs, torch.randn_like(inputs[0]))
    expected = run()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), unpack):
        assert all(map(torch.equal, run(), expected))


@pytest.mark.parametrize("name", ["attention", "flash_attn_func", "scaled_dot_product_attention"])
def test_a_checkpoint_may_be_recomputed_through_the_op(lib, device, name):
    """With as many heads as rows, only the values would show a transposed tensor."""
    leaves, function = [x.requires_grad_() for x in make_qkv(device, 1, 16, 16, 16, 16)], getattr(lib, name)
    grad, out = torch.randn_like(leaves[0]), checkpoint(function, *leaves, use_reentrant=False)
    with Watcher() as watcher:
        found = torch.autograd.grad(out, leaves, grad)
    assert watcher.names == ["attention", "attention_backward"]
    assert all(map(torch.equal, found, torch.autograd.grad(function(*leaves), leaves, grad)))


@pytest.mark.parametrize("given", [torch.bfloat16, torch.half, torch.float])
def test_autocast_still_casts(lib, device, given):
    inputs = make_qkv(device, dtype=given)
    lib.attention(*inputs)
    with torch.autocast(device, torch.bfloat16):
        out = lib.attention(*inputs)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, lib.attention(*(x.bfloat16() for x in inputs)))


def test_a_known_call_is_not_built_again_in_either_pass(lib, internal, patch_plans, monkeypatch, device):
    patch_plans("runtime.execute", "MAX_PROGRAMS", 9)
    options = {"mask": randn(device, 70, 150), "sinks": randn(device, 4), "window": (30, 5)}
    function = partial(lib.attention, **options)
    first, second = (make_qkv(device) for _ in range(2))
    with Watcher():
        expected = both_passes(function, second, first[0])
    both_passes(function, first, second[0])
    monkeypatch.setattr(internal("api.exact"), "_call", None)
    monkeypatch.setattr(internal("dispatch.exact"), "_backward_call", None)
    assert all(map(torch.equal, both_passes(function, second, first[0]), expected))


def test_a_call_that_repeats_a_tensor_is_not_taken_for_one_that_does_not(lib, device):
    q, k, v = make_qkv(device, 1, 70, 70, 2, 2)
    for inputs in ((q, q, q), (q, k, k), (q, k, v), (q, k, q), (v, v, v)):
        assert_matches(lib.attention(*inputs), None, *inputs)
    x, leaves = q.clone().requires_grad_(), [q.clone().requires_grad_() for _ in "qkv"]
    expected = sum(torch.autograd.grad(lib.attention(*leaves), leaves, v))
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(lib.attention(x, x, x), x, v)[0], expected, rtol=0.02, atol=0.02)


def test_a_known_call_still_reads_an_option_from_its_tensor(lib):
    inputs, number = make_qkv("cpu"), torch.tensor(0.1)
    for value in (0.1, 0.3):
        number.fill_(value)
        assert torch.equal(lib.attention(*inputs, number), lib.attention(*inputs, number.item()))
        assert torch.equal(
            lib.attention(*inputs, number, mask=number), lib.attention(*inputs, number.item(), mask=number)
        )


def test_a_known_call_gets_the_gradients_that_it_now_needs(lib, device):
    tensors = (*make_qkv(device), randn(device, 70, 150), randn(device, 4))
    for wanted in ((), (0,), (3,), (4, 1), (), (3,)):
        q, k, v, mask, sinks = leaves = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(tensors)]
        out = lib.attention(q, k, v, mask=mask, sinks=sinks)
        assert out.requires_grad == bool(wanted)
        if wanted:
            out.square().sum().backward()
        assert [x.grad is not None and bool(x.grad.any()) for x in leaves] == [i in wanted for i in range(5)]


@pytest.mark.gpu
def test_results_are_ordinary_tensors(lib):
    q, k, v = make_qkv("cuda")
    with torch.inference_mode():
        assert lib.attention(q, k, v).is_inference()
    out, expected = lib.attention(q, k, v), lib.attention(q, k, v) * 2
    assert (out.is_inference(), out._version, out.device) == (False, 0, q.device)
    assert torch.equal(out.mul_(2), expected)
    assert out._version == 1


def test_known_layouts_do_not_excuse_bad_arguments(lib, device):
    q, k, v = make_qkv(device, 1, 8, 8, 4, 2, 64)
    lib.attention(q, k, v, 1.0, causal=True)
    for arguments, options, error in (
        ((q, k, v, True), {"causal": True}, TypeError),
        ((q, k, v, 1.0), {"causal": 1.0}, TypeError),
        ((q, k.to("cpu" if q.is_cuda else "meta"), v, 1.0), {"causal": True}, ValueError),
        ((q, k, v.to_sparse(), 1.0), {"causal": True}, TypeError),
    ):
        with pytest.raises(error, match="it must be"):
            lib.attention(*arguments, **options)
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    lib.scaled_dot_product_attention(*heads_first, enable_gqa=True)
    with pytest.raises(ValueError, match="must broadcast"):
        lib.scaled_dot_product_attention(*heads_first)


@pytest.mark.parametrize("place", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_program_is_not_reused_once_its_tensors_overlap(lib, request, place):
    if place == "emulated":
        request.getfixturevalue("emulated")
    q, k, v = make_qkv("cpu" if place == "emulated" else place, 1, 2000, 2000, 1, 1)
    for shares in (False, True, False):
        own = v.clone()
        out = lib.attention(q, k, own, causal=True, out=own if shares else torch.empty_like(v))
        assert_matches(out, None, q, k, v, causal=True)


def test_all_launches_of_a_call_cross_into_the_extension_once(lib, emulated, emulator, monkeypatch):
    crossings, run = [], emulator.run
    monkeypatch.setattr(emulator, "run", lambda *arguments: crossings.append(1) or run(*arguments))
    (q, k, v), caches = (
        make_qkv("cpu", 9, 1, 1, 8, 2),
        [randn("cpu", 9, 1024, 2, 64, dtype=torch.bfloat16) for _ in "kv"],
    )
    lib.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=torch.arange(9, dtype=torch.int32) * 100)
    assert [name.partition("_")[0] for name in emulated] == ["append", "schedule", "sm80", "merge"]
    assert len(crossings) == 1


def test_the_cache_is_bounded_and_its_programs_need_no_garbage_collector(lib, internal, patch_plans):
    patch_plans("runtime.execute", "MAX_PROGRAMS", 5)
    q, k, v = make_qkv("cpu", 1, 1, 40)
    programs = internal("runtime.execute").programs
    gc.disable()
    try:
        lib.attention(q, k, v)
        # A program in a cycle would outlive its place in the cache.
        step = weakref.ref(next(iter(programs.values())).steps[0])
        for length in range(1, 40):
            lib.attention(q, k[:, :length], v[:, :length])
        assert step() is None
    finally:
        gc.enable()
    assert len(programs) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": None}, "lacks the argument bytes"),
        ({"address": None, "bytes": 4, "value": 1}, "got an unknown argument"),
        ({"address": "here", "bytes": 4}, "unfit value for address"),
        ({"address": None, "bytes": 2**70}, "unfit value for bytes"),
        ([0, 4], "needs a dict"),
    ],
)
def test_a_kernel_s_arguments_go_by_name(internal, arguments, message):
    extension = internal("runtime.device").extension
    if extension is None:
        pytest.skip("the CPU variant has no kernels")
    pack = partial(extension.pack, extension.find_kernel("memset"))
    assert pack({"bytes": 4, "address": 8}) == pack({"address": 8, "bytes": 4}) != pack({"address": 4, "bytes": 8})
    with pytest.raises(TypeError, match=f"memset .*{message}"):
        pack(arguments)
