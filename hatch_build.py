"""The wheel holds one variant, as the package `attention`. docs/install.md lists the settings."""

import os
import platform
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent))

from builder.extension import build
from builder.manifest import ROOT, BuildError, read_manifest
from builder.target import RELEASED_CUDAS, Target, archs_for, parse_cudas
from builder.toolkit import toolkit_wheels
from builder.variant import file_digests


def _target() -> Target:
    manifest, default = read_manifest(), RELEASED_CUDAS[0] if sys.platform == "linux" else "none"
    wanted = os.environ.get("ATTENTION_CUDA") or default
    if wanted == "none":
        return Target(manifest)
    if len(cudas := parse_cudas(wanted)) != 1:
        raise BuildError(f'ATTENTION_CUDA is "{wanted}"; a wheel serves one version, or "none"')
    archs = archs_for(manifest, cudas[0], os.environ.get("ATTENTION_ARCHS", ""))
    return Target(manifest, cudas[0], archs, bool(os.environ.get("ATTENTION_PORTABLE")))


class VariantHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        cuda = _target().cuda
        return [*(ROOT / "requirements-build.txt").read_text().splitlines(), *toolkit_wheels(cuda)] if cuda else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise BuildError("the package cannot be installed in editable mode; use `make build` and LOCAL_KERNELS")
        target = _target()
        variant, package = build(target), target.manifest.name
        # The subpackage of that name is for loaders that take the variant's folder.
        names = (name for name in file_digests(variant) if not name.startswith(f"{package}/"))
        build_data["force_include"] = {str(variant / name): f"{package}/{name}" for name in names}
        if target.cuda:
            system = "manylinux_2_28" if target.portable else "linux"
            build_data.update(pure_python=False, tag=f"cp39-abi3-{system}_{platform.machine()}")
