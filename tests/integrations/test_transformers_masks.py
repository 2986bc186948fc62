"""Our mask and attention functions for transformers on their own, beside plain attention under eager's mask."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from gradient_oracle import assert_gradients, gradients
from oracle import assert_close_to, make_qkv, plain_attention, randn, relative_l2
from torch.utils.checkpoint import checkpoint

from builder.local import REPO_ID

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")

CREATORS = {
    "causal": masking.create_causal_mask,
    "window": masking.create_sliding_window_causal_mask,
    "chunks": masking.create_chunked_causal_mask,
    "bidirectional": masking.create_bidirectional_mask,
    "bidirectional window": masking.create_bidirectional_sliding_window_mask,
}
PADDINGS = (None, "none", "left", "right", "both", "gaps", "empty row")
HEADS = 4


@pytest.fixture
def attend(lib):
    """What transformers has registered for our name, on (B, S, H, D)."""
    config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=0, num_attention_heads=1)
    transformers.AutoModel.from_config(config, attn_implementation=REPO_ID)
    function, module = transformers.AttentionInterface()[REPO_ID], torch.nn.Module()

    def call(q, k, v, mask, **options):
        return function(module, *(x.transpose(1, 2) for x in (q, k, v)), mask, **options)[0]

    return call


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return SimpleNamespace(device="cuda" if request.param == "cuda" else "cpu", emulated=request.param == "emulated")


def configs(kind="causal", size=20):
    local = {"attention_chunk_size" if kind == "chunks" else "sliding_window": size}
    return [transformers.LlamaConfig(num_hidden_layers=1, attn_implementation=x, **local) for x in (REPO_ID, "eager")]


def padding_mask(rng, padding, batch, length, device):
    if padding is None:
        return None
    kept = torch.ones(batch, length, dtype=torch.long)
    for row in kept:
        row[: rng.randrange(length // 2 + 1) * (padding in ("left", "both"))] = 0
        row[length - rng.randrange(length // 2 + 1) * (padding in ("right", "both")) :] = 0
        row[1::3] *= padding != "gaps"
    kept[0] *= padding != "empty row"
    return kept.to(device)


def packed_positions(rng, batch, length, device):
    rows = [
        torch.cat([torch.arange(rng.choice([1, 5, 70, 150])) for _ in range(length)])[:length] for _ in range(batch)
    ]
    return torch.stack(rows).to(device)


def seen_under(eager_mask):
    return None if eager_mask is None else eager_mask == 0


def is_structure(mask):
    """Whether nothing of the size of the scores was made."""
    return mask is None or (mask.source.values is None and mask.source.pattern.dense is None)


def check(ours, inputs, place, backward=True, **options):
    plain = partial(plain_attention, **options)
    with torch.no_grad():
        out = ours(*inputs)
    assert out.is_contiguous()
    assert_close_to(out, plain(*(x.double() for x in inputs))[0], plain(*inputs)[0], place.emulated)
    if backward:
        assert_gradients(lambda *x: [ours(*x)], plain, inputs, through_lse=False)


@pytest.mark.edge
@pytest.mark.seeds(60)
def test_random_batches(attend, place, seed):
    rng, kind = random.Random(seed), list(CREATORS)[seed % len(CREATORS)]
    batch, length, padding = rng.randint(1, 3), rng.choice([1, 9, 30, 140, 270]), rng.choice((None, *PADDINGS))
    q, k, v = make_qkv(place.device, batch, length, length, HEADS, rng.choice([1, HEADS]), 32, rng.choice([32, 48]))
    kept, positions = (
        padding_mask(rng, padding, batch, length, place.device),
        packed_positions(rng, batch, length, place.device),
    )
    sinks, softcap = rng.choice([None, randn(place.device, HEADS)]), rng.choice([None, None, 2.0])
    ours, eager = configs(kind, rng.choice([1 + length // 50, 20, 100]))

    def create(config):
        return CREATORS[kind](config, q[:, :, 0], kept, None, position_ids=positions)

    def run(*inputs):
        out = attend(*inputs, mask := create(ours), s_aux=sinks, softcap=softcap)
        assert is_structure(mask)
        return out

    check(run, (q, k, v), place, mask=seen_under(create(eager)), sinks=sinks, softcap=softcap)


@pytest.mark.edge
@pytest.mark.seeds(30)
def test_random_steps_over_a_cache(attend, place, seed):
    rng, kind = random.Random(seed), ("causal", "window", "chunks")[seed % 3]
    steps, (ours, eager) = [rng.choice([1, 1, 9, 70]) for _ in range(4)], configs(kind)
    static = rng.random() < 0.6
    cache = (
        transformers.StaticCache(ours, sum(steps) + rng.choice([0, 5]))
        if static
        else transformers.DynamicCache(config=ours)
    )
    kept, done = padding_mask(rng, rng.choice(PADDINGS), 2, sum(steps), place.device), 0
    for count in steps:
        q, k, v = make_qkv(place.device, 2, count, count, HEADS, 2, 32)
        done += count
        with torch.no_grad():
            mask, expected = (
                CREATORS[kind](x, q[:, :, 0], kept if kept is None else kept[:, :done], cache) for x in (ours, eager)
            )
            k, v = (x.transpose(1, 2) for x in cache.update(k.transpose(1, 2), v.transpose(1, 2), 0))
        own = partial(attend, mask=mask, scaling=rng.choice([None, 32**-0.5]))
        check(own, (q, k, v), place, backward=done == sum(steps), mask=seen_under(expected))
        assert is_structure(mask) or (kind == "chunks" and done > count > 1)
        assert torch.equal(mask + 0, expected)


@pytest.mark.parametrize("kind", ["causal", "window"])
@pytest.mark.parametrize("case", ["plain", "packed", "padded", "softcap", "heads first", "written"])
def test_only_plain_layers_take_the_short_way(attend, internal, monkeypatch, place, kind, case):
    inputs, places = list(make_qkv(place.device, 2, 30, 30, HEADS, 2, 32)), torch.arange(30, device=place.device)
    if case == "heads first":
        inputs[0] = inputs[0].transpose(1, 2).contiguous().transpose(1, 2)
    positions, kept = (places % 17 if case == "packed" else places).expand(2, -1), places >= 3 * (case == "padded")
    mask = CREATORS[kind](configs(kind)[0], inputs[0][:, :, 0], kept.expand(2, -1), None)
    seen = (places <= places[:, None]) & kept & (places > places[:, None] - (20 if kind == "window" else 30))
    if case == "packed":
        seen &= places // 17 == places[:, None] // 17
    if case == "written":
        mask[..., 1], seen[:, 1] = torch.finfo(mask.dtype).min, False
    softcap = {"softcap": 2.0} if case == "softcap" else {}
    layer = partial(attend, mask=mask, scaling=0.3, position_ids=positions, **softcap)
    first = layer(*inputs)

    module, read = internal("integrations.transformers.forward"), []
    general = module.read_options
    monkeypatch.setattr(module, "read_options", lambda *x: read.append(x) or general(*x))
    with torch.no_grad():
        assert torch.equal(layer(*inputs), first)
    assert bool(read) == (case != "plain")
    check(layer, inputs, place, mask=seen, scale=0.3, **softcap)


def test_a_checkpoint_s_second_pass_takes_the_way_of_its_first(attend, place):
    """With as many tokens as heads, the checkpoint could not tell by the shapes."""
    inputs, places = make_qkv(place.device, 2, HEADS, HEADS, HEADS, HEADS, 32), torch.arange(HEADS, device=place.device)

    def run(*inputs):
        mask = masking.create_causal_mask(configs()[0], inputs[0][:, :, 0], None, None)
        layer = partial(attend, mask=mask, scaling=0.3, position_ids=places[None])
        return checkpoint(layer, *inputs, use_reentrant=False)

    check(run, inputs, place, causal=True, scale=0.3)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("queries", [1, 40, 90])
def test_a_key_s_padding_hides_no_query(attend, place, padding, queries):
    inputs, kept = (
        make_qkv(place.device, 3, queries, 90, HEADS, 2, 32),
        padding_mask(random.Random(0), padding, 3, 90, place.device),
    )
    mask, expected = (
        masking.create_bidirectional_mask(x, inputs[0][:, :, 0], kept, inputs[1][:, :, 0]) for x in configs()
    )
    check(partial(attend, mask=mask), inputs, place, mask=seen_under(expected))
    assert is_structure(mask)


def overlays(device, length=60):
    blocks = torch.full((2, length), -1, device=device)
    images = blocks.clone()
    images[0, 5:20], images[1, 58:] = 0, 1
    return {
        "no images": {"block_sequence_ids": blocks},
        "images": {"block_sequence_ids": images},
        "or": {"or_mask_function": lambda batch, head, query, key: key == 41},
        "and": {"and_mask_function": lambda batch, head, query, key: (query - key) % 11 != 7},
        "nothing": {},
    }


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("batch", ["whole", "packed", "right", "left", "gaps"])
@pytest.mark.parametrize("overlay", list(overlays("cpu")))
def test_overlays_and_compiling(attend, fresh_compiler, device, overlay, batch, compiled):
    rng, inputs, (ours, eager) = random.Random(1), make_qkv(device, 2, 60, 60, HEADS, 2, 32), configs(size=25)
    kept = None if batch in ("whole", "packed") else padding_mask(rng, batch, 2, 60, device)
    positions = packed_positions(rng, 2, 60, device) if batch == "packed" else torch.arange(60, device=device)[None]
    extra = overlays(device)[overlay]

    def create(config, q):
        return masking.create_sliding_window_causal_mask(config, q[:, :, 0], kept, None, positions, **extra)

    def run(q, k, v):
        return attend(q, k, v, create(ours, q))

    seen = seen_under(create(eager, inputs[0]))
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    check(run, inputs, SimpleNamespace(emulated=False), backward=False, mask=seen)
    grads, plain = [torch.randn_like(inputs[0])], partial(plain_attention, mask=seen)
    found = (
        gradients(lambda *x: [run(*x)], inputs, grads),
        *(gradients(plain, inputs, grads, x) for x in (None, torch.double)),
    )
    assert all(relative_l2(own, exact) <= 2 * relative_l2(usual, exact) for own, usual, exact in zip(*found))
    assert is_structure(create(ours, inputs[0])) == (overlay in ("nothing", "no images"))


@pytest.mark.edge
@pytest.mark.parametrize(("heads", "length"), [(1, 150), (HEADS, 6)], ids=["whole tiles", "packed tiles"])
@pytest.mark.parametrize("padding", ["right", "both"])
def test_both_passes_drop_the_same_weights(attend, place, padding, heads, length):
    """With equal scores and V the identity, the output shows the weights, and so does V's gradient."""
    q, k, _ = make_qkv(place.device, 2, length, length, heads, 1, 32, dtype=torch.float16)
    v = torch.eye(length).to(q)[None, :, None].repeat(2, 1, 1, 1).requires_grad_()
    kept = padding_mask(random.Random(3), padding, 2, length, place.device)
    out = attend(q * 0, k, v, masking.create_causal_mask(configs()[0], q[:, :, 0], kept, None), dropout=0.5)
    (grad,) = torch.autograd.grad(out[:, -1, 0, 0].sum(), v)
    assert 0 < out[:, -1].count_nonzero() < heads * kept.sum()
    torch.testing.assert_close(grad[:, :, 0, 0], out[:, -1, 0])


