"""Streams, threads and CUDA graphs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import make_qkv

pytestmark = pytest.mark.gpu

# The plain path; one that draws tiles from a counter; one that copies.
SHAPES = [(2, 70, 150, 4, 2, 64), (8, 1100, 1100, 16, 4, 128), (2, 70, 150, 4, 2, 21)]


@pytest.mark.parametrize("shape", SHAPES)
def test_graph_replays_on_new_inputs(lib, shape):
    inputs = make_qkv("cuda", *shape)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = lib.attention(*inputs, causal=True)
    for _ in range(3):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert torch.equal(out, lib.attention(*inputs, causal=True))


def test_the_compiler_s_own_graphs(lib):
    compiled = torch.compile(lambda *qkv: lib.attention(*qkv, causal=True), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = make_qkv("cuda", *SHAPES[1])
        assert torch.equal(compiled(*inputs), lib.attention(*inputs, causal=True))


@pytest.mark.parametrize("shape", SHAPES)
def test_queues_on_the_current_stream_without_waiting(lib, shape):
    q, k, v = make_qkv("cuda", *shape)
    expected = lib.attention(q, k, v, causal=True)
    late_q, side = torch.zeros_like(q), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        # Fill this stream's memory pool, as a first allocation may wait for the GPU.
        lib.attention(late_q, k, v, causal=True)
        torch.cuda._sleep(5 * 10**8)
        out = lib.attention(late_q.copy_(q), k, v, causal=True)
        assert not side.query()
    side.synchronize()
    assert torch.equal(out, expected)


def test_as_a_thread_s_first_cuda_call(lib):
    q, k, v = make_qkv("cuda")
    out = torch.zeros_like(q)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lib.attention, q, k, v, out=out).result()
    assert torch.equal(out, lib.attention(q, k, v))


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_thread_without_a_context_gets_the_primary_one(lib):
    q, k, v = make_qkv("cuda")
    out = lib.attention(q, k, v, out=torch.zeros_like(q))
    with ThreadPoolExecutor(1) as pool:
        assert (
            pool.submit(lambda: (lib.attention(q, k, v, out=out), current_context())[1]).result() == current_context()
        )


def test_a_green_context_stays_current(lib):
    q, k, v = make_qkv("cuda")
    expected, primary = lib.attention(q, k, v), current_context()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        before, out, after = current_context(), lib.attention(q, k, v), current_context()
    finally:
        green.pop_context()
    assert primary != before == after
    assert torch.equal(out, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_its_tensors_device(lib):
    inputs = make_qkv("cuda:0")
    assert torch.equal(lib.attention(*(x.to("cuda:1") for x in inputs)).cpu(), lib.attention(*inputs).cpu())
    assert torch.cuda.current_device() == 0


@pytest.mark.hopper
def test_one_launch_of_our_kernel(lib):
    inputs = make_qkv("cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        lib.attention(*inputs)
        torch.cuda.synchronize()
    (kernel,) = (event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    assert "attention_forward_Sm90Forward" in kernel
