"""The ops of ragged attention, by the shortest way that is open."""

from __future__ import annotations

from torch import Tensor

from .._library import may_skip_dispatcher, needs_gradients, only_autograd_observes
from .._no_gradients import refuse_tangents
from .._operand import describe_fake
from ..backward.autograd import EagerRaggedAttention
from ..distributed.sharding import is_sharded, run_sharded
from . import ops
from .append import append
from .problem import Append, Call


def dispatch(call: Call, new: Append | None = None) -> tuple[Tensor, Tensor | None]:
    tensors = [x for x in (call.tensors + new[:4] if new else call.tensors) if x is not None]
    refuse_tangents("flash_attn", *tensors)
    direct = call.q.is_cuda and may_skip_dispatcher(*tensors)
    if not direct and is_sharded(call.q):
        if call.cached or call.block_table is not None:
            raise TypeError("q is a DTensor; with a cache it must be a plain tensor, such as q.to_local()")
        return run_sharded(dispatch, call, call.problem(describe_fake))
    if new is not None:
        turned_q = append(new, call) if direct else ops.append_op(*new, *call)
        if new.rotary_cos is not None and turned_q is not None:
            call = Call(turned_q, *call[1:])
    if direct:
        return ops.compute(call)
    op = EagerRaggedAttention.apply if only_autograd_observes(*tensors) else ops.ragged_attention_op
    # The backward pass needs the lse.
    results: tuple[Tensor, Tensor] = op(*call[:-2], call.return_lse or needs_gradients(*tensors), call.top_left)
    return results
