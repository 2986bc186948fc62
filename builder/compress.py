"""Compresses an exported object's GPU code: `python -m builder.compress NAME FATBINARY DIRECTORY`.

Reads NAME.o and NAME.cubin, and writes compressed/NAME.o. The driver unpacks a kernel as it loads it.
"""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from cute_kernels.instances import INSTANCES

from .manifest import BuildError

SECTION = ".lrodata"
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
    arch = next(instance.arch for instance in INSTANCES if instance.name == name).replace(".", "")
    exported, image = directory / f"{name}.o", f"--image3=kind=elf,sm={arch},file={name}.cubin"
    with tempfile.TemporaryDirectory() as scratch:
        section, fatbin = Path(scratch, "section"), Path(scratch, "fatbin")
        subprocess.run([fatbinary, "-64", "--compress-all", image, f"--create={fatbin}"], cwd=directory, check=True)
        subprocess.run(["objcopy", "-O", "binary", f"--only-section={SECTION}", exported, section], check=True)
        section.write_bytes(without_fatbin(section.read_bytes()) + fatbin.read_bytes())
        update = f"--update-section={SECTION}={section}"
        subprocess.run(["objcopy", update, exported, directory / "compressed" / exported.name], check=True)


if __name__ == "__main__":
    compress(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
