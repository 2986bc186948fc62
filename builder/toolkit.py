"""Finding the compilers: the system's, or else ones installed into the cache."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import conda
from .manifest import BuildError
from .target import cache_of


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    include: Path
    runtime: Path  # libcudart


def toolkit_version(cuda: str) -> str:
    """Before 12.9, nvcc serializes the wgmma of our C++ kernels. The runtimes from 12.6 on run what 12.9 compiles."""
    return "12.9" if cuda.startswith("12.") else cuda


def find_toolkit(cuda: str) -> Toolkit:
    version = toolkit_version(cuda)
    major = version.partition(".")[0]
    wheels = cache_of(version) / "wheels"
    for root in (*_system_roots(), *(Path(site, "nvidia", f"cu{major}") for site in (str(wheels), *sys.path))):
        if toolkit := inspect_toolkit(root, version):
            return toolkit
    if wanted := toolkit_wheels(version):
        print(f"No CUDA {version} toolkit found: installing NVIDIA's wheels.", flush=True)
        subprocess.run([sys.executable, "-m", "pip", "install", "--upgrade", "--target", str(wheels), *wanted])
        root = wheels / "nvidia" / f"cu{major}"
    else:
        root = conda.install(f"cuda-{version}", *(f"cuda-{x}={version}" for x in ("nvcc-impl", "cudart-dev", "cccl")))
    if toolkit := inspect_toolkit(root, version):
        return toolkit
    raise BuildError(f"no CUDA {version} toolkit could be installed; set CUDA_HOME to one")


def toolkit_wheels(version: str) -> list[str]:
    """CUDA 12's have no nvcc."""
    return [] if version.startswith("12.") else [f"cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]=={version}.*"]


def inspect_toolkit(root: Path, version: str) -> Toolkit | None:
    major, minor = map(int, version.split("."))
    base, nvcc = next(root.glob("targets/*"), root), root / "bin" / "nvcc"
    header, runtime = base / "include" / "cuda_runtime_api.h", next(base.glob(f"lib*/libcudart.so.{major}"), None)
    if runtime is None or not header.is_file() or not nvcc.is_file():
        return None
    matches = re.search(rf"#define\s+CUDART_VERSION\s+{1000 * major + 10 * minor}\b", header.read_text())
    return Toolkit(nvcc, header.parent, runtime) if matches else None


def find_compiler(portable: bool) -> Path:
    """A system's g++ binds to the system's glibc, which may be newer than a user's."""
    if portable:
        machine = platform.machine()
        subdir = "linux-64" if machine == "x86_64" else f"linux-{machine}"
        prefix = conda.install("compiler", f"gxx_impl_{subdir}=13", f"sysroot_{subdir}=2.28")
        return prefix / "bin" / f"{machine}-conda-linux-gnu-g++"
    if found := shutil.which("g++"):
        return Path(found)
    raise BuildError("g++ is missing; install version 11 or later")


def _system_roots() -> Iterator[Path]:
    """CUDA_HOME, when set, is the only one."""
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home)
        return
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield Path("/usr/local/cuda")
