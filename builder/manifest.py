"""build.toml: the one list of sources, architectures and flags."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CACHE = ROOT / ".cache"


class BuildError(Exception):
    """A fault that the message alone lets the user mend."""


@dataclass(frozen=True)
class CudaSource:
    path: Path
    archs: tuple[str, ...]
    flags: tuple[str, ...]

    def nvcc_flags(self, selected: tuple[str, ...]) -> list[str]:
        """Empty if the source serves none of the selected architectures."""
        codes = [arch.replace(".", "") for arch in self.archs if arch in selected]
        return [*self.flags, *(f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes)] if codes else []


@dataclass(frozen=True)
class Manifest:
    name: str
    version: int
    license: str
    torch_abi: tuple[int, int]
    archs: tuple[str, ...]
    sources: tuple[Path, ...]
    cuda_sources: tuple[CudaSource, ...]
    includes: tuple[Path, ...]
    cxx_flags: tuple[str, ...]

    @property
    def package(self) -> Path:
        return ROOT / "torch-ext" / self.name

    def select_archs(self, requested: str) -> tuple[str, ...]:
        """The architectures in a list such as "8.0,9.0a"; all of them if it is empty."""
        wanted = requested.replace(",", " ").replace(";", " ").split()
        for arch in wanted:
            if arch not in self.archs:
                raise BuildError(f"there are no kernels for architecture {arch}; choose from {', '.join(self.archs)}")
        return tuple(arch for arch in self.archs if not wanted or arch in wanted)


def read_manifest() -> Manifest:
    config = tomllib.loads((ROOT / "build.toml").read_text())
    general, binding, kernels = config["general"], config["torch"], config["kernel"].values()
    major, minor = binding["stable-abi"]["cuda"].split(".")
    archs = {arch for kernel in kernels for arch in kernel["cuda-capabilities"]}
    return Manifest(
        name=general["name"],
        version=general["version"],
        license=general["license"],
        torch_abi=(int(major), int(minor)),
        archs=tuple(sorted(archs, key=lambda arch: float(arch.rstrip("af")))),
        sources=tuple(ROOT / path for table in (binding, *kernels) for path in table["src"]),
        cuda_sources=tuple(
            CudaSource(ROOT / path, tuple(kernel["cuda-capabilities"]), tuple(kernel["cuda-flags"]))
            for kernel in kernels
            for path in kernel["src"]
            if path.endswith(".cu")
        ),
        includes=tuple(dict.fromkeys(ROOT / path for table in (binding, *kernels) for path in table["include"])),
        cxx_flags=tuple(binding["cxx-flags"]),
    )