@pytest.mark.parametrize("form", ["bool", "added", "bias", "none"])
@pytest.mark.parametrize("count", [12, 200])
def test_few_selected_keys_take_the_topk_kernels(attend, patch_plans, exact_calls, device, form, count):
    patch_plans("integrations.transformers.selected", "MIN_SAVED_BYTES", 0)
    (q, k, v), places = make_qkv(device, 2, 2, 300, HEADS, 2, 32), torch.arange(300, device=device)
    indices = torch.randint(-30, 330, (2, 2, count), device=device)
    indices[..., :2], indices[..., 2] = 7, 299
    seen, kept = (indices[..., None] == places).any(2)[:, None], (places % 3 > 0).expand(2, 1, 2, 300)
    added = torch.where(seen, 0, torch.finfo(q.dtype).min).to(q.dtype)
    bias, causal = added + randn(device, 300), places <= places[-2:, None]
    mask, plain = {
        "bool": (kept, kept & seen),
        "added": (added, seen),
        "bias": (bias, bias),
        "none": (None, seen & causal),
    }[form]
    out = attend(q, k, v, mask, indices=indices, is_causal=True)
    assert_close_to(
        out, plain_attention(q.double(), k.double(), v.double(), mask=plain)[0], plain_attention(q, k, v, mask=plain)[0]
    )
    assert bool(exact_calls) == (count == 200 or form == "bias")


