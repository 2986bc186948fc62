"""The printable plan of `topk_attention`."""

from __future__ import annotations

from ..exact.explanation import Explanation, device_note
from ..runtime.device import Gpu
from ..runtime.program import dry_program
from .plan import Call, plan_topk

_TENSORS = Call._fields.index("scale")


def explain_topk(call: Call, gpu: Gpu | None) -> Explanation:
    program = dry_program(call[:_TENSORS], gpu)
    plan_topk(program, *program.inputs, *call[_TENSORS:])
    q, k, v, indices, _ = program.inputs
    lines = {
        "problem": f"Q {q}, K {k}, V {v}, indices {indices}",
        "device": device_note(gpu, call.q.device),
        "kernel": ", ".join(step[0] for step in program.steps if isinstance(step, tuple)) or "none; PyTorch",
    }
    return Explanation(None, lines)
