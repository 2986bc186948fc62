"""The `attention` op, by the shortest way that is open."""

from __future__ import annotations

from torch import Tensor

from .._library import may_skip_dispatcher, needs_gradients, only_autograd_observes
from .._operand import describe_fake
from ..backward.autograd import EagerAttention
from ..distributed.sharding import is_sharded, run_sharded
from .ops import attention_op, compute
from .problem import Call

_RETURN_LSE = Call._fields.index("return_lse")


def dispatch(call: Call) -> tuple[Tensor, Tensor | None]:
    optional = () if call.mask is None and call.sinks is None else [x for x in (call.mask, call.sinks) if x is not None]
    tensors = (call.q, call.k, call.v, *optional)
    if call.q.is_cuda and may_skip_dispatcher(*tensors):
        return compute(call)
    if is_sharded(call.q):
        return run_sharded(dispatch, call, call.problem(None, describe_fake))
    op = EagerAttention.apply if only_autograd_observes(*tensors) else attention_op
    # The backward pass needs the lse.
    return_lse = call.return_lse or needs_gradients(*tensors)
    results: tuple[Tensor, Tensor] = op(*call[:_RETURN_LSE], return_lse, *call[_RETURN_LSE + 1 :])
    return results
