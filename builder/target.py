"""What a variant is built for, and all that follows from that."""

import argparse
import hashlib
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from .manifest import BUILD, CACHE, ROOT, BuildError, Manifest

RELEASED_CUDAS = ("13.0", "12.8", "12.6")
OLDEST_CUDA = (12, 6)
# The first that knows 10.0 and 12.0.
BLACKWELL_CUDA = (12, 8)


@dataclass(frozen=True)
class Target:
    manifest: Manifest
    cuda: str | None = None  # such as "13.0"; None for the CPU variant
    archs: tuple[str, ...] = ()
    portable: bool = False  # whether it is compiled against manylinux_2_28's libraries
    ptx: bool = False  # whether it holds its one architecture's PTX, which any later GPU can run, and no machine code

    @property
    def variant(self) -> Path:
        if self.cuda is None:
            return BUILD / "torch-cpu"
        abi = "{}{}".format(*self.manifest.torch_abi)
        folder = CACHE / "ptx" / self.archs[0] if self.ptx else BUILD
        return folder / f"torch-stable-abi{abi}-cu{self.cuda.replace('.', '')}-{platform.machine()}-linux"

    @property
    def identifier(self) -> str:
        """The module name and op namespace: it changes with any source or setting."""
        manifest = self.manifest
        inputs = {*manifest.package.rglob("*.py"), ROOT / "build.toml", *(ROOT / "builder").glob("*.py")}
        if self.cuda:
            inputs |= {*manifest.sources, *(ROOT / "cute_kernels").rglob("*.py"), *(ROOT / "builder").rglob("*.txt")}
        digest = hashlib.sha256(repr((self.cuda, self.archs, self.portable, self.ptx)).encode())
        for path in sorted(inputs):
            digest.update(f"{path.relative_to(ROOT)}\0".encode() + path.read_bytes())
        return f"_{manifest.name}_{'cuda' if self.cuda else 'cpu'}_{digest.hexdigest()[:12]}"


def cache_of(cuda: str) -> Path:
    return CACHE / f"cuda-{cuda}"


def parse_cudas(requested: str) -> list[str]:
    """The versions in a list such as "13.0,12.8"."""
    versions = requested.replace(",", " ").split()
    for version in versions:
        found = re.fullmatch(r"(\d+)\.(\d)", version)
        if not found or tuple(map(int, found.groups())) < OLDEST_CUDA:
            raise BuildError(f"there is no build for CUDA {version}; give major.minor, from 12.6 on")
    return versions


def archs_for(manifest: Manifest, cuda: str, requested: str = "") -> tuple[str, ...]:
    """Those in a list such as "8.0,9.0a" that torch for this CUDA runs on; all of them if it is empty."""
    has_blackwell = tuple(map(int, cuda.split("."))) >= BLACKWELL_CUDA
    if archs := tuple(x for x in manifest.select_archs(requested) if has_blackwell or int(x.partition(".")[0]) < 10):
        return archs
    raise BuildError(f"torch for CUDA {cuda} does not run on {requested}; that needs 12.8 or later")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--archs", default="", help='such as "9.0a"; by default, all that build.toml lists')
    parser.add_argument("--cuda", default="", help='such as "12.8"; by default, torch\'s')


def own_cuda() -> str | None:
    """That of the installed torch, if the CUDA variant can be built with it."""
    import torch

    return torch.version.cuda if platform.system() == "Linux" else None


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()
