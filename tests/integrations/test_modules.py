"""`use_attention` and `use_sageattn` on modules that call torch's attention themselves."""

import copy
import functools
import gc
import inspect
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import relative_l2
from torch import nn
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention as renamed
from torch.utils.checkpoint import checkpoint

FLOAT32_ERROR = 1e-5


def helper(*arguments, **keywords):
    return renamed(*arguments, **keywords)


BACK_ENDS = {"plain": helper}
WAYS = {
    "by name": lambda *x, **y: functional.scaled_dot_product_attention(*x, **y),
    "the function itself": renamed,
    "a helper": helper,
    "a table": lambda *x, **y: BACK_ENDS["plain"](*x, **y),
    "a partial": functools.partial(helper, scale=0.3),
    "unreadable": lambda *x, **y: vars(functional)["scaled_dot" + "_product_attention".lower()](*x, **y),
}


class Layer(nn.Module):
    def __init__(self, function=helper, dropout=0.0):
        super().__init__()
        self.qkv, self.function, self.dropout = nn.Linear(32, 96), function, dropout

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.function(q, k, v, mask, dropout_p=self.dropout).transpose(1, 2).flatten(2)


class Stack(nn.Module):
    def __init__(self, *arguments, reentrant=None):
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList(Layer(*arguments) for _ in range(2)), reentrant

    def forward(self, x, mask=None):
        for layer in self.layers:
            x = layer(x, mask) if self.reentrant is None else checkpoint(layer, x, mask, use_reentrant=self.reentrant)
        return x


def gradients(model, x, *others):
    torch.manual_seed(1)
    model.zero_grad()
    out = model(x.requires_grad_(), *others)
    out.square().sum().backward()
    return torch.cat([out.flatten(), *(each.grad.flatten() for each in model.parameters())])


def runs_of(model, calls, x=None):
    calls.clear()
    model(torch.randn(2, 9, 32) if x is None else x)
    return len(calls)


@pytest.mark.parametrize("way", WAYS)
def test_finds_the_call_and_restores_the_model(lib, exact_calls, device, way):
    model, x = Stack(WAYS[way]).to(device), torch.randn(2, 9, 32, device=device)
    mask, before = torch.arange(9, device=device)[None] < 7, [set(vars(each)) for each in model.modules()]
    expected = gradients(model, x, mask)
    assert lib.use_attention(lib.use_sageattn(model)) is model
    assert relative_l2(gradients(model, x, mask), expected) < FLOAT32_ERROR
    assert len(exact_calls) == 2
    assert inspect.signature(model.forward) == inspect.signature(Stack().forward)
    assert runs_of(lib.restore_attention(model), exact_calls, x) == 0
    assert [set(vars(each)) for each in model.modules()] == before


def test_copies_are_switched_and_have_their_own_weights(lib, exact_calls):
    model, x = lib.use_attention(Stack()), torch.randn(2, 9, 32)
    duplicate = copy.deepcopy(model)
    duplicate.layers[1].qkv.weight.data.mul_(2)
    assert runs_of(duplicate, exact_calls) == 2
    assert relative_l2(duplicate(x), model(x)) > 0.1
    assert runs_of(lib.restore_attention(duplicate), exact_calls) == 0
    assert runs_of(model, exact_calls) == 2
    assert model.state_dict().keys() == Stack().state_dict().keys()


@pytest.mark.parametrize("switch", ["use_attention", "use_sageattn"])
@pytest.mark.parametrize(("kind", "calls"), [(Stack, 4), (Layer, 2)])
def test_replicas_of_data_parallel_have_their_own_weights(lib, exact_calls, monkeypatch, switch, kind, calls):
    """In place of copies on other GPUs, each replica gets a multiple of the weights."""
    replicating = sys.modules["torch.nn.parallel.replicate"]
    copies = lambda tensors, devices, *_, **__: [[x * (1 + device) for x in tensors] for device in devices]  # noqa: E731
    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", copies)
    model, x, found = kind(), torch.randn(2, 9, 32), []
    for change in (lib.restore_attention, getattr(lib, switch)):
        out = torch.cat([replica(x) for replica in nn.parallel.replicate(change(model), [0, 1])])
        found.append(
            torch.cat([out.flatten(), *map(torch.flatten, torch.autograd.grad(out.sum(), model.parameters()))])
        )
    assert relative_l2(*found) < FLOAT32_ERROR
    assert len(exact_calls) == calls


@pytest.mark.parametrize("compiled", [False, True])
def test_a_class_that_is_swapped_later_counts(lib, exact_calls, fresh_compiler, compiled):
    """Token merging patches its models so."""

    class Doubled(Layer):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = lib.use_attention(Layer()), torch.randn(2, 9, 32)
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    before, model.__class__ = run(x), Doubled
    assert torch.equal(run(x), 2 * before)
    assert len(exact_calls) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_passes_the_tracer_s_check_and_trains(lib):
    model, x = lib.use_attention(Stack()), torch.randn(2, 9, 32)
    assert relative_l2(gradients(torch.jit.trace(model, x), x), gradients(model, x)) < FLOAT32_ERROR