@pytest.mark.parametrize("form", ["bool", "added", "structure", "none"])
def test_a_bias_selected_keys_and_offsets_all_combine(attend, device, form):
    (q, k, v), bias = make_qkv(device, 2, 30, 30, HEADS, 2, 32), randn(device, 1, HEADS, 30, 30)
    indices, places = torch.randint(-3, 33, (2, 30, 20), device=device), torch.arange(30, device=device)
    offsets = torch.tensor([0, 12, 30, 60], device=device, dtype=torch.int32)
    structure = masking.create_causal_mask(configs()[0], q[:, :, 0], None, None)
    added = masking.create_causal_mask(configs()[1], q[:, :, 0], None, None)
    # A row that sees nothing would differ between a bool mask and one that is added.
    indices[..., 0] = places
    seen = (indices[..., None] == places).any(2)[:, None] & (places[:, None] >= places)
    options = {"position_bias": bias, "indices": indices, "is_causal": True}
    if form in ("structure", "none"):
        seen[0, :, 12:, :12] = False
        options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    mask = {"bool": added == 0, "added": added, "structure": structure, "none": None}[form]
    check(
        partial(attend, mask=mask, **options),
        (q, k, v),
        SimpleNamespace(emulated=False),
        mask=torch.where(seen, bias, -torch.inf),
    )


