"""One sequence over several processes, by `ring_attention` and by DTensors, beside a single process's result.

LOCAL_KERNELS=org/attention=$PWD/build torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import os
from collections.abc import Callable
from functools import partial

import kernels
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

lib = kernels.get_kernel("org/attention", version=1)
ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
on_gpus = torch.cuda.device_count() >= ranks
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)


def results(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> list[Tensor]:
    """The output, and the gradients of Q, K and V."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs, causal=True)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def report(name: str, found: list[Tensor], expected: list[Tensor]) -> None:
    error = torch.stack([(a - b).float().norm() / b.float().norm() for a, b in zip(found, expected)]).max()
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"{name:12} {error.item():.1e}")


# Every rank makes the same whole tensors, so that it can check its part.
torch.manual_seed(0)
dtype = torch.bfloat16 if on_gpus else torch.float32
whole = [torch.randn(ranks, 96 * ranks, heads * ranks, 64).to(device, dtype) for heads in (2, 1, 1, 2)]
expected = results(lib.attention, *whole)

for layout, chunks in (("contiguous", (2 * rank, 2 * rank + 1)), ("zigzag", (rank, 2 * ranks - 1 - rank))):
    own = [torch.cat([x.chunk(2 * ranks, 1)[index] for index in chunks], 1) for x in (*whole, *expected)]
    report(layout, results(partial(lib.ring_attention, layout=layout), *own[:4]), own[4:])

mesh = init_device_mesh(device.type, (ranks,))
for name, dim in (("batch", 0), ("heads", 2)):
    found = results(lib.attention, *(distribute_tensor(x, mesh, [Shard(dim)]) for x in whole))
    report(name, [x.to_local() for x in found], [x.chunk(ranks, dim)[rank] for x in expected])  # type: ignore[attr-defined]

# gloo's threads outlive a group that a mesh holds, and abort the process if they free a tensor while Python exits.
dist.barrier()
dist.destroy_process_group()