def test_a_switched_model_can_be_freed(lib):
    model = Layer()
    model.function = lambda *x, model=model, **y: helper(*x, **y)
    reference = weakref.ref(lib.use_attention(model))
    del model
    gc.collect()
    assert reference() is None


def test_a_pickle_holds_nothing_of_ours(lib, exact_calls):
    stored = pickle.dumps(lib.use_attention(Stack()))
    assert lib.__name__.encode() not in stored
    assert runs_of(model := pickle.loads(stored), exact_calls) == 0
    assert runs_of(lib.use_attention(model), exact_calls) == 2


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_other_models_stay_as_they_are_in_another_thread_and_after_a_failure(lib, exact_calls, failure):
    def fail(*_):
        with ThreadPoolExecutor() as pool:
            assert pool.submit(runs_of, Stack(), exact_calls).result() == 0
        raise failure

    model = lib.use_attention(Stack())
    model.layers[0].qkv.register_forward_hook(fail)
    with pytest.raises(failure):
        model(torch.randn(2, 9, 32))
    assert runs_of(Stack(), exact_calls) == 0
    assert functional.scaled_dot_product_attention is renamed


def test_a_wrapper_of_ours_stays_when_the_model_is_restored(lib, exact_calls):
    layer = lib.use_attention(Layer())
    layer.forward = outer = functools.partial(layer.forward, mask=None)
    assert runs_of(layer, exact_calls) == 1
    assert runs_of(lib.restore_attention(layer), exact_calls) == 0
    assert runs_of(lib.use_attention(layer), exact_calls) == 1
    assert lib.restore_attention(layer).forward is outer


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("switch", ["use_attention", "use_sageattn"])
def test_a_checkpoint_runs_ours_again(lib, exact_calls, device, reentrant, switch):
    model = getattr(lib, switch)(Stack(helper, 0.3 * (switch == "use_attention")).to(device, torch.bfloat16))
    x = torch.randn(2, 9, 32, device=device).bfloat16()
    expected, model.reentrant = gradients(model, x), reentrant
    assert torch.equal(gradients(model, x), expected)
    assert len(exact_calls) == 6


def test_a_checkpoint_that_would_run_torch_s_dropout_is_refused(lib):
    def inside(*inputs, dropout_p):
        return checkpoint(functools.partial(renamed, dropout_p=dropout_p), *inputs, use_reentrant=True)

    with pytest.raises(NotImplementedError, match="a reentrant checkpoint holds attention with dropout"):
        lib.use_attention(Layer(inside, 0.5))(torch.randn(2, 9, 32))


