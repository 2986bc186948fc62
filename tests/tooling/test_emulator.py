"""The emulator itself: kernels that GPUs have run must be right on it, and faults must show."""

from functools import partial

import pytest
import torch
from emulator import ptx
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


@pytest.mark.parametrize(
    ("strategy", "queries", "opcode", "fault"),
    [
        ("sm80", 200, "cp.async.wait_all", AssertionError),
        ("sm80", 200, "bar.sync", AssertionError),
        ("sm80", 1, "bar.warp.sync", AssertionError),
        ("sm90", 200, "mbarrier.arrive", RuntimeError),
    ],
)
def test_finds_a_missing_wait(lib, emulated, emulator, monkeypatch, tmp_path, strategy, queries, opcode, fault):
    # In a decode, the lanes pass a mask's bits to each other.
    mask, parse = randn("cpu", 1, 600) > 0 if queries == 1 else None, ptx.parse
    attend = partial(check, lib, *make_qkv("cpu", 1, queries, 600, 2, 1, 64), mask=mask, strategy=strategy)
    attend()
    # The emulator ignores a fence.
    monkeypatch.setattr(ptx, "parse", lambda text: parse(text.replace(opcode, "fence")))
    with monkeypatch.context() as reloading:
        reloading.setattr(emulator, "kernels", {})
        reloading.setattr(emulator, "directory", tmp_path)
        with pytest.raises(fault, match="deadlock" if fault is RuntimeError else None):
            attend()
    attend()
