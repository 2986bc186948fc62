"""build.toml: the one list of sources, architectures and flags."""

import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CACHE = ROOT / ".cache"


class BuildError(Exception):
    """A fault that the message alone lets the user mend."""


def exit_on_error(main: Callable[[], None]) -> None:
    try:
        main()
    except BuildError as error:
        sys.exit(f"error: {error}")


@dataclass(frozen=True)
class CudaSource:
    path: Path
    archs: tuple[str, ...]
    flags: tuple[str, ...]

    def nvcc_flags(self, ptx: bool = False) -> list[str]:
        codes, kind = [arch.replace(".", "") for arch in self.archs], "compute" if ptx else "sm"
        return [*self.flags, *(f"-gencode=arch=compute_{code},code={kind}_{code}" for code in codes)]


@dataclass(frozen=True)
class Manifest:
    root: Path
    name: str
    version: int
    license: str
    repo_id: str
    torch_abi: tuple[int, int]
    archs: tuple[str, ...]
    sources: tuple[Path, ...]
    cuda_sources: tuple[CudaSource, ...]
    includes: tuple[Path, ...]
    cxx_flags: tuple[str, ...]

    @property
    def package(self) -> Path:
        return self.root / "torch-ext" / self.name

    def select_archs(self, requested: str) -> tuple[str, ...]:
        """The architectures in a list such as "8.0,9.0a"; all of them if it is empty."""
        wanted = requested.replace(",", " ").replace(";", " ").split()
        for arch in wanted:
            if arch not in self.archs:
                raise BuildError(f"there are no kernels for architecture {arch}; choose from {', '.join(self.archs)}")
        return tuple(arch for arch in self.archs if not wanted or arch in wanted)


def read_manifest(root: Path = ROOT) -> Manifest:
    config = tomllib.loads((root / "build.toml").read_text())
    general, binding, kernels = config["general"], config["torch"], config["kernel"].values()
    major, minor = binding["stable-abi"]["cuda"].split(".")
    archs = {arch for kernel in kernels for arch in kernel["cuda-capabilities"]}
    return Manifest(
        root=root,
        name=general["name"],
        version=general["version"],
        license=general["license"],
        repo_id=general["hub"]["repo-id"],
        torch_abi=(int(major), int(minor)),
        archs=tuple(sorted(archs, key=lambda arch: float(arch.rstrip("af")))),
        sources=tuple(root / path for table in (binding, *kernels) for path in table["src"]),
        cuda_sources=tuple(
            CudaSource(root / path, tuple(kernel["cuda-capabilities"]), tuple(kernel["cuda-flags"]))
            for kernel in kernels
            for path in kernel["src"]
            if path.endswith(".cu")
        ),
        includes=tuple(dict.fromkeys(root / path for table in (binding, *kernels) for path in table["include"])),
        cxx_flags=tuple(binding["cxx-flags"]),
    )