@pytest.mark.parametrize("batch", ["packed", "padded"])
def test_one_graph_of_the_default_compiler_serves_any_lengths(attend, fresh_compiler, device, batch):
    (ours, eager), rng = configs(), random.Random(0)

    def run(q, k, v, kept, positions):
        return attend(
            q, k, v, masking.create_causal_mask(ours, q[:, :, 0], kept, None, positions), position_ids=positions
        )

    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    for index, length in enumerate((90, 170, 41)):
        inputs = make_qkv(device, 3, length, length, HEADS, 2, 32)
        kept = padding_mask(rng, "right", 3, length, device) if batch == "padded" else None
        positions = packed_positions(rng, 3, length, device)
        seen = seen_under(masking.create_causal_mask(eager, inputs[0][:, :, 0], kept, None, positions))
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            check(
                partial(compiled, kept=kept, positions=positions),
                inputs,
                SimpleNamespace(emulated=False),
                False,
                mask=seen,
            )


def test_a_model_that_reads_or_changes_its_mask_gets_eager_s(attend, device):
    inputs, kept = make_qkv(device, 2, 30, 30, HEADS, 2, 32), padding_mask(random.Random(0), "right", 2, 30, device)
    mask, expected = (masking.create_causal_mask(x, inputs[0][:, :, 0], kept, None) for x in configs())
    assert (mask.shape, mask.dtype, mask.device, mask.dim()) == (expected.shape, expected.dtype, expected.device, 4)
    assert mask.contiguous() is mask.to(device) is mask.to(mask.dtype) is mask.detach() is mask
    assert is_structure(mask)
    for moved in (mask.to(torch.float16), mask.to("meta"), mask.to("cpu").to(device)):
        assert is_structure(moved)
    check(partial(attend, mask=moved), inputs, SimpleNamespace(emulated=False), mask=seen_under(expected))
    reads = (
        lambda x: x[:, 0, 3:],
        lambda x: torch.cat([x, x]),
        lambda x: x.mT,
        lambda x: 1 + x,
        lambda x: x.to(torch.float64) < 0,
        lambda x: x.data,
    )
    assert all(torch.equal(read(mask), read(expected)) for read in reads)
    for each in (mask, expected):
        each[:, :, :, 0:9][:, :, 10:] = torch.finfo(each.dtype).min
    check(partial(attend, mask=mask), inputs, SimpleNamespace(emulated=False), mask=expected)


