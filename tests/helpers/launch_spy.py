"""The launches that the CuTe DSL kernels' own host code makes, for any architecture and without a GPU."""

import ctypes
import json
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from local_build import EXPORTED, tool

# Of `cudaLaunchAttributeID`.
ATTRIBUTES = {2: "cooperative", 4: "cluster", 6: "starts early"}


class _Attribute(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int), ("padding", ctypes.c_int), ("values", ctypes.c_uint32 * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint32),
    )


class Launch(NamedTuple):
    grid: tuple
    threads: int
    shared_bytes: int
    registers: int
    attributes: dict


def pointers(*values):
    return (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)), len(values)


@cache
def _registers(name):
    usage = subprocess.check_output([tool("cuobjdump"), "-res-usage", EXPORTED / f"{name}.cubin"], text=True)
    return {kernel: int(count) for kernel, count in re.findall(r"Function (\w+):\s+REG:(\d+)", usage)}


class LaunchSpy:
    def __init__(self, names, directory):
        objects, linked = (EXPORTED / f"{name}.o" for name in names), directory / "spy.so"
        subprocess.run(
            ["c++", "-shared", "-fPIC", Path(__file__).with_suffix(".cpp"), *objects, "-o", linked], check=True
        )
        self.library, self.seen = ctypes.CDLL(linked), []
        self.callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_char_p)(self._see)
        ctypes.c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(self.callback, ctypes.c_void_p).value

    def launches(self, name, values=None):
        """Without values, each integer is 1."""
        row, status = json.loads((EXPORTED / f"{name}.json").read_text()), ctypes.c_int()
        handle, count = ctypes.pointer(ctypes.c_void_p()), row["integers"] + row["floats"]
        self.library[f"_mlir_{name}_cuda_init"](pointers(handle, status)[0])
        self.library[f"_mlir_{name}_cuda_load_to_device"](pointers(handle, ctypes.c_int(), status)[0])
        self.name, self.seen = name, []
        self.library[row["symbol"]](*pointers(*map(ctypes.c_int64, values or [1] * count), ctypes.c_void_p(), status))
        assert self.seen, name
        return self.seen

    def _see(self, config, kernel):
        config = config.contents
        given = config.attributes[: config.attribute_count]
        attributes = {ATTRIBUTES[x.kind]: x.values[0] for x in given if x.kind in ATTRIBUTES and x.values[0]}
        threads, registers = config.block[0] * config.block[1] * config.block[2], _registers(self.name)[kernel.decode()]
        self.seen.append(Launch(tuple(config.grid), threads, config.shared_bytes, registers, attributes))