@pytest.mark.parametrize("reentrant", [None, False], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiles_whole_and_apart_from_other_models(lib, exact_calls, fresh_compiler, device, reentrant, dynamic):
    model, x = Stack(reentrant=reentrant).to(device), torch.randn(2, 9, 32, device=device)
    other = copy.deepcopy(model)
    for each in (model, other):
        each.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    expected = gradients(model, x)
    lib.use_attention(model)
    assert relative_l2(gradients(model, x), expected) < FLOAT32_ERROR
    assert [runs_of(each, exact_calls, x) for each in (model, other)] == [2, 0]
    assert runs_of(lib.restore_attention(model), exact_calls, x) == 0


def test_repeated_blocks_share_one_graph(lib, exact_calls, fresh_compiler):
    model, graphs = lib.use_attention(nn.Sequential(*(Stack() for _ in range(3)))), []

    def backend(graph, _):
        return graphs.append(graph) or graph

    x = torch.randn(2, 9, 32)
    with torch.no_grad():
        expected = model(x)
        for block in model:
            block.compile(fullgraph=True, backend=backend)
        assert torch.equal(model(x), expected)
    assert (len(exact_calls), len(graphs)) == (12, 1)


def test_switches_a_model_that_is_already_wrapped_by_the_compiler(lib, exact_calls, fresh_compiler):
    model = torch.compile(Stack(), fullgraph=True, backend="aot_eager")
    assert runs_of(lib.use_attention(model), exact_calls) == 2
    assert runs_of(lib.restore_attention(model), exact_calls) == 0


@pytest.mark.parametrize("strict", [False, True])
def test_exports(lib, exact_calls, fresh_compiler, strict):
    exported = torch.export.export(lib.use_attention(Stack()), (torch.randn(2, 9, 32),), strict=strict)
    assert runs_of(exported.module(), exact_calls) == 2


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_model_that_never_attends_raises_in_its_first_pass(lib, fresh_compiler, compiled):
    model = lib.use_attention(Stack(lambda q, *_, **__: q))
    with pytest.raises(RuntimeError, match="Stack, whose forward pass never called torch's scaled_dot_product"):
        (torch.compile(model, backend="eager") if compiled else model)(torch.randn(2, 9, 32))
    assert lib.restore_attention(model)(torch.randn(2, 9, 32)).shape == (2, 9, 32)


def test_a_part_may_be_switched_again(lib, sage_calls):
    model = lib.use_attention(Stack().bfloat16())
    lib.use_sageattn(model.layers)
    with torch.no_grad():
        assert runs_of(model, sage_calls, torch.randn(2, 9, 32).bfloat16()) == 2


def test_float64_is_refused_and_not_left_to_torch(lib):
    with pytest.raises(TypeError, match="query is float64"):
        lib.use_attention(Stack().double())(torch.randn(2, 9, 32).double())


@pytest.mark.parametrize("autocast", [False, True])
def test_quantizes_only_inference_in_16_bits(lib, sage_calls, autocast):
    model, x = Stack(), torch.randn(2, 70, 32)
    expected = model(x)
    with torch.no_grad():
        assert relative_l2(lib.use_sageattn(model)(x), expected) < FLOAT32_ERROR
    model, x = (model, x) if autocast else (model.bfloat16(), x.bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        assert model(x).requires_grad
        assert not sage_calls
        with torch.inference_mode():
            assert relative_l2(model(x).float(), expected) < 0.04
    assert sage_calls == [True, True]


class Flex(Layer):
    def __init__(self):
        super().__init__(lambda *x, dropout_p: flex.flex_attention(*x[:3], block_mask=x[3]))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@torch.no_grad()
def test_serves_flex_attention_for_this_model_alone(lib, exact_calls, sage_calls, fresh_compiler, compiled):
    model, x = Flex(), torch.randn(2, 200, 32)
    other, mask = copy.deepcopy(model), flex.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 200, 200, "cpu")
    lib.use_attention(model)
    run = torch.compile(model, backend="aot_eager") if compiled else model
    expected = other(x, mask)
    assert not exact_calls
    assert relative_l2(run(x, mask), expected) < FLOAT32_ERROR
    assert len(exact_calls) == 1
    assert relative_l2(lib.use_sageattn(model).bfloat16()(x.bfloat16(), mask).float(), expected) < 0.06
    assert sage_calls == [True]


@pytest.mark.seeds(40)
def test_multihead_attention_matches_torch_s(lib, exact_calls, device, seed):
    draw = random.Random(seed)
    flags = {name: draw.random() < 0.5 for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    widths, batch = draw.choice([(24, 24), (24, 24), (10, 14)]), draw.choice([(), (1,), (3,)])
    model = nn.MultiheadAttention(24, 3, kdim=widths[0], vdim=widths[1], device=device, **flags).train(seed % 2 == 0)
    keys = draw.choice([5, 11])

    def rows(length, width):
        shape = (*batch, length) if flags["batch_first"] else (length, *batch)
        return torch.randn(*shape, width, device=device)

    def mask(*shape):
        hidden = (torch.rand(shape, device=device) < 0.3).index_fill(-1, torch.tensor(0, device=device), False)
        return hidden if seed % 3 else torch.randn(shape, device=device).masked_fill(hidden, -torch.inf)

    query = rows(5, 24)
    key, value = (query, query) if (keys, widths[0]) == (5, 24) else (rows(keys, width) for width in widths)
    options = {"need_weights": False, "key_padding_mask": draw.choice([None, mask(*batch, keys)])}
    options["attn_mask"] = draw.choice([None, mask(5, keys), mask(3 * (batch or (1,))[0], 5, keys)])
    if draw.random() < 0.3:
        options |= {"attn_mask": torch.ones(5, keys, dtype=torch.bool, device=device).triu(1), "is_causal": True}

    def results():
        out, weights = model(query, key, value, **options)
        assert weights is None
        return out, torch.cat([x.flatten() for x in torch.autograd.grad(out.square().sum(), model.parameters())])

    expected = results()
    lib.use_attention(model)
    for found, wanted in zip(results(), expected, strict=True):
        assert found.stride() == wanted.stride()
        assert relative_l2(found, wanted) < FLOAT32_ERROR
    assert len(exact_calls) == 1


def test_multihead_attention_refuses_weights_and_bad_masks(lib):
    model, x = lib.use_attention(nn.MultiheadAttention(8, 2)), torch.randn(5, 3, 8)
    with pytest.raises(NotImplementedError, match="pass need_weights=False"):
        model(x, x, x)
    with pytest.raises(ValueError, match=r"key_padding_mask has shape \(5, 3\); it must be \(3, 5\)"):
        model(x, x, x, torch.zeros(5, 3), need_weights=False)
    with pytest.raises(ValueError, match="is_causal is True, but attn_mask is None"):
        model(x, x, x, need_weights=False, is_causal=True)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_torch_s_transformer_leaves_its_fast_path(lib, exact_calls, fresh_compiler, device, compiled):
    model = nn.Transformer(32, 2, 2, 1, 16, batch_first=True, device=device).eval()
    source, target = torch.randn(2, 9, 32, device=device), torch.randn(2, 4, 32, device=device)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [5]], device=device)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = torch.ones(4, 4, dtype=torch.bool, device=device).triu(2)
    masks["tgt_is_causal"] = False
    expected = model(source, target, **masks)
    lib.use_attention(model)
    with torch.no_grad():
        found = (torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(source, target, **masks)
    assert relative_l2(found, expected) < FLOAT32_ERROR
    assert len(exact_calls) == 4
