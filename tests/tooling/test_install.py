"""The ways to install, each used from outside the checkout. pip needs its index."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from local_build import TARGET, built_here, commit_a_copy

from builder.manifest import BUILD, ROOT

# Its first forward pass raises unless it reaches our attention.
SWITCH_A_MODEL = """
import attention, torch
attention.use_attention(torch.nn.TransformerEncoderLayer(16, 2))(torch.ones(3, 16))
"""


def python(*arguments, cwd, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "LOCAL_KERNELS"}
    environment |= {key: str(value) for key, value in variables.items()}
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(directory, *requirements, **variables):
    python(
        "-m", "pip", "install", "--no-deps", "--target", directory / "site", *requirements, cwd=directory, **variables
    )
    return directory / "site"


def assert_the_demo_runs(directory):
    (directory / "user").mkdir()
    demo = shutil.copy(ROOT / "examples" / "demo.py", directory / "user")
    printed = python(demo, cwd=directory / "user", PYTHONPATH=directory / "site")
    report = dict(line.split(maxsplit=1) for line in printed.splitlines())
    assert report["loaded"] == str(directory / "site" / "attention")
    assert float(report["error"].split()[0]) < torch.finfo(torch.bfloat16).eps / 2
    report = python(
        "-W", "error::RuntimeWarning", "-m", "attention.doctor", cwd=directory, PYTHONPATH=directory / "site"
    )
    assert report.count(" ok ") >= 12
    python("-c", SWITCH_A_MODEL, cwd=directory, PYTHONPATH=directory / "site")


@built_here
def test_a_wheel(tmp_path):
    settings = {"CUDA": TARGET.cuda, "ARCHS": ",".join(TARGET.archs), "PORTABLE": "1" * TARGET.portable}
    variables = {f"ATTENTION_{key}": value for key, value in settings.items()}
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT, **variables)
    site = install(tmp_path, *tmp_path.glob("*-cp39-abi3-*.whl"))
    assert [path.name for path in site.glob("attention/*.so")] == [f"{TARGET.identifier}.abi3.so"]
    assert_the_demo_runs(tmp_path)


def test_a_git_url(tmp_path):
    """Without the kernels, which would take as long as the whole build."""
    install(tmp_path, f"git+{commit_a_copy(tmp_path / 'checkout').as_uri()}", ATTENTION_CUDA="none")
    assert_the_demo_runs(tmp_path)


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_the_oldest_kernels_loads_the_build(tmp_path, backend):
    code = (
        "import kernels, pathlib, torch\n"
        f"lib = kernels.get_local_kernel(pathlib.Path({str(BUILD)!r}), backend={backend!r})\n"
        "print(kernels.__version__, lib.attention(torch.ones(1, 1), torch.ones(1, 1), torch.ones(1, 1) * 3).item())"
    )
    site = install(tmp_path, "kernels==0.16.2", "kernels-data==0.16.2")
    assert python("-c", code, cwd=tmp_path, PYTHONPATH=site).split() == ["0.16.2", "3.0"]
