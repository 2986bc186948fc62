import functools
import importlib
import subprocess
import sys

import pytest
import torch

from builder.local import load_build
from builder.manifest import ROOT


def pytest_collection_modifyitems(items):
    def is_repeat(item):
        chosen = getattr(item, "callspec", None)
        return chosen and (chosen.params.get("device"), chosen.params.get("each_family")) == ("cpu", "sm80")

    items[:] = [item for item in items if not is_repeat(item)]
    if not torch.cuda.is_available():
        reason = "no GPU here"
    elif torch.cuda.get_device_capability() != (9, 0):
        reason = "this GPU is not of compute capability 9.0"
    else:
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"GPU test not run: {reason}"))


@pytest.fixture(scope="session")
def lib():
    return load_build()


@pytest.fixture(scope="session")
def internal(lib):
    """Imports one of the loaded build's private modules."""
    return lambda name: importlib.import_module(f"{lib.__name__}.{name}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["auto", "sm80"])
def each_family(request, lib, monkeypatch):
    """Runs a test on the GPU a second time, with the mma.sync kernels as `attention`'s default."""
    monkeypatch.setattr(lib, "attention", functools.partial(lib.attention, strategy=request.param))


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def release_large_buffers():
    """Several test processes may share one GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def run_python():
    """Runs a new interpreter in the repository's root, and returns what it printed."""

    def run(*arguments):
        result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
