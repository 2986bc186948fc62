"""A plan in words."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime.device import Gpu
from ..runtime.program import dry_program
from .call import TENSORS, Call
from .plan import Plan, caller_s_out, choose_plan


class Explanation(NamedTuple):
    plan: Plan | None
    lines: dict[str, str]

    def __repr__(self) -> str:
        return "\n".join(f"{label:8} {text}" for label, text in self.lines.items())


def device_note(gpu: Gpu | None, device: object) -> str:
    return f"capability {gpu.capability}, {gpu.multiprocessors} SMs" if gpu else str(device)


def explain_call(given: Call, gpu: Gpu | None, note: str = "") -> Explanation:
    """Plan the call as far as running it would, so that it raises the same errors."""
    program = dry_program(given[:TENSORS], gpu)
    call = Call._make((*program.inputs, *given[TENSORS:]))
    plan = choose_plan(call, gpu)
    out = program.new(call.out_shape, call.out_dtype) if call.out is None else caller_s_out(program, call)
    plan.write(program, call, out, None)
    if call.out is not None and out is not call.out:
        note = "out overlaps an input, so the result is copied into it"

    used = {"causal": call.causal, "mask": call.has_mask, "window": call.windowed, "softcap": call.softcap}
    options = [name for name, value in (used | {"sinks": call.sinks}).items() if value]
    lines = {
        "problem": ", ".join([f"Q {call.q}", f"K {call.k}", f"V {call.v}", *options]),
        "device": device_note(gpu, call.q.device),
        **plan.describe(call, out),
    }
    return Explanation(plan, lines | {"note": note} if note else lines)
