"""The ops of MLA, and its way into the route."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..mla.call import TENSORS, Call
from ..mla.plan import plan_mla
from ..runtime.execute import execute
from .library import define_op
from .route import Origin, Recorder, dispatch

_ARGUMENTS = (
    "Tensor q_nope, Tensor q_pe, Tensor ckv_cache, Tensor kpe_cache, Tensor? qo_indptr, Tensor kv_indptr, "
    "Tensor kv_indices, Tensor? kv_lens, float? sm_scale, bool causal, str strategy, SymInt sm_margin=0, "
    "Tensor? sinks=None, Tensor? ckv_descale=None, Tensor? kpe_descale=None"
)
_FIELDS = tuple(argument.split()[1].partition("=")[0] for argument in _ARGUMENTS.split(", "))


def attend(call: Call, origin: Origin = ()) -> Sequence[Any]:
    """Return the output and the lse."""
    return dispatch(plan_mla, _through_ops, call, call[:TENSORS], call[TENSORS:], origin)


def _through_ops(call: Call, recorder: Recorder | None) -> Sequence[Any]:
    arguments = [getattr(call, name) for name in _FIELDS]
    if call.out is None:
        return mla_op(*arguments)
    mla_into_op(call.out, call.lse, *arguments)
    return call.out, call.lse


def _call(arguments: tuple[Any, ...], out: Tensor | None, lse: Tensor | None) -> Call:
    given: dict[str, Any] = dict.fromkeys(_FIELDS[-3:]) | dict(zip(_FIELDS, arguments))
    return Call(**given, out=out, lse=lse)


def _mla(*arguments: Any, out: Tensor | None = None, lse: Tensor | None = None) -> tuple[Tensor, ...]:
    call = _call(arguments, out, lse)
    return execute(plan_mla, call[:TENSORS], call[TENSORS:])


def _mla_fake(*arguments: Any, out: Tensor | None = None, lse: Tensor | None = None) -> tuple[Tensor, ...]:
    call = _call(arguments, out, lse)
    call.check()
    return call.q_nope.new_empty(call.q_nope.shape), call.q_nope.new_empty(call.q_nope.shape[:2], dtype=torch.float32)


def _into(function: Callable[..., object], out: Tensor, lse: Tensor, *arguments: Any) -> None:
    function(*arguments, out=out, lse=lse)


mla_op = define_op(f"mla({_ARGUMENTS}) -> (Tensor out, Tensor lse)", _mla, _mla_fake)
mla_into_op = define_op(
    f"mla_into(Tensor(a!) out, Tensor(b!) lse, {_ARGUMENTS}) -> ()", partial(_into, _mla), partial(_into, _mla_fake)
)
