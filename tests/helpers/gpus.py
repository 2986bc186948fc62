"""What NVIDIA documents of each compute capability, and the one that the GPU tests are run as."""

import os
from typing import NamedTuple

import torch

from cute_kernels.instances import ARCHS


class Limits(NamedTuple):
    sm_kilobytes: int  # of shared memory; a block may have all but one
    sm_threads: int
    multiprocessors: tuple  # of the smallest and the largest product


LIMITS = {
    (8, 0): Limits(164, 2048, (14, 108)),
    (8, 6): Limits(100, 1536, (16, 84)),
    (8, 7): Limits(164, 1536, (4, 16)),
    (8, 9): Limits(100, 1536, (20, 142)),
    (9, 0): Limits(228, 2048, (16, 132)),
    (10, 0): Limits(228, 2048, (18, 148)),
    (10, 3): Limits(228, 2048, (18, 160)),
    (12, 0): Limits(100, 1536, (20, 188)),
    (12, 1): Limits(100, 1536, (48, 48)),
}
SM_REGISTERS, BLOCK_THREADS, GRID = 2**16, 1024, (2**31 - 1, 65535, 65535)

# `make test-ptx` sets this, with a build that holds that capability's PTX.
PRETENDED = tuple(map(int, os.environ["TEST_CAPABILITY"].split("."))) if "TEST_CAPABILITY" in os.environ else None
CAPABILITY = PRETENDED or (torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0))
ARCH = ARCHS.get(CAPABILITY[0])
