"""The built variants, as `kernels` and a new process meet them."""

import ast
import importlib
import json
import subprocess
import sys
from pathlib import Path

import kernels
import pytest
import torch
from oracle import check, make_qkv
from sage_oracle import FP8_MMA, FP16, SM90

from builder.extension import require_resolved
from builder.manifest import ROOT, BuildError, read_manifest
from builder.toolkit import inspect_toolkit


def test_public_names(lib):
    sage = ["sageattn", "sageattn_varlen", FP16, FP8_MMA, SM90]
    helpers = ["per_block_int8", "per_warp_int8", "per_thread_int8", "sub_mean", "per_channel_fp8"]
    exact = ["attention", "explain", "softmax_attention", "scaled_dot_product_attention", "merge_attention_states"]
    flash = [
        f"flash_attn_{varlen}{packed}func" for varlen in ("", "varlen_") for packed in ("", "qkvpacked_", "kvpacked_")
    ]
    exact += [*flash, "flash_attn_with_kvcache"]
    assert set(lib.__all__) == {*exact, "ops", "mla_paged_prefill", "mla_paged_decode", *sage, *helpers}
    assert all(callable(getattr(lib, name)) for name in lib.__all__ if name != "ops")


def test_importing_the_compatibility_package_keeps_the_function(lib):
    function = lib.attention
    assert importlib.import_module(f"{lib.__name__}.attention").attention is function
    assert lib.attention is function


def test_the_compatibility_package_loads_alone(lib, run_python):
    code = "import sys; sys.path.insert(0, sys.argv[1]); from attention import attention; print(attention.__name__)"
    assert run_python("-c", code, str(Path(lib.__file__).parent)).strip() == "attention"


def test_the_cpu_variant_loads_beside_the_other(lib):
    # In kernels 0.16, `get_kernel` ignores the back end of a local build.
    cpu = kernels.get_local_kernel(Path(lib.__file__).parents[1], backend="cpu")
    assert Path(cpu.__file__).parent.name == "torch-cpu"
    inputs = make_qkv("cpu")
    assert torch.equal(check(cpu, *inputs)[0], lib.attention(*inputs))
    assert "sm90" in str(cpu.explain(*make_qkv("meta")))


def test_metadata_and_build_toml_satisfy_kernels(lib):
    rust = pytest.importorskip("kernels._rust", reason="needs kernels 0.19")
    rust.Build.open(ROOT)
    for path in Path(lib.__file__).parent.parent.glob("*/metadata.json"):
        digest = rust.Metadata.read_from_file(path).digest
        digest.validate(rust.Digest.hash_variant(digest.algorithm, path.parent))
        assert json.loads(path.read_text())["version"] == 1


def test_shipped_python_is_3_9_and_needs_only_torch(lib):
    for path in Path(lib.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and node.level == 0 else []
            assert {name.partition(".")[0] for name in names} <= {"torch", *sys.stdlib_module_names}, path


FIRST_CALL = """
import sys, torch
from builder.extension import require_resolved
from builder.local import load_build
lib = load_build()
x = torch.randn(2, 130, 4, 64, device=sys.argv[1], dtype=torch.bfloat16)
"""


def test_an_eager_call_imports_no_compiler(run_python, device):
    code = FIRST_CALL + "lib.attention(x.requires_grad_(), x, x); print('torch._dynamo' in sys.modules)"
    assert run_python("-c", code, device).strip() == "False"


def test_compiles_as_a_process_s_first_call(run_python, device):
    code = FIRST_CALL + (
        "out = torch.compile(lib.attention, fullgraph=True, dynamic=True)(x, x, x, causal=True)\n"
        "print(torch.equal(out, lib.attention(x, x, x, causal=True)))"
    )
    assert run_python("-c", code, device).strip() == "True"


@pytest.mark.gpu
def test_is_captured_as_a_process_s_first_call(run_python):
    code = FIRST_CALL + (
        "graph = torch.cuda.CUDAGraph()\n"
        "with torch.cuda.graph(graph): out = lib.attention(x, x, x)\n"
        "graph.replay()\n"
        "print(torch.equal(out, lib.attention(x, x, x)))"
    )
    assert run_python("-c", code, "cuda").strip() == "True"


def test_the_demo_runs(run_python):
    report = dict(line.split(maxsplit=1) for line in run_python("examples/demo.py").splitlines())
    assert float(report["error"].split()[0]) < torch.finfo(torch.bfloat16).eps / 2
    assert {"kernel", "time"} <= report.keys()


def first_example(page):
    return (ROOT / page).read_text().partition("```python\n")[2].partition("```")[0]


def test_the_readme_s_example_runs(lib, run_python):
    """Loading `lib` has set LOCAL_KERNELS."""
    example = first_example("README.md")
    assert run_python("-c", f"{example}print(out.shape)").splitlines()[-1] == "torch.Size([2, 1024, 8, 128])"


def test_the_cache_example_appends(lib, device):
    exec(first_example("docs/flash.md"), names := {"lib": lib, "torch": torch, "device": device})
    assert torch.equal(names["k_cache"][[3, 4], [4, 8]], names["k"][:, 0])


def test_archs_are_chosen_from_build_toml():
    manifest = read_manifest()
    assert manifest.select_archs("") == manifest.archs
    assert manifest.select_archs("9.0a") == ("9.0a",)
    with pytest.raises(BuildError, match=r"architecture 7\.5; choose from .*9\.0a"):
        manifest.select_archs("9.0a,7.5")


def test_a_call_that_nothing_forwards_fails_the_build(tmp_path):
    library = tmp_path / "stray.so"
    source = (
        "int _cudaStray(), PyErr_Occurred(), getpid(); int f() { return _cudaStray() + PyErr_Occurred() + getpid(); }"
    )
    subprocess.run(["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    with pytest.raises(BuildError, match="undefined symbols _cudaStray;"):
        require_resolved(library)


def test_a_toolkit_must_be_whole_and_of_torch_s_major_version(tmp_path):
    files = {"include/cuda_runtime_api.h": "#define CUDART_VERSION  13020", "lib/libcudart.so.13": "", "bin/nvcc": ""}
    for name, text in files.items():
        assert inspect_toolkit(tmp_path, 13) is None
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert inspect_toolkit(tmp_path, 13).version == (13, 2)
    assert inspect_toolkit(tmp_path, 12) is None
