"""The one route from a call to its program.

A call that something must see goes through its op, whose body executes it. Any other is executed at once, which
spares the host the dispatcher's time. If only autograd must see it, it is recorded just as its op would record it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Optional

import torch

from ..runtime.device import NAMESPACE
from ..runtime.execute import Planner, describe, execute, find_known, run
from ..runtime.torch_private import is_any_autocast_enabled, is_observed, is_profiling
from .autograd import Formula, record, recording_of

# A public function, and then all of its arguments as it got them.
Origin = tuple[Any, ...]
# Executes a call for autograd without its op. It takes the op's formula and arguments, and the options to execute.
Recorder = Callable[..., Sequence[Any]]
# Takes the call, and a Recorder if only autograd must see it.
ThroughOps = Callable[[Any, Optional[Recorder]], Sequence[Any]]


def repeat(origin: Origin) -> Sequence[Any] | None:
    """Return the call's results if one just like it was executed at once. That spares building it again."""
    if is_observed():
        return None
    known = find_known(_with_autocast(origin) if is_any_autocast_enabled() else origin)
    if known is None:
        return None
    own_run = partial(_profiled, origin[0], run) if is_profiling() else run
    if known[0].recording is None:
        return own_run(*known)
    (recording, places), slots = known[0].recording, known[1]
    return record(recording, partial(own_run, *known), *[slots[place] for place in places])


def dispatch(
    planner: Planner, through_ops: ThroughOps, call: Any, tensors: Any, options: tuple[Any, ...], origin: Origin = ()
) -> Sequence[Any]:
    """With `origin`, `repeat` will know the call."""
    if is_observed():
        return through_ops(call, None)
    described = describe(
        planner, tensors, options, _with_autocast(origin) if origin and is_any_autocast_enabled() else origin
    )
    if described is None:
        return through_ops(call, None)
    own_execute = partial(_profiled, origin[0] if origin else planner, execute) if is_profiling() else execute
    if not (described[-1] and torch.is_grad_enabled()):
        return own_execute(planner, tensors, options, described)

    def record_directly(formula: Formula, arguments: Sequence[Any], options: tuple[Any, ...]) -> Sequence[Any]:
        recording, own = recording_of(formula, arguments)
        return record(recording, partial(own_execute, planner, tensors, options, described, (recording, own)), *own)

    return through_ops(call, record_directly)


def _profiled(named: Callable[..., Any], function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.profiler.record_function(f"{NAMESPACE}::{named.__name__.removeprefix('plan_')}"):
        return function(*arguments)


def _with_autocast(origin: Origin) -> Origin:
    """What a function casts depends on these too."""
    return *origin, *[torch.is_autocast_enabled(x) and str(torch.get_autocast_dtype(x)) for x in ("cuda", "cpu")]
