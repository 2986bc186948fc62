"""The ops of top-k attention and of FlashMLA's interface: bad input, the compiler and CUDA graphs."""

import pytest
import torch
from fp8_oracle import E4M3
from oracle import make_qkv, randn
from topk_oracle import draw_indices, draw_records
from torch.utils.flop_counter import FlopCounterMode


def calls(lib, device):
    """By name: a function, and its keywords."""
    (q, k, _), indices = make_qkv(device, 2, 3, 40, 4, 1, 576), draw_indices(device, 2, 3, 9, 40)
    cache, mla, ints = draw_records(device, 5, 8, 576)[0], lib.flash_mla, indices.new_tensor
    decode = {"q": q, "block_table": ints([[1], [0]]), "cache_seqlens": ints([7, 40]), "head_dim_v": 512}
    indexer = {"q": q[0, ..., :32].to(E4M3), "keys": k[0, :, 0, :32].to(E4M3), "key_scales": k[0, :, 0, 0].float()}
    indexer |= {"weights": q[0, ..., 0].float(), "starts": None, "ends": ints([3, 9, 40])}
    return {
        "topk": (lib.topk_attention, {"Q": q, "K": k, "V": k[..., :512], "indices": indices}),
        "dense": (mla.flash_mla_with_kvcache, decode | {"k_cache": k}),
        "sparse": (mla.flash_mla_with_kvcache, decode | {"k_cache": cache, "is_fp8_kvcache": True, "indices": indices}),
        "prefill": (mla.flash_mla_sparse_fwd, {"q": q[0], "kv": k[0], "indices": indices[0, :, None], "sm_scale": 0.1}),
        "write": (mla.write_fp8_cache, {"k_cache": cache, "latents": q[0, 0], "slots": ints([4, 1, -1, 9])}),
        "indexer": (lib.indexer_logits, indexer),
    }


@pytest.mark.parametrize(
    ("call", "name", "change", "error", "message"),
    [
        ("topk", "indices", lambda x: x.float(), TypeError, "indices is float32; it must be int32 or int64"),
        ("topk", "indices", lambda x: x[:1], ValueError, r"indices has shape .* \(2, 3, topk\)"),
        ("topk", "K", lambda x: x.to(E4M3), TypeError, "K is float8_e4m3fn"),
        ("dense", "head_dim_v", lambda x: 256, ValueError, "head_dim_v is 256; it must be 512"),
        ("dense", "attn_sink", lambda x: torch.zeros(4), ValueError, "attn_sink was given without indices"),
        ("dense", "block_table", lambda x: x + 1, ValueError, r"block_table\[0, 0\] is 2"),
        ("dense", "cache_seqlens", lambda x: x + 1, ValueError, r"cache_seqlens\[1\] is 41"),
        ("sparse", "causal", lambda x: True, ValueError, "causal=False"),
        ("sparse", "k_cache", lambda x: x[..., :584], ValueError, r"it must be \(pages, page_size, 1, 656\)"),
        ("sparse", "extra_topk_length", lambda x: torch.zeros(2), ValueError, "extra_topk_length needs both"),
        ("prefill", "kv", lambda x: x[:, 0], ValueError, r"kv has shape \(40, 576\)"),
        ("write", "slots", lambda x: x + 31, ValueError, r"slots\[3\] is 40; the cache has 40 rows"),
        ("indexer", "keys", lambda x: x.bfloat16(), TypeError, "keys is bfloat16; it must be float8_e4m3fn"),
        ("indexer", "ends", lambda x: None, TypeError, "ends is a NoneType"),
    ],
)
def test_bad_input_is_named(lib, patch_plans, monkeypatch, device, call, name, change, error, message):
    monkeypatch.setenv("ATTENTION_CHECK", "1")
    patch_plans("runtime.execute", "MAX_PROGRAMS", 0)
    function, keywords = calls(lib, device)[call]
    with pytest.raises(error, match=message):
        function(**keywords | {name: change(keywords.get(name))})


@pytest.mark.parametrize("call", ["topk", "dense", "sparse", "prefill", "write", "indexer"])
def test_compiles_whole(lib, fresh_compiler, device, call):
    function, keywords = calls(lib, device)[call]
    own = keywords | {"k_cache": keywords["k_cache"].clone()} if call == "write" else keywords
    found, wanted = (
        torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(**own),
        function(**keywords),
    )
    torch.testing.assert_close(*((own["k_cache"], keywords["k_cache"]) if call == "write" else (found, wanted)))


def test_opcheck(lib, device):
    given = {name: list(keywords.values()) for name, (_, keywords) in calls(lib, device).items()}
    (q, table, lengths, _, k), (cache, _, indices) = given["dense"], given["sparse"][4:]
    leaves = [x.detach().requires_grad_() for x in (*make_qkv(device, 2, 3, 40), randn(device, 4))]
    for op, arguments in (
        (lib.ops.topk_attention, (*leaves[:3], indices, leaves[3], None, "auto")),
        (lib.ops.flash_mla_dense_decode, (q, k, table, lengths, None, True, "auto")),
        (lib.ops.flash_mla_sparse_decode, (q, cache, indices, *[None] * 6, "auto")),
        (lib.ops.flash_mla_sparse_prefill, (*given["prefill"][:3], None, None, 0.1, "auto")),
        (lib.ops.write_fp8_cache, given["write"]),
    ):
        torch.library.opcheck(op.default, tuple(arguments))
    # torch's check of the schema cannot compare FP8 tensors.
    checks = ("test_autograd_registration", "test_faketensor")
    torch.library.opcheck(lib.ops.indexer_logits.default, (*given["indexer"], None, "auto"), test_utils=checks)


def test_flops_and_the_plan_follow_the_selected_keys(lib):
    function, keywords = calls(lib, "cpu")["topk"]
    with FlopCounterMode(display=False) as counter:
        function(**keywords)
    assert counter.get_total_flops() == 2 * 2 * 3 * 4 * 9 * (576 + 512)
    assert "list_keys, mla_" in repr(lib.explain(**keywords, capability=(9, 0)))


@pytest.mark.gpu
def test_a_graph_replays_on_new_indices(lib):
    function, keywords = calls(lib, "cuda")["sparse"]
    function(**keywords)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function(**keywords)
    keywords["indices"].copy_(draw_indices("cuda", 2, 3, 9, 40).flip(0))
    graph.replay()
    assert all(map(torch.equal, results, function(**keywords)))
