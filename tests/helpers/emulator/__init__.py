"""Runs the built CuTe DSL kernels on CPU tensors: their own host code, and their PTX in an interpreter.

It finds wrong results, accesses outside an allocation, reads of a copy that has not been waited for, and deadlocks. It
knows nothing of memory ordering, of overlap between blocks or launches, of what ptxas does, or of speed.
"""

import ctypes
import itertools
import json
import os
import struct
import subprocess
from pathlib import Path

import torch
from local_build import EXPORTED

from builder.manifest import CACHE

from . import ptx

HERE = Path(__file__).parent


def _array(kind, values):
    return (kind * len(values))(*values), len(values)


def _pointers(*values):
    return _array(ctypes.c_void_p, [ctypes.addressof(value) for value in values])


def _compiled():
    library, sources = CACHE / "emulator.so", [*HERE.glob("*.cpp"), *HERE.glob("*.h")]
    if not library.exists() or library.stat().st_mtime < max(path.stat().st_mtime for path in sources):
        flags = ["-O3", "-march=native", "-ffp-contract=off", "-std=c++20", "-fwrapv", "-fno-strict-aliasing"]
        # Several test processes may get here at once.
        own = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["c++", *flags, "-shared", "-fPIC", *HERE.glob("*.cpp"), "-o", own], check=True)
        own.replace(library)
    return library


class Emulator:
    """Stands in for a build's extension, whose own `pack` it uses."""

    def __init__(self, extension, directory):
        self.extension, self.pack, self.directory = extension, extension.pack, directory
        self.names, self.kernels, self.storages, self.launched = {}, {}, {}, []
        self.library = ctypes.CDLL(_compiled())
        self.library.take_fault.restype = ctypes.c_char_p

    def reset(self):
        self.library.reset()
        self.storages.clear()
        self.launched.clear()

    def allow(self, tensor):
        """Lets kernels touch the tensor's storage, which then lives until `reset`."""
        if tensor._is_zerotensor():
            return
        storage = tensor.untyped_storage()
        if storage.device.type == "cpu" and storage.nbytes():
            self.storages[storage.data_ptr()] = storage
            self.library.add_allocation(ctypes.c_uint64(storage.data_ptr()), ctypes.c_uint64(storage.nbytes()))

    def allow_all(self, values):
        for value in values:
            if isinstance(value, tuple):
                self.allow_all(value)
            elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
                self.allow(value)

    def find_kernel(self, name):
        index = self.extension.find_kernel(name)
        self.names[index] = name
        return index

    def run(self, packed, device, addresses):
        """The bytes are the `Word`s of csrc/launcher/launcher.h."""
        words = (addresses[slot] + value for slot, value in struct.iter_unpack("qq", packed))
        for index in words:
            name = self.names[index]
            if name == "memset":
                ctypes.memset(next(words), 0, next(words))
                continue
            if name not in self.kernels:
                self.kernels[name] = self._load(name)
            row, function = self.kernels[name]
            values, status = itertools.islice(words, row["integers"] + row["floats"]), ctypes.c_int()
            arguments = [*map(ctypes.c_int64, values), ctypes.c_void_p(), status]
            function(*_pointers(*arguments))
            self._raise_fault(name)
            assert status.value == 0, name
            self.launched.append(name)

    def _load(self, name):
        for kernel in ptx.parse((EXPORTED / f"{name}.ptx").read_text()):
            key, sizes = kernel.name.encode(), _array(ctypes.c_int, kernel.parameter_sizes)
            self.library.add_program(key, *_array(ctypes.c_uint64, kernel.registers), *sizes)
            for opcode, guard, negated, operands in kernel.instructions:
                self.library.add_instruction(key, opcode.encode(), guard, negated, *_array(ctypes.c_int, operands))
        self._raise_fault(name)

        linked = self.directory / f"{name}.so"
        subprocess.run(["cc", "-shared", EXPORTED / f"{name}.o", self.library._name, "-o", linked], check=True)
        host, row = ctypes.CDLL(linked), json.loads((EXPORTED / f"{name}.json").read_text())
        handle, device, status = ctypes.pointer(ctypes.c_void_p()), ctypes.c_int(), ctypes.c_int()
        host[f"_mlir_{name}_cuda_init"](_pointers(handle, status)[0])
        host[f"_mlir_{name}_cuda_load_to_device"](_pointers(handle, device, status)[0])
        assert status.value == 0, name
        return row, host[row["symbol"]]

    def _raise_fault(self, name):
        if fault := self.library.take_fault():
            raise RuntimeError(f"{name}: {fault.decode()}")
