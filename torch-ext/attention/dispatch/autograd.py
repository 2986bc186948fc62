"""The one autograd function. An op and an eager call save the same tensors, so a checkpoint may go either way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.torch_private import SingleLevelFunction

# A formula takes a Recording, the saved tensors (the op's and then its results), which of the op's tensors need
# gradients, and the results' gradients. It returns a gradient or None for each of the op's tensors.
Formula = Callable[..., Sequence[Any]]
EVERYTHING = slice(None)


class Recording(NamedTuple):
    """Describes a call of an op apart from its tensors, so it serves all calls that are alike."""

    formula: Formula
    arguments: tuple[Any, ...]  # with None for each tensor
    places: tuple[int, ...]  # of the tensors among them
    saves: slice = EVERYTHING  # of the op's tensors and then its results

    def with_tensors(self, saved: Sequence[Tensor]) -> tuple[list[Any], Sequence[Tensor]]:
        """Return the op's arguments and its results."""
        arguments = list(self.arguments)
        for place, tensor in zip(self.places, saved):
            arguments[place] = tensor
        return arguments, saved[len(self.places) :]


def recording_of(
    formula: Formula, arguments: Sequence[Any], saves: slice = EVERYTHING
) -> tuple[Recording, list[Tensor]]:
    places = tuple(index for index, x in enumerate(arguments) if isinstance(x, Tensor))
    # A list could not be part of a program's key.
    others = tuple(None if isinstance(x, Tensor) else tuple(x) if isinstance(x, list) else x for x in arguments)
    return Recording(formula, others, places, saves), [arguments[place] for place in places]


def needs_gradients(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


class AttentionOp(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, recording: Recording, run: Callable[[], Any], *tensors: Tensor) -> Any:
        results, ctx.recording = run(), recording
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensors + (results if isinstance(results, tuple) else (results,)))[recording.saves])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        return None, None, *recording.formula(recording, ctx.saved_tensors, ctx.needs_input_grad[2:], grads)


# This takes a Recording, a function that computes the results, and the op's tensors.
record = AttentionOp.apply
