"""Ops whose arguments are just the fields of a call, with its tensors first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..runtime.execute import Planner, execute
from .autograd import Formula
from .library import define_op
from .route import Origin, Recorder, dispatch


class PlannedOp:
    """`call_type` is a NamedTuple with `check`, and with `results`, which lists their shapes and dtypes."""

    def __init__(self, schema: str, call_type: Any, planner: Planner, formula: Formula | None = None) -> None:
        self._call_type, self._planner, self._tensors = call_type, planner, schema.partition("->")[0].count("Tensor")
        self.op = define_op(schema, self._body, self._fake, formula_for=formula and (lambda *_: formula))

    def run(self, call: Any, origin: Origin = ()) -> Sequence[Any]:
        return dispatch(self._planner, self._through_op, call, call[: self._tensors], call[self._tensors :], origin)

    def _through_op(self, call: Any, recorder: Recorder | None) -> Sequence[Any]:
        results = self.op(*call)
        return results if isinstance(results, tuple) else (results,)

    def _body(self, *arguments: Any) -> Any:
        return _as_op_returns(execute(self._planner, arguments[: self._tensors], arguments[self._tensors :]))

    def _fake(self, *arguments: Any) -> Any:
        call = self._call_type(*arguments)
        call.check()
        return _as_op_returns([call[0].new_empty(shape, dtype=dtype) for shape, dtype in call.results()])


def _as_op_returns(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else next(iter(results), None)
