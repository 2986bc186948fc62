"""Compiling the CUDA extension with CMake and Ninja."""

import os
import re
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from cute_kernels.instances import ARCHS, INSTANCES

from .manifest import CACHE, ROOT, BuildError, Manifest
from .toolkit import Toolkit

DIRECTORY = CACHE / "cmake"


def compile_extension(
    manifest: Manifest, name: str, archs: tuple[str, ...], toolkit: Toolkit, torch: Path, python: Path
) -> Path:
    """Bring the extension up to date, and return its file."""
    major, minor = manifest.torch_abi
    nvcc_flags = {source.path: flags for source in manifest.cuda_sources if (flags := source.nvcc_flags(archs))}
    served = {ARCHS[int(arch.partition(".")[0])] for arch in archs}
    variables: dict[str, Iterable[object]] = {
        "PYTHON": [python],
        "EXTENSION_NAME": [name],
        "TORCH_ABI": [f"0x{major:02x}{minor:02x}{0:012x}"],
        "INSTANCES": [instance.name for instance in INSTANCES if instance.arch in served],
        "SOURCES": [path for path in manifest.sources if path.suffix == ".cpp"],
        "NVCC": [toolkit.root / "bin" / "nvcc"],
        "CUDA_SOURCES": nvcc_flags,
        "CUDA_FLAGS": [" ".join(flags) for flags in nvcc_flags.values()],
        "INCLUDES": manifest.includes,
        "SYSTEM_INCLUDES": [torch / "include", toolkit.root / "include", sysconfig.get_path("include")],
        "CXX_FLAGS": manifest.cxx_flags,
        "LIBRARIES": [toolkit.runtime, torch / "lib" / "libtorch_cpu.so", torch / "lib" / "libtorch_cuda.so"],
    }
    definitions = [f"-D{key}={';'.join(map(str, values))}" for key, values in variables.items()]
    _cmake("-S", str(ROOT / "builder"), "-B", str(DIRECTORY), "-G", "Ninja", "--log-level=WARNING", *definitions)
    _cmake("--build", str(DIRECTORY))
    extension = DIRECTORY / "extension.so"
    require_resolved(extension)
    return extension


def require_resolved(extension: Path) -> None:
    """The linker must let Python's symbols stay undefined, and so would miss a call that nothing forwards."""
    listing = subprocess.run(["nm", "-Du", extension], capture_output=True, text=True, check=True).stdout
    # A symbol of the C, C++ or CUDA runtime has a version after an @.
    missing = re.findall(r" U (?!_?Py|aoti_torch_|torch_)([^@\s]+)$", listing, re.MULTILINE)
    if missing:
        raise BuildError(f"undefined symbols {', '.join(missing)}; see csrc/launcher/dsl_runtime.cpp")


def _cmake(*arguments: str) -> None:
    # The environment's own cmake and ninja come first, whether or not it is activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if subprocess.run(["cmake", *arguments], env={**os.environ, "PATH": path}).returncode != 0:
        raise BuildError("compiling failed; the cause is above")