def test_a_name_with_flash_takes_what_models_give_flash_attention(lib):
    config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=0, num_attention_heads=1)
    transformers.AutoModel.from_config(config, attn_implementation=f"{REPO_ID}:flash3")
    function, place = transformers.AttentionInterface()[f"{REPO_ID}:flash3"], SimpleNamespace(emulated=False)

    def attend(mask, options, *inputs):
        return function(torch.nn.Module(), *(x.transpose(1, 2) for x in inputs), mask, **options)[0]

    inputs, kept = make_qkv("cpu", 1, 10, 10, HEADS, 2, 32), torch.arange(10)[None] < 6
    for dtype in (torch.bool, torch.int64, torch.float32):
        check(partial(attend, kept.to(dtype), {}), inputs, place, mask=kept)
    check(partial(attend, None, {"sliding_window": 3}), inputs, place, window=(2, 2))
    patches = torch.cat([torch.cartesian_prod(torch.arange(2), torch.arange(width)) for width in (3, 2)])
    check(partial(attend, None, {"position_ids": patches}), inputs, place, mask=kept == kept.T)


def test_a_keyword_that_we_do_not_know_is_an_error(attend):
    inputs = make_qkv("cpu")
    out = attend(
        *inputs, None, use_cache=True, num_items_in_batch=torch.ones(()), head_mask=None, output_hidden_states=True
    )
    assert torch.equal(out, attend(*inputs, None))
    for keyword in ("head_mask", "alibi", "temperature"):
        with pytest.raises(NotImplementedError, match=f"passes {keyword} to attention"):
            attend(*inputs, None, **{keyword: torch.ones(4)})
    with pytest.warns(UserWarning, match="no attention weights"):
        attend(*inputs, None, output_attentions=True)


def test_offsets_of_other_tokens_are_an_error(attend):
    offsets = torch.tensor([0, 10, 30], dtype=torch.int32)
    with pytest.raises(ValueError, match="cu_seq_lens_k ends at 30, but Module has 140 keys"):
        attend(*make_qkv("cpu", keys=70), None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.parametrize("padding", ["none", "both", "gaps"])
def test_the_ops_are_citizens_of_torch(lib, device, padding):
    kept = padding_mask(random.Random(0), padding, 2, 40, device).bool()
    inputs = [x.requires_grad_() for x in (*make_qkv(device, 2, 40, 40, HEADS, 2, 32), randn(device, HEADS))]
    torch.library.opcheck(lib.ops._find_sequences, (kept, None, 40, True, False))
    sequences = lib.ops._find_sequences(kept, None, 40, True, False)
    options = (inputs[3], None, 0.0, None, True, -1, -1, 0.0, -1, -1, False, 0, 0, "auto", True, True)
    torch.library.opcheck(lib.ops._attend_sequences, (*sequences, kept, *inputs[:3], *[None] * 7, *options))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", ["packed", "padded"])
def test_a_captured_graph_serves_other_lengths(attend, batch):
    inputs, (ours, eager), rng = make_qkv("cuda", 2, 150, 150, HEADS, 2), configs(), random.Random(0)
    draw = (
        partial(packed_positions, rng, 2, 150, "cuda")
        if batch == "packed"
        else partial(padding_mask, rng, "both", 2, 150, "cuda")
    )
    given = draw()
    arguments = (inputs[0][:, :, 0], *((None, None, given) if batch == "packed" else (given, None)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(*inputs, masking.create_causal_mask(ours, *arguments))
    given.copy_(draw())
    graph.replay()
    check(
        lambda *_: out,
        inputs,
        SimpleNamespace(emulated=False),
        False,
        mask=seen_under(masking.create_causal_mask(eager, *arguments)),
    )
