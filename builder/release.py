"""Whether `build/` is fit to publish."""

import json
import subprocess
from pathlib import Path

from kernel_abi_check import ObjectFile

from .manifest import BUILD, ROOT, BuildError, Manifest
from .target import Target, archs_for
from .variant import file_digests

MAX_BYTES = 50 * 10**6
OLDEST_PYTHON, MANYLINUX = "3.9", "manylinux_2_28"


def committed_revision() -> str:
    if changed := _git("status", "--porcelain"):
        raise BuildError(f"the checkout has uncommitted changes; commit or remove them:\n{changed}")
    return _git("rev-parse", "HEAD")


def release_files(manifest: Manifest, cudas: list[str]) -> dict[str, Path]:
    """By their path in the repository, after checking every variant."""
    targets = (Target(manifest), *(Target(manifest, cuda, archs_for(manifest, cuda), portable=True) for cuda in cudas))
    paths = [target.variant / name for target in targets for name in _checked_files(target)]
    return {path.relative_to(BUILD.parent).as_posix(): path for path in paths}


def abi_faults(extension: Path) -> list[str]:
    binary = ObjectFile(extension)
    return [x.name for x in (*binary.check_python_abi(OLDEST_PYTHON), *binary.check_manylinux(MANYLINUX))]


def _checked_files(target: Target) -> list[str]:
    variant = target.variant

    def refusal(fault: str) -> BuildError:
        return BuildError(f"build/{variant.name} {fault}; run `make release`")

    if not (variant / "metadata.json").is_file():
        raise refusal("is missing")
    metadata, digests = json.loads((variant / "metadata.json").read_text()), file_digests(variant)
    if missing := [arch for arch in target.archs if arch not in metadata["backend"]["archs"]]:
        raise refusal(f"lacks the architectures {', '.join(missing)}")
    if metadata["id"] != target.identifier:
        raise refusal("is not a release build of these sources")
    if digests != metadata["digest"]["files"]:
        raise refusal("was changed after it was built")
    if faults := [name for extension in variant.glob("*.so") for name in abi_faults(extension)]:
        raise BuildError(f"build/{variant.name} breaks ABI3 or {MANYLINUX} with {', '.join(faults)}")
    if (size := sum((variant / name).stat().st_size for name in digests)) >= MAX_BYTES:
        raise BuildError(f"build/{variant.name} has {size / 1e6:.1f} MB; it must stay under {MAX_BYTES / 1e6:.0f}")
    return [*digests, "metadata.json"]


def _git(*arguments: str) -> str:
    result = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        raise BuildError(f"a release is made from a git checkout: {result.stderr.strip()}")
    return result.stdout.rstrip()
