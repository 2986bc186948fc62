"""A source tree that needs no code generation: `python -m builder.stage DIRECTORY`.

It holds the exported CuTe DSL kernels, and a build.toml that lists them. Our build and kernel-builder both compile it.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import tomlkit

from cute_kernels.instances import ARCHS, INSTANCES

from .compress import with_ptx
from .manifest import ROOT, BuildError, Manifest, exit_on_error, read_manifest
from .run_cmake import run_cmake
from .table import table_source
from .target import add_arguments, archs_for, cache_of, own_cuda, parse_cudas
from .toolkit import find_toolkit

TABLE = "exported/kernel_table.cpp"
MARK = ".staged"
# Importing the DSL takes half as long as compiling an instance.
BATCH_SIZE = 10


def exports_of(cuda: str) -> Path:
    return cache_of(cuda) / "exported"


def stage(manifest: Manifest, cuda: str, archs: tuple[str, ...], tree: Path, ptx: bool = False) -> None:
    """Files that are up to date keep their times, so that a build of the tree is incremental."""
    if tree.exists() and not (tree / MARK).exists() and (tree.is_file() or any(tree.iterdir())):
        raise BuildError(f"{tree} exists and is not a staged tree; choose a new or empty directory")
    served, exports = {ARCHS[int(arch.partition(".")[0])] for arch in archs}, exports_of(cuda)
    instances = [instance for instance in INSTANCES if instance.arch in served]
    names = [instance.name for instance in instances]
    settings = {"PYTHON": sys.executable, "ROOT": ROOT, "CUDA_MAJOR": cuda.partition(".")[0]}
    settings["FATBINARY"] = fatbinary = find_toolkit(cuda).nvcc.with_name("fatbinary")
    run_cmake("export", exports, {"BATCHES": _batches(instances), **{key: [value] for key, value in settings.items()}})

    objects = {
        f"exported/{name}.o": with_ptx(name, fatbinary, exports)
        if ptx
        else (exports / "compressed" / f"{name}.o").read_bytes()
        for name in names
    }
    rows = [json.loads((exports / f"{name}.json").read_text()) for name in names]
    copied = (*manifest.sources, *manifest.package.rglob("*.py"), *(ROOT / x for x in ("flake.nix", "LICENSE")))
    files = {
        MARK: b"",
        "build.toml": _build_toml([TABLE, *objects], cuda, archs).encode(),
        TABLE: table_source(rows).encode(),
        **objects,
        **{path.relative_to(ROOT).as_posix(): path.read_bytes() for path in copied},
    }
    _synchronize(tree, files)


def _batches(instances: list[Any]) -> list[str]:
    """One process exports each. Its instances have one architecture, and depend on the same files."""
    alike = defaultdict(list)
    for instance in instances:
        alike[instance.arch, instance.module].append(instance.name)
    return [",".join(x[first : first + BATCH_SIZE]) for x in alike.values() for first in range(0, len(x), BATCH_SIZE)]


def _build_toml(generated: list[str], cuda: str, archs: tuple[str, ...]) -> str:
    config = tomlkit.parse((ROOT / "build.toml").read_text()).unwrap()
    # The CPU variant has nothing to compile, and the objects need a driver of their own major version.
    config["general"] |= {"backends": ["cuda"], "cuda": {"minver": cuda, "maxver": f"{cuda.partition('.')[0]}.9"}}
    config["torch"]["src"] += generated
    for kernel in config["kernel"].values():
        kernel["cuda-capabilities"] = [arch for arch in kernel["cuda-capabilities"] if arch in archs]
        if not kernel["cuda-capabilities"]:
            kernel["src"] = [path for path in kernel["src"] if not path.endswith(".cu")]
    return tomlkit.dumps(config)


def _synchronize(tree: Path, files: dict[str, bytes]) -> None:
    """A flake needs a git repository, so one that was made in the tree stays, and so does the flake's lock."""
    for path in list(tree.rglob("*")):
        name = path.relative_to(tree)
        if path.is_file() and name.as_posix() not in files and name.parts[0] not in (".git", "flake.lock"):
            path.unlink()
    for relative, content in files.items():
        path = tree / relative
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m builder.stage", description="Stage a tree for kernel-builder.")
    parser.add_argument("directory", type=Path)
    add_arguments(parser)
    arguments, manifest = parser.parse_args(), read_manifest()
    cudas = parse_cudas(arguments.cuda or own_cuda() or "")
    if len(cudas) != 1:
        raise BuildError("a staged tree serves one CUDA version; name it, such as 13.0")
    stage(manifest, cudas[0], archs_for(manifest, cudas[0], arguments.archs), arguments.directory)
    print("Staged", arguments.directory)


if __name__ == "__main__":
    exit_on_error(main)
