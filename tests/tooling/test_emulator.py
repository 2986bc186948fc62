"""The emulator itself: kernels that GPUs have run must be right on it, and faults must show."""

import pytest
import torch
from oracle import check, make_qkv, randn


@pytest.mark.parametrize("strategy", ["sm90", "sm80"])
@pytest.mark.parametrize("dim", [64, 96, 256])
def test_runs_the_dense_kernels(lib, emulated, strategy, dim, dtype):
    q, k, v = make_qkv("cpu", 1, 200, 300, 2, 1, dim, dtype=dtype)
    for options in ({}, {"window": (70, 0)}, {"mask": randn("cpu", 200, 300) > 0, "softcap": 4.0}):
        check(lib, q, k, v, causal=True, strategy=strategy, **options)
    assert sum(name.startswith(strategy) for name in emulated) == 3


@pytest.mark.parametrize(("heads", "queries", "dim"), [(1, 200, 64), (7, 330, 64), (7, 512, 64), (7, 250, 256)])
def test_runs_cut_tiles(lib, emulated, heads, queries, dim):
    check(lib, *make_qkv("cpu", 1, queries, 300, heads, 1, dim), strategy="sm90")


@pytest.mark.parametrize("strategy", ["sm90", "sm80"])
def test_finds_an_access_out_of_bounds(lib, emulated, emulator, monkeypatch, strategy):
    run = emulator.run

    def with_k_a_row_late(packed, device, addresses):
        run(packed, device, [*addresses[:2], addresses[2] + 128, *addresses[3:]])

    monkeypatch.setattr(emulator, "run", with_k_a_row_late)
    with pytest.raises(RuntimeError, match="global memory out of bounds"):
        lib.attention(*make_qkv("cpu", 1, 80, 8, 1, 1, 64, dtype=torch.float16), strategy=strategy)
