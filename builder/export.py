"""Compiles CuTe DSL instances without a GPU: `python -m builder.export CUDA_MAJOR DIRECTORY NAME...`.

They must have one architecture. For each it writes NAME.o, NAME.json (its row of the kernel table) and NAME.d; and for
the tests, NAME.cubin and NAME.ptx.
"""

import importlib
import inspect
import json
import os
import platform
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

from cute_kernels.instances import INSTANCES

from .manifest import BuildError

# Exported objects call private functions of this exact version: see csrc/launcher/dsl_runtime.cpp.
DSL_VERSION = "4.9.0"


def _scalars(kind: type) -> list[type]:
    """A NamedTuple is passed as its fields."""
    if not issubclass(kind, tuple):
        return [kind]
    return [scalar for field in kind.__annotations__.values() for scalar in _scalars(field)]


def _names(fields: dict[str, Any]) -> str:
    """Spell out the names as `Kernel::parameters` in csrc/launcher/kernel_table.h has them."""
    return "".join(
        f"{name}{{{_names(kind.__annotations__)}}}" if issubclass(kind, tuple) else f"{name} "
        for name, kind in fields.items()
    )


def _zero(kind: Any) -> Any:
    return kind(*map(_zero, kind.__annotations__.values())) if hasattr(kind, "_fields") else kind(0)


def _import_dsl(cuda_major: str) -> Any:
    """It has a compiler for each major CUDA version, and no setting to choose one. So it is shown only that one."""
    if version("nvidia-cutlass-dsl") != DSL_VERSION:
        raise BuildError(f"nvidia-cutlass-dsl is {version('nvidia-cutlass-dsl')}; install {DSL_VERSION}")
    iterdir, stem, wanted = Path.iterdir, "_cutlass_ir.cu", f"_cutlass_ir.cu{cuda_major}."

    def shown(folder: Path) -> list[Path]:
        return [x for x in iterdir(folder) if x.name.startswith(wanted) or not x.name.startswith(stem)]

    with mock.patch.object(Path, "iterdir", shown):
        return importlib.import_module("cutlass")


def export(name: str, cuda_major: str, directory: Path) -> None:
    instance = next(instance for instance in INSTANCES if instance.name == name)
    arch = "sm_" + instance.arch.replace(".", "")
    # The DSL reads this as it is imported.
    os.environ["CUTE_DSL_ARCH"] = arch
    cutlass = _import_dsl(cuda_major)
    from cutlass.cute.runtime import make_fake_stream

    launch = importlib.import_module(f"cute_kernels.{instance.module}").launch
    _, *declared, _ = inspect.signature(launch).parameters.values()
    parameters = [x.annotation for x in declared]
    types = [scalar for kind in parameters for scalar in _scalars(kind)]
    integers, floats = types.count(cutlass.Int64), types.count(cutlass.Float32)
    if types != [cutlass.Int64] * integers + [cutlass.Float32] * floats:
        raise BuildError(
            f"{instance.module}.launch must take its instance, Int64s, Float32s and a stream, in that order"
        )

    # By default the host code would use every instruction of the build machine's processor.
    host = f"llvm -mtriple={platform.machine()}-unknown-linux-gnu -mcpu=generic"
    with tempfile.TemporaryDirectory() as scratch:
        options = f"--gpu-arch {arch} --host-target '{host}' --keep-cubin --keep-ptx --dump-dir '{scratch}'"
        # The zeros only give the types: all of them are run-time arguments.
        compiled = cutlass.cute.compile(launch, instance, *map(_zero, parameters), make_fake_stream(), options=options)
        (directory / f"{name}.o").write_bytes(compiled.dump_to_object(name))
        for kind in ("cubin", "ptx"):
            shutil.copy(next(Path(scratch).glob(f"*.{kind}")), directory / f"{name}.{kind}")

    symbol = f"_mlir_{name}__mlir_ciface_{compiled.function_name}"
    names = _names({x.name: x.annotation for x in declared})
    row = {"name": name, "symbol": symbol, "integers": integers, "floats": floats, "parameters": names}
    (directory / f"{name}.json").write_text(json.dumps(row))
    modules = [module for key, module in sys.modules.items() if key.startswith("cute_kernels") or key == "cutlass"]
    paths = [str(path).replace(" ", r"\ ") for path in (directory / f"{name}.o", *(x.__file__ for x in modules))]
    (directory / f"{name}.d").write_text(f"{paths[0]}: {' '.join(paths[1:])}\n")


if __name__ == "__main__":
    for each in sys.argv[3:]:
        export(each, sys.argv[1], Path(sys.argv[2]))
