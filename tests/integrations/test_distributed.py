"""`ring_attention` and DTensors, in processes that torchrun starts on the CPU."""

import pytest
from oracle import make_qkv


@pytest.fixture
def torchrun(lib, run_python, monkeypatch):
    """Loading `lib` has set LOCAL_KERNELS."""
    for name, value in (("CUDA_VISIBLE_DEVICES", ""), ("GLOO_SOCKET_IFNAME", "lo")):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", ".", prepend=":")
    launcher = ("-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    return lambda ranks, script: run_python(*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", script)


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_example_matches_one_process(torchrun, ranks):
    lines = [line.split() for line in torchrun(ranks, "examples/distributed.py").splitlines()[-4:]]
    assert [name for name, _ in lines] == ["contiguous", "zigzag", "batch", "heads"]
    assert all(float(error) < 2e-6 for _, error in lines)


def test_groups_options_and_meshes(torchrun):
    assert torchrun(4, "tests/helpers/distributed_cases.py").count("passed") == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, RuntimeError, "needs a process group"),
        ({"layout": "striped"}, ValueError, "layout is 'striped'"),
        ({"causal": True}, ValueError, "k has length 150; with causal it must be 70"),
    ],
)
def test_bad_input(lib, options, error, message):
    with pytest.raises(error, match=message):
        lib.ring_attention(*make_qkv("cpu"), **options)
