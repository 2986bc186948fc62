"""Compiling the CUDA extension from a staged tree."""

import re
import subprocess
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from .manifest import BuildError, read_manifest
from .run_cmake import run_cmake
from .stage import stage
from .target import Target, cache_of
from .toolkit import find_compiler, find_toolkit
from .variant import assemble


def tree_of(cuda: str) -> Path:
    return cache_of(cuda) / "source"


def objects_of(cuda: str, portable: bool) -> Path:
    return cache_of(cuda) / ("portable" if portable else "native")


def build(target: Target) -> Path:
    """Bring a variant up to date, and return its folder."""
    return assemble(target, _compile(target, target.cuda) if target.cuda else None)


def _compile(target: Target, cuda: str) -> Path:
    torch, toolkit, compiler = _find_torch(), find_toolkit(cuda), find_compiler(target.portable)
    tree, directory = tree_of(cuda), objects_of(cuda, target.portable)
    if target.ptx:
        tree, directory = (x.with_name(f"{x.name}-ptx-{target.archs[0]}") for x in (tree, directory))
    stage(target.manifest, cuda, target.archs, tree, target.ptx)
    staged = read_manifest(tree)
    major, minor = staged.torch_abi
    variables: dict[str, Iterable[object]] = {
        "CMAKE_CXX_COMPILER": [compiler],
        "TREE": [staged.root],
        "EXTENSION_NAME": [target.identifier],
        "TORCH_ABI": [f"0x{major:02x}{minor:02x}{0:012x}"],
        "SOURCES": [path for path in staged.sources if path.suffix in (".cpp", ".o")],
        "NVCC": [toolkit.nvcc],
        "CUDA_SOURCES": [source.path for source in staged.cuda_sources],
        "CUDA_FLAGS": [" ".join(source.nvcc_flags(target.ptx)) for source in staged.cuda_sources],
        "INCLUDES": staged.includes,
        "SYSTEM_INCLUDES": [torch / "include", toolkit.include, sysconfig.get_path("include")],
        "CXX_FLAGS": staged.cxx_flags,
        "LIBRARIES": [toolkit.runtime, torch / "lib" / "libtorch_cpu.so", torch / "lib" / "libtorch_cuda.so"],
        # manylinux_2_28's C++ runtime is older than any compiler of C++20.
        "LINK_FLAGS": ["-static-libstdc++"] * target.portable,
    }
    run_cmake("extension", directory, variables)
    require_resolved(directory / "extension.so")
    return directory / "extension.so"


def _find_torch() -> Path:
    spec = find_spec("torch")
    if spec and spec.origin and (Path(spec.origin).parent / "lib" / "libtorch_cuda.so").exists():
        return Path(spec.origin).parent
    raise BuildError("a CUDA variant needs Linux and a CUDA build of torch, of any CUDA version")


def require_resolved(extension: Path) -> None:
    """The linker must let Python's symbols stay undefined, and so would miss a call that nothing forwards."""
    listing = subprocess.run(["nm", "-Du", extension], capture_output=True, text=True, check=True).stdout
    # A symbol of the C, C++ or CUDA runtime has a version after an @.
    missing = re.findall(r" U (?!_?Py|aoti_torch_|torch_)([^@\s]+)$", listing, re.MULTILINE)
    if missing:
        raise BuildError(f"undefined symbols {', '.join(missing)}; see csrc/launcher/dsl_runtime.cpp")
