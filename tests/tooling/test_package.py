"""The built variants, as `kernels` and a new process meet them."""

import ast
import importlib
import json
import sys
import tomllib
from pathlib import Path

import kernels
import pytest
import torch
from oracle import check, make_qkv
from sage_oracle import FP8_MMA, FP16, SM90

from builder.manifest import ROOT

MODULES = ("layers", "rotary", "bert_padding", "flash3", "flash_mla")


def test_the_version_is_the_wheel_s(lib):
    assert lib.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_public_names(lib):
    sage = ["sageattn", "sageattn_varlen", FP16, FP8_MMA, SM90]
    helpers = ["per_block_int8", "per_warp_int8", "per_thread_int8", "sub_mean", "per_channel_fp8"]
    exact = ["attention", "explain", "softmax_attention", "scaled_dot_product_attention", "merge_attention_states"]
    flash = [
        f"flash_attn_{varlen}{packed}func" for varlen in ("", "varlen_") for packed in ("", "qkvpacked_", "kvpacked_")
    ]
    exact += [*flash, "flash_attn_with_kvcache", "ring_attention"]
    exact += ["Mask", "prepare_mask", "select_blocks", "flex_attention"]
    assert set(lib.__all__) == {
        *exact,
        "ops",
        *MODULES,
        "patch_sdpa",
        "install_aliases",
        "diagnose",
        "forward_ops",
        "use_attention",
        "use_sageattn",
        "restore_attention",
        "mla_paged_prefill",
        "mla_paged_decode",
        "topk_attention",
        "indexer_logits",
        *sage,
        *helpers,
    }
    assert all(callable(getattr(lib, name)) for name in lib.__all__ if name not in ("ops", *MODULES))
    assert set(lib.__all__) <= set(dir(lib))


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
