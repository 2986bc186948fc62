"""Compresses an exported object's GPU code: `python -m builder.compress NAME FATBINARY DIRECTORY`.

Reads NAME.o and NAME.cubin, and writes compressed/NAME.o. The driver unpacks a kernel as it loads it.
"""

import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from cute_kernels.instances import INSTANCES

from .manifest import BuildError

SECTION = ".lrodata"
# A driver refuses PTX that names a later version than its own. The DSL names its newest, but for 8.0 needs only this.
PTX_VERSION = "8.5"
_FATBIN_MAGIC = bytes.fromhex("50ed55ba")
# The sizes of a fatbin's header and of its content.
_FATBIN_SIZES = struct.Struct("<6xHQ")


def without_fatbin(section: bytes) -> bytes:
    """Only at the section's end can a fatbin shrink without moving a symbol."""
    start = section.find(_FATBIN_MAGIC)
    if start < 0 or start + sum(_FATBIN_SIZES.unpack_from(section, start)) != len(section):
        raise BuildError(f"an exported object's {SECTION} does not end with its GPU code; see builder/compress.py")
    return section[:start]


def compress(name: str, fatbinary: Path, directory: Path) -> None:
    _repack(name, "elf", directory / f"{name}.cubin", fatbinary, directory / "compressed" / f"{name}.o", directory)


def with_ptx(name: str, fatbinary: Path, directory: Path) -> bytes:
    """The object, with its PTX in place of its machine code."""
    with tempfile.TemporaryDirectory() as scratch:
        ptx, packed = Path(scratch, f"{name}.ptx"), Path(scratch, "object")
        ptx.write_text(re.sub(r"\.version \S+", f".version {PTX_VERSION}", (directory / ptx.name).read_text()))
        _repack(name, "ptx", ptx, fatbinary, packed, directory)
        return packed.read_bytes()


def _repack(name: str, kind: str, code: Path, fatbinary: Path, target: Path, directory: Path) -> None:
    arch = next(instance.arch for instance in INSTANCES if instance.name == name).replace(".", "")
    exported, image = directory / f"{name}.o", f"--image3=kind={kind},sm={arch},file={code.name}"
    with tempfile.TemporaryDirectory() as scratch:
        section, fatbin = Path(scratch, "section"), Path(scratch, "fatbin")
        subprocess.run([fatbinary, "-64", "--compress-all", image, f"--create={fatbin}"], cwd=code.parent, check=True)
        subprocess.run(["objcopy", "-O", "binary", f"--only-section={SECTION}", exported, section], check=True)
        section.write_bytes(without_fatbin(section.read_bytes()) + fatbin.read_bytes())
        subprocess.run(["objcopy", f"--update-section={SECTION}={section}", exported, target], check=True)


if __name__ == "__main__":
    compress(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
