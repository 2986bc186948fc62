"""Each kernel and plan against the documented limits of the GPUs that it serves. None of this needs a GPU."""

import random
import re
import struct
import subprocess

import pytest
import torch
from fp8_oracle import E4M3
from gpus import BLOCK_THREADS, GRID, LIMITS, SM_REGISTERS
from launch_spy import LaunchSpy
from local_build import HAS_ALL_ARCHS, TARGET, built_here, tool

from builder.extension import objects_of
from cute_kernels.instances import ARCHS, INSTANCES

pytestmark = built_here
each_capability = pytest.mark.parametrize("capability", LIMITS, ids="{0[0]}.{0[1]}".format)


@pytest.fixture(scope="module")
def spy(tmp_path_factory):
    if not HAS_ALL_ARCHS:
        pytest.skip("needs a build for all architectures")
    return LaunchSpy([x.name for x in INSTANCES], tmp_path_factory.mktemp("spy"))


def resident_blocks(launch, capability):
    """Registers are dealt to a warp in 256s, from the quarter of the file that its scheduler has."""
    limits, warps = LIMITS[capability], -(-launch.threads // 32)
    by_registers = SM_REGISTERS // 4 // (-(-launch.registers // 8) * 256) * 4 // warps
    by_memory = limits.sm_kilobytes * 1024 // (launch.shared_bytes + 1024)
    return min(by_registers, by_memory, limits.sm_threads // launch.threads)


def assert_fits(name, launch, capability):
    assert launch.threads <= BLOCK_THREADS, name
    assert resident_blocks(launch, capability) >= 1, name
    assert capability >= (9, 0) or not launch.attributes, name
    assert launch.attributes.get("cluster", 1) <= 8, name


@each_capability
def test_every_instance_fits_and_the_plans_know_how_often(spy, make_gpu, internal, capability):
    gpu = make_gpu(capability)
    assert gpu.shared_bytes == LIMITS[capability].sm_kilobytes * 1024
    for instance in (x for x in internal("runtime.instances").INSTANCES if x.arch == ARCHS[capability[0]]):
        for launch in spy.launches(instance.name):
            assert_fits(instance.name, launch, capability)
            if hasattr(instance, "shared_bytes") and instance.family == "sm80":
                assert instance.shared_bytes == launch.shared_bytes, instance.name
                assert gpu.resident_blocks(instance) <= resident_blocks(launch, capability), instance.name


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def draw_call(rng, call_type):
    """Return a call, and whether it has gradients."""
    batch, kv_heads, group = rng.choice([1, 3, 40, 300]), rng.choice([1, 8]), rng.choice([1, 7])
    queries, keys = (int(2 ** rng.uniform(0, 13)) for _ in range(2))
    dim, kind = (
        rng.choice([24, 64, 80, 128, 128, 192, 256, 520]),
        rng.choice(["dense", "mask", "varlen", "cache", "fp8"]),
    )
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32][: 3 - (kind == "fp8")])
    shapes = [(batch, queries, kv_heads * group), *[(batch, keys, kv_heads)] * 2]
    options = rng.choice([{}, {"causal": True}, {"window_left": 300}, {"softcap": 9.0}])
    if kind == "mask":
        options["mask"] = meta(rng.choice([1, queries]), keys, dtype=rng.choice([torch.bool, dtype]))
    elif kind == "varlen":
        shapes = [(batch * length, heads) for _, length, heads in shapes]
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), meta(batch + 1))
        options |= {"max_seqlen_q": queries, "max_seqlen_k": keys}
    elif kind != "dense":
        options |= {"cache_seqlens": meta(batch), "cached": True}
    dtypes, dim = ((dtype, E4M3, E4M3), min(dim, 256) // 16 * 16) if kind == "fp8" else ((dtype,) * 3, dim)
    tensors = (meta(*shape, dim, dtype=x) for shape, x in zip(shapes, dtypes))
    return call_type(*tensors, **options), "cached" not in options


@each_capability
def test_random_plans_fit(spy, internal, dry_run, make_gpu, capability):
    rng, extension, seen = random.Random(0), internal("runtime.device").extension, set()
    own = {x.name for x in INSTANCES if x.arch == ARCHS[capability[0]]}
    for _ in range(300):
        gpu = make_gpu(capability, multiprocessors=rng.choice(LIMITS[capability].multiprocessors))
        call, trains = draw_call(rng, internal("exact.call").Call)
        steps = dry_run(internal("exact.plan").plan_attention, call, gpu).steps
        if trains:
            out, lse = meta(*call.out_shape, dtype=call.q.dtype), meta(*call.lse_shape, dtype=torch.float32)
            backward = internal("exact.backward.call").BackwardCall(out, None, out, lse, False, False, call)
            tensors, options = backward.split()
            program = internal("runtime.program").dry_program(tensors, gpu)
            program.finish(internal("exact.backward.plan").plan_backward(program, *program.inputs, *options))
            steps += program.steps
        for name, arguments in (x for x in steps if isinstance(x, tuple) and x[0] != "memset"):
            assert name in own
            _, *words = struct.iter_unpack("qq", extension.pack(extension.find_kernel(name), arguments))
            for launch in spy.launches(name, [(slot << 40) + value for slot, value in words]):
                assert_fits(name, launch, capability)
                assert all(0 < size <= limit for size, limit in zip(launch.grid, GRID)), name
            seen.add(name)
    assert len(seen) > len(own) // 2


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (12, 0)], ids=str)
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
def test_a_long_forward_pass_keeps_eight_warps_on_an_sm(lib, spy, capability, dim):
    inputs = [meta(2, 4096, 8, dim, dtype=torch.bfloat16)] * 3
    (launch,) = spy.launches(lib.explain(*inputs, capability=capability).plan.instance.name)
    assert resident_blocks(launch, capability) * launch.threads >= 256


def test_the_cuda_kernels_need_no_more_static_memory_than_any_gpu_has():
    """Their dynamic memory is held to 99 KB by static_assert, and their registers by launch bounds."""
    objects = list(objects_of(TARGET.cuda, TARGET.portable).glob("*.cu.o"))
    usage = "".join(subprocess.check_output([tool("cuobjdump"), "-res-usage", x], text=True) for x in objects)
    sizes = [int(x) for x in re.findall(r"SHARED:(\d+)", usage)]
    assert len(sizes) > 100 or not HAS_ALL_ARCHS
    assert max(sizes) <= 49 * 1024
