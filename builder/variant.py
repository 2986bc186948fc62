"""Assembling one `build/<variant>/` as `kernels` loads it."""

import base64
import hashlib
import json
import shutil
from pathlib import Path

from .manifest import CACHE
from .target import Target

_OPS = """\
import torch
{load_extension}
ops = torch.ops.{id}


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{id}::{{op_name}}"
"""

_COMPATIBILITY = '''\
"""For loaders that import `<variant>/{name}` and not the variant itself."""

import importlib.util
import sys
from pathlib import Path

_ID = "{id}"
if _ID not in sys.modules:
    _spec = importlib.util.spec_from_file_location(_ID, Path(__file__).parent.parent / "__init__.py")
    sys.modules[_ID] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_ID])

__all__ = sys.modules[_ID].__all__
globals().update({{name: getattr(sys.modules[_ID], name) for name in __all__}})
'''


def assemble(target: Target, extension: Path | None) -> Path:
    """Made aside and moved in whole, so that a failed build leaves the last one usable."""
    manifest, identifier, staged = target.manifest, target.identifier, CACHE / "assembling" / target.variant.name
    shutil.rmtree(staged, ignore_errors=True)
    shutil.copytree(manifest.package, staged, ignore=shutil.ignore_patterns("__pycache__", "*.pyi"))
    # A wheel holds one variant, which must also serve a CPU build of torch.
    load_extension = f"\nif torch.version.cuda:\n    from . import {identifier}  # noqa: F401\n" if extension else ""
    (staged / "_ops.py").write_text(_OPS.format(id=identifier, load_extension=load_extension))
    (staged / manifest.name).mkdir()
    (staged / manifest.name / "__init__.py").write_text(_COMPATIBILITY.format(id=identifier, name=manifest.name))
    if extension:
        shutil.copy(extension, staged / f"{identifier}.abi3.so")

    metadata = {
        "name": manifest.name,
        "id": identifier,
        "version": manifest.version,
        "license": manifest.license,
        "python-depends": [],
        "backend": _backend(target),
        "digest": {"algorithm": "sha256", "files": file_digests(staged)},
    }
    (staged / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")

    target.variant.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(target.variant, ignore_errors=True)
    return Path(shutil.move(staged, target.variant))


def _backend(target: Target) -> dict[str, object]:
    if target.cuda is None:
        return {"type": "cpu"}
    return {"type": "cuda", "archs": [arch + "+PTX" * target.ptx for arch in target.archs]}


def file_digests(directory: Path) -> dict[str, str]:
    return {
        path.relative_to(directory).as_posix(): base64.b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()
        for path in sorted(directory.rglob("*"))
        if path.is_file() and path.suffix != ".pyc" and path != directory / "metadata.json"
    }
