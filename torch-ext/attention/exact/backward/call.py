"""What a backward pass is given."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...runtime.checks import check_tensor
from ...runtime.operand import Array
from .. import checks
from ..call import TENSORS, Call


class BackwardCall(NamedTuple):
    """The gradients are those of Q, K, V, the mask and the sinks, each with its input's shape and dtype."""

    grad_out: Array
    grad_lse: Array
    out: Array
    lse: Array
    mask_gradient: bool
    partial: bool  # `out` and `lse` are over further keys too
    forward: Call

    def split(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the tensors and the options. torch's deterministic mode counts as one."""
        options = (*self.forward[TENSORS:], *self[4:6], torch.are_deterministic_algorithms_enabled())
        return self[:4] + self.forward[:TENSORS], options

    @staticmethod
    def join(fields: tuple[Any, ...]) -> BackwardCall:
        forward = Call._make(fields[4:-3])
        return BackwardCall._make(
            (*fields[:4], *fields[-3:-1], forward._replace(deterministic=True) if fields[-1] else forward)
        )

    def by_rows(self) -> BackwardCall:
        """Raise on bad input, and view all tensors as (B, S, H, D)."""
        call = self.forward.by_rows()
        checks.check(call)
        if call.without_backward:
            raise NotImplementedError(f"{call.without_backward} has no backward pass")
        if self.mask_gradient and (call.mask is None or not call.mask.dtype.is_floating_point):
            raise ValueError("mask_gradient is True; it needs a floating mask")
        layouts = (((call.q.dtype,), self.forward.out_shape), ((torch.float32,), call.lse_shape)) * 2
        for name, tensor, (dtypes, shape) in zip(self._fields, self, layouts):
            if tensor is not None:
                check_tensor(name, tensor, dtypes, call.q, shape)
        if not call.heads_first:
            return self
        return self._replace(grad_out=self.grad_out.transpose(1, 2), out=self.out.transpose(1, 2), forward=call)


class Gradients(NamedTuple):
    q: Array
    k: Array
    v: Array
    mask: Array
    sinks: Array
