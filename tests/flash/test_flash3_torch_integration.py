"""FlashAttention 3's functions under the compiler, fx and CUDA graphs."""

import pytest
import torch
from oracle import make_qkv, randn

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def make_inputs(device, size):
    q, k, v = (x[0] for x in make_qkv(device, 1, size, size, 4, 1, 64, 512))
    offsets = torch.tensor([0, 9, size], dtype=torch.int32, device=device)
    lengths, table = torch.randint(1, 9, (2,)), torch.randperm(2 * size).view(2, size)
    caches = [randn(device, 2 * size, 4, 1, dim) for dim in (64, 512)]
    return [q, k, v, offsets, *caches, *(x.to(device, torch.int32) for x in (lengths, table))]


def make_layer(flash3):
    def layer(q, k, v, offsets, k_cache, v_cache, lengths, table):
        trained = flash3.flash_attn_varlen_func(
            q, k, v, offsets, offsets, 64, 64, lengths, attention_chunk=4, sm_margin=1
        )
        cache = {"cache_seqlens": lengths, "page_table": table, "cu_seqlens_q": offsets, "causal": True}
        cache["scheduler_metadata"] = flash3.get_scheduler_metadata(2, 64, 64, 4, 1, 64, lengths)
        new = (q.detach(), k_cache, v_cache, k.detach(), v.detach())
        served, lse, *_ = flash3.flash_attn_with_kvcache(
            *new, trained.detach(), cu_seqlens_k_new=offsets, return_softmax_lse=True, **cache
        )
        return trained, served, *flash3.flash_attn_combine(served.float()[None, None], lse.mT[None, None])

    return layer


def test_one_graph_serves_all_lengths_with_gradients(lib, device):
    layer = make_layer(lib.flash3)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (30, 47):
        inputs, results = make_inputs(device, size), []
        for function in (compiled, layer):
            copies = [x.clone().requires_grad_(index < 3) for index, x in enumerate(inputs)]
            with torch.compiler.set_stance("default" if size == 30 else "fail_on_recompile"):
                found = function(*copies)
            results.append([*found, *copies, *torch.autograd.grad(found[0].sum(), copies[:3])])
        torch.testing.assert_close(*results)


def test_opcheck(lib, device):
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([(op, args)] * (op.namespace != "aten"))
            return op(*args, **(kwargs or {}))

    inputs = make_inputs(device, 20)
    with Recorder():
        make_layer(lib.flash3)(*inputs)
    assert [op._opname for op, _ in calls] == ["ragged_attention", "append_to_cache", "mla"]
    for op, arguments in calls:
        torch.library.opcheck(op, arguments)
    torch.library.opcheck(
        lib.ops.combine_parts.default, (torch.rand(3, 1, 2, 2, 8), torch.rand(3, 1, 2, 2), torch.half)
    )


def test_fx_records_one_node(lib):
    traced = torch.fx.symbolic_trace(lambda q, k, v: lib.flash3.flash_attn_func(q, k, v, attention_chunk=8))
    inputs = make_qkv("cpu")
    assert len(traced.graph.nodes) == 5
    assert torch.equal(traced(*inputs), lib.flash3.flash_attn_func(*inputs, attention_chunk=8))


@pytest.mark.gpu
def test_a_graph_replays_on_new_lengths(lib):
    layer, held = make_layer(lib.flash3), make_inputs("cuda", 200)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = layer(*held)
    for _ in range(3):
        for tensor, new in zip(held, make_inputs("cuda", 200)):
            tensor.copy_(new)
        expected = layer(*(x.clone() for x in held))
        graph.replay()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
