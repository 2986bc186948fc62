"""Finding a CUDA toolkit: the system's, or else NVIDIA's wheels."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .manifest import BuildError


@dataclass(frozen=True)
class Toolkit:
    root: Path
    version: tuple[int, int]
    runtime: Path  # libcudart


def find_toolkit(version: str) -> Toolkit:
    """A toolkit of the same major version as torch's CUDA, such as "13.0"."""
    major = int(version.split(".")[0])
    wheels = Path(sysconfig.get_path("purelib")) / "nvidia" / f"cu{major}"
    for root in (*_system_roots(), wheels):
        if toolkit := inspect_toolkit(root, major):
            return toolkit
    print(f"No CUDA {major} toolkit found: installing NVIDIA's wheels.", flush=True)
    subprocess.run([sys.executable, "-m", "pip", "install", f"cuda-toolkit[nvcc,cudart,cccl]=={version}.*"], check=True)
    if toolkit := inspect_toolkit(wheels, major):
        return toolkit
    raise BuildError(f"the wheels left no toolkit in {wheels}; set CUDA_HOME to a CUDA {major} toolkit")


def inspect_toolkit(root: Path, major: int) -> Toolkit | None:
    header = root / "include" / "cuda_runtime_api.h"
    runtime = next(root.glob(f"lib*/libcudart.so.{major}"), None)
    if runtime is None or not header.is_file() or not (root / "bin" / "nvcc").is_file():
        return None
    found = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", header.read_text())
    return Toolkit(root, (major, int(found[1]) % 1000 // 10), runtime) if found else None


def _system_roots() -> Iterator[Path]:
    """CUDA_HOME, when set, is the only one."""
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home)
        return
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield Path("/usr/local/cuda")
