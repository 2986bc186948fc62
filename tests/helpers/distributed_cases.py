"""What each of four processes checks. `test_distributed.py` starts them."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from gradient_oracle import gradients
from oracle import make_qkv, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from builder.local import load_build

lib = load_build()
dist.init_process_group("gloo")
torch.manual_seed(0)
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2))
floats = partial(make_qkv, "cpu", dtype=torch.float32)
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def check_ring(group, queries, keys, **options):
    ranks, own = dist.get_world_size(group), dist.get_rank(group)
    inputs = floats(1, queries * ranks, keys * ranks, 4, 2, 16, 8)
    grad = torch.randn(1, queries * ranks, 4, 8)
    *parts, own_grad = (x.chunk(ranks, 1)[own] for x in (*inputs, grad))
    found = gradients(lambda *x: [lib.ring_attention(*x, group=group, **options)], parts, [own_grad])
    expected = gradients(lambda *x: [lib.attention(*x, **options)], inputs, [grad])
    close(found, [x.chunk(ranks, 1)[own] for x in expected])


def check_sharded(function, inputs, placements, kept):
    """Only Q, K and V are DTensors."""
    results = function(*inputs)
    grads = [torch.randn_like(x) for x in results]
    sharded = [*(distribute_tensor(x, mesh, placements) for x in inputs[:3]), *inputs[3:]]
    found = function(*sharded)
    assert list(found[0].placements) == kept
    close([x.full_tensor() for x in found], list(results))
    sharded_grads = [distribute_tensor(grad, mesh, x.placements) for grad, x in zip(grads, found)]
    found = gradients(function, sharded, sharded_grads)
    close([*(x.full_tensor() for x in found[:3]), *found[3:]], list(gradients(function, inputs, grads)))


def with_options(q, k, v, mask, sinks):
    return lib.attention(q, k, v, mask=mask, sinks=sinks, causal=True, return_lse=True)


def varlen(q, k, v):
    offsets = torch.tensor([0, 7, 20], dtype=torch.int32)
    return lib.flash_attn_varlen_func(q, k, v, offsets, offsets, 13, 13, return_attn_probs=True)[:2]


check_ring(None, 5, 9, scale=0.3)
check_ring(mesh.get_group(0), 7, 7, causal=True)
check_ring([dist.new_group([index]) for index in range(4)][rank], 7, 7, causal=True)
with pytest.raises(ValueError, match="the zigzag layout needs an even one"):
    lib.ring_attention(*floats(1, 5, 5), layout="zigzag")

batch, sequence, heads = Shard(0), Shard(1), Shard(2)
for kv_heads, mask, placements, kept in (
    (2, (4, 20, 20), [batch, heads], [batch, heads]),
    (1, (3, 1, 1, 20), [heads, heads], [heads, heads]),
    (2, (20, 20), [heads, heads], [heads, Replicate()]),
    (4, (3, 4, 20, 20), [Replicate(), sequence], [Replicate(), heads]),
):
    check_sharded(
        with_options, (*floats(3, 20, 20, 4, kv_heads, 16), torch.randn(mask), torch.randn(4)), placements, kept
    )
blocks = lib.prepare_mask(torch.randn(2, 4, 3, 3) > 0, block_size=8)
check_sharded(lambda *x: [lib.attention(*x, mask=blocks)], floats(2, 20, 20), [batch, heads], [batch, heads])
check_sharded(varlen, [x[0] for x in floats(1, 20, 20)], [Shard(1), Replicate()], [Shard(1), Replicate()])
compiled = torch.compile(partial(lib.attention, return_lse=True), fullgraph=True, backend="aot_eager")
check_sharded(compiled, floats(2, 20, 20), [batch, heads], [batch, heads])

q, k, v = (x.transpose(1, 2) for x in make_qkv("cpu", 2, 20, 20, 4, 2))
q[1, 2] *= 60
for options in ({}, {"attn_mask": torch.randn(4, 20, 20)}):
    quantizing = partial(lib.sageattn, is_causal=True, return_lse=True, return_quantized=True, **options)
    results = quantizing(*(distribute_tensor(x, mesh, [batch, Shard(1)]) for x in (q, k, v)))
    assert all(list(x.placements) == [batch, Shard(1)] for x in results)
    torch.testing.assert_close([x.full_tensor() for x in results], list(quantizing(q, k, v)))

x = distribute_tensor(randn("cpu", 1, 1, 20, 16).expand(2, 2, -1, -1), mesh, [Shard(1), Replicate()])
dropped = lib.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
assert not torch.equal(dropped.full_tensor()[:, 0], dropped.full_tensor()[:, 1])
# As in examples/distributed.py.
dist.barrier()
dist.destroy_process_group()
print("passed")
