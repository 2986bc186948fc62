"""What the checkout's CUDA variant was built from, for the tests that look behind it."""

import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from builder.manifest import ROOT, read_manifest
from builder.stage import exports_of
from builder.target import Target

EXPORTED = exports_of(torch.version.cuda or "none")


def _find_target():
    manifest, cuda = read_manifest(), torch.version.cuda
    path = Target(manifest, cuda).variant / "metadata.json"
    if not (cuda and path.exists() and EXPORTED.exists()):
        return None
    metadata = json.loads(path.read_text())
    candidates = (Target(manifest, cuda, tuple(metadata["backend"]["archs"]), portable) for portable in (True, False))
    return next((x for x in candidates if x.identifier == metadata["id"]), None)


TARGET = _find_target()
HAS_ALL_ARCHS = TARGET is not None and TARGET.archs == TARGET.manifest.archs
built_here = pytest.mark.skipif(TARGET is None, reason="needs a CUDA variant that was built here, from these sources")
release_build = pytest.mark.skipif(
    not (HAS_ALL_ARCHS and TARGET.portable),
    reason="needs a portable build for all architectures",
)


def tool(name):
    return shutil.which(name) or Path(find_spec("triton").origin).parent / "backends/nvidia/bin" / name


def git(directory, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run([*command, *arguments], cwd=directory, capture_output=True, text=True, check=True).stdout


def commit_a_copy(directory):
    """Of the working tree, uncommitted changes included."""
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name, follow_symlinks=False)
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        git(directory, *arguments)
    return directory
