"""The rotation of Q and K before they are rounded. csrc/sage/rotation.cuh has the same, in another order of columns.

It leaves their products as they are, and spreads a channel that dwarfs the others over all columns. A plain Hadamard
matrix would give that channel one magnitude everywhere, and so one rounding error, which would add up in a product
instead of cancelling. Here the magnitudes are spread evenly over about a quarter.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

SMALLEST_RANGE = 2.0**-100
QUERY_GAIN = 16
# For each bit of a channel's number, the matrix has the Kronecker factor [[1, lean], [lean, -1]].
LEANS = (1, 7 / 8, 1, 1, 1, 15 / 16, 31 / 32)


def rotate(rows: Tensor, keys: bool) -> Tensor:
    """float32 rows of 64 or 128 columns. The division by 256 keeps every sum finite."""
    head_dim, matrix = rows.shape[-1], torch.ones(1, 1, dtype=torch.float64)
    for lean in _leans(head_dim):
        matrix = torch.kron(matrix.new_tensor([[1, lean], [lean, -1]]), matrix)
    channel = torch.arange(head_dim)
    # Without these signs, a row of equal values would end in one column.
    flips = (channel & channel >> 2) ^ (channel >> 3 & channel >> 4) ^ (channel >> 1 & channel >> 5)
    # The bits that do not lean stretch K's columns, and shrink Q's to match.
    stretch = ((channel >> 3 & 3) + 4 * (channel & 1) + 8 * (channel >> 2 & 1)).double() / (3 * head_dim)
    matrix = (1 - 2 * (flips & 1))[:, None] * matrix * (stretch if keys else -stretch).exp2() / 256
    return (rows.double().contiguous() @ matrix).float()


def key_gain(head_dim: int) -> float:
    """With `QUERY_GAIN`, it restores the products of rotated rows."""
    return 256**2 / math.prod(1 + lean**2 for lean in _leans(head_dim)) / QUERY_GAIN


def _leans(head_dim: int) -> tuple[float, ...]:
    return LEANS[: head_dim.bit_length() - 1]
