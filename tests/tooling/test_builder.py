"""The builder: its settings, the staged tree, and what a release binary must be."""

import json
import subprocess
import sys
import tomllib

import kernels
import pytest
import torch
from local_build import TARGET, built_here, release_build
from oracle import make_qkv

from builder.compress import without_fatbin
from builder.extension import build, objects_of, require_resolved, tree_of
from builder.manifest import ROOT, BuildError, read_manifest
from builder.stage import MARK, stage
from builder.target import Target, archs_for, parse_cudas
from builder.toolkit import inspect_toolkit, toolkit_version


def contents(tree):
    return {path.relative_to(tree): path.read_bytes() for path in tree.rglob("*") if path.is_file()}


def compile_c(source, library):
    subprocess.run(["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    return library


def test_archs_are_chosen_from_build_toml():
    manifest = read_manifest()
    assert manifest.select_archs("") == manifest.archs
    assert manifest.select_archs("9.0a") == ("9.0a",)
    with pytest.raises(BuildError, match=r"architecture 7\.5; choose from .*9\.0a"):
        manifest.select_archs("9.0a,7.5")


@pytest.mark.parametrize("version", ["12.4", "13", "cu130", "13.0.1"])
def test_a_bad_cuda_version_is_refused(version):
    assert parse_cudas("13.0,12.8") == ["13.0", "12.8"]
    with pytest.raises(BuildError, match=f"no build for CUDA {version}"):
        parse_cudas(f"13.0 {version}")


def test_cuda_12_6_leaves_out_blackwell():
    manifest = read_manifest()
    assert [archs_for(manifest, cuda) for cuda in ("12.6", "12.8")] == [("8.0", "8.9", "9.0a"), manifest.archs]
    with pytest.raises(BuildError, match=r"CUDA 12\.6 does not run on 12\.0"):
        archs_for(manifest, "12.6", "12.0")


def test_no_variant_is_compiled_by_an_nvcc_before_12_9():
    assert [toolkit_version(cuda) for cuda in ("12.6", "12.8", "12.9", "13.0")] == ["12.9", "12.9", "12.9", "13.0"]


def test_kernel_builder_is_told_the_standard_of_every_source():
    config = tomllib.loads((ROOT / "build.toml").read_text())
    for table in (config["torch"], *config["kernel"].values()):
        for suffix, flags in ((".cpp", "cxx-flags"), (".cu", "cuda-flags")):
            assert not any(x.endswith(suffix) for x in table["src"]) or "-std=c++20" in table[flags]


def test_a_call_that_nothing_forwards_fails_the_build(tmp_path):
    source = (
        "int _cudaStray(), PyErr_Occurred(), getpid(); int f() { return _cudaStray() + PyErr_Occurred() + getpid(); }"
    )
    with pytest.raises(BuildError, match="undefined symbols _cudaStray;"):
        require_resolved(compile_c(source, tmp_path / "stray.so"))


def test_a_toolkit_must_be_whole_and_of_the_version_asked_for(tmp_path):
    files = {"include/cuda_runtime_api.h": "#define CUDART_VERSION  13020", "lib/libcudart.so.13": "", "bin/nvcc": ""}
    for name, text in files.items():
        assert inspect_toolkit(tmp_path, "13.2") is None
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert inspect_toolkit(tmp_path, "13.2").nvcc == tmp_path / "bin" / "nvcc"
    assert not any(inspect_toolkit(tmp_path, version) for version in ("13.0", "12.8"))


@pytest.mark.parametrize("section", [b"no code", bytes.fromhex("50ed55ba01001000") + bytes(8) + b"a later symbol"])
def test_only_code_at_a_section_s_end_is_replaced(section):
    with pytest.raises(BuildError, match="does not end with its GPU code"):
        without_fatbin(section)


def test_staging_spares_a_directory_that_holds_other_files(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(BuildError, match="is not a staged tree"):
        stage(read_manifest(), "13.0", ("9.0a",), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@built_here
def test_the_staged_tree_holds_only_what_it_lists_and_is_what_was_compiled(run_python, tmp_path):
    (tmp_path / MARK).touch()
    (tmp_path / "stale.o").touch()
    run_python("-m", "builder.stage", tmp_path, "--archs", ",".join(TARGET.archs))
    pytest.importorskip("kernels._rust", reason="needs kernels 0.19").Build.open(tmp_path)
    staged, files = read_manifest(tmp_path), contents(tmp_path)
    unlisted = {tmp_path / name for name in files} - {*staged.sources, *staged.package.rglob("*.py")}
    assert {path.name for path in unlisted} == {MARK, "build.toml", "flake.nix", "LICENSE"}
    assert files == contents(tree_of(TARGET.cuda))


@built_here
def test_the_compilers_read_nothing_of_the_checkout_but_the_staged_tree():
    objects, ninja = objects_of(TARGET.cuda, TARGET.portable), [sys.executable, "-m", "ninja", "-t"]
    listings = [subprocess.check_output([*ninja, *x], cwd=objects, text=True) for x in (["deps"], ["inputs", "all"])]
    read = {(objects / line.strip()).resolve() for listing in listings for line in listing.splitlines()}
    own = {path for path in read if path.is_relative_to(ROOT) and not path.relative_to(ROOT).parts[0].startswith(".")}
    assert set(read_manifest(tree_of(TARGET.cuda)).sources) <= read
    assert not own


@built_here
def test_two_cuda_builds_share_a_process(lib, internal, tmp_path):
    class Other(Target):
        identifier, variant = "_attention_cuda_other", tmp_path / TARGET.variant.name

    build(Other(**vars(TARGET)))
    other, inputs = kernels.get_local_kernel(tmp_path), make_qkv("cpu")
    extension, first = other.runtime.device.extension, internal("runtime.device").extension
    assert extension is not first
    assert other.ops.attention is not lib.ops.attention
    # Were the table of kernels shared, each build would list them twice.
    exported = subprocess.check_output(["nm", "-Dj", "--defined-only", extension.__file__], text=True)
    assert exported.split() == [f"PyInit_{Other.identifier}"]
    assert torch.equal(other.ops.attention(*inputs)[0], lib.ops.attention(*inputs)[0])


@release_build
def test_the_build_passes_the_release_checks():
    from builder.release import release_files

    files = release_files(TARGET.manifest, [TARGET.cuda])
    metadata = json.loads(files[f"build/{TARGET.variant.name}/metadata.json"].read_text())
    assert metadata["backend"]["archs"] == ["8.0", "8.9", "9.0a", "10.0", "12.0"]
    assert "PATH" not in subprocess.check_output(["readelf", "--dynamic", *TARGET.variant.glob("*.so")], text=True)


def test_the_abi_check_finds_a_private_python_symbol(tmp_path):
    release = pytest.importorskip("builder.release")
    library = compile_c("int PyFrame_New(); int f() { return PyFrame_New(); }", tmp_path / "private.so")
    assert release.abi_faults(library) == ["PyFrame_New"]
