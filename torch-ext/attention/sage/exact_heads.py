"""Computing again, exactly, the heads that the guard has flagged."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from .._gpu import Gpu
from .._operand import Operand, describe
from ..exact.ops import compute
from ..exact.problem import Call as DenseCall
from ..ragged.choice import undivided
from ..ragged.kernels import Kernels
from ..ragged.problem import Call, Problem


def recompute(
    call: Call, scale: float, out: Tensor, lse: Tensor | None, verdicts: Tensor, family: str, gpu: Gpu
) -> None:
    """The ragged kernels read the verdicts themselves, so the host never waits. All tensors are within their reach."""
    _kernels(call.problem(), describe(out), family, gpu).run(call, scale, out, lse, verdicts)


def recompute_on_cpu(call: Call, scale: float, out: Tensor, lse: Tensor | None, verdicts: Tensor) -> None:
    flagged = (verdicts[1:] != 0).repeat_interleave(len(out) * out.shape[2] // (len(verdicts) - 1)).view(len(out), -1)
    if not flagged.any():
        return
    exact, exact_lse = compute(DenseCall(*call[:3], scale, call.causal, return_lse=True, top_left=True))
    out.copy_(torch.where(flagged[:, None, :, None], exact, out))
    if lse is not None and exact_lse is not None:
        lse.copy_(torch.where(flagged[..., None], exact_lse, lse))


@lru_cache(maxsize=1024)
def _kernels(problem: Problem, out: Operand, family: str, gpu: Gpu) -> Kernels:
    return Kernels(problem, undivided(problem, family, gpu), gpu, out)
