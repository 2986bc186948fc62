"""The one entry point of all ragged forward kernels."""

from collections.abc import Callable

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute

from ..instances import Float32Ragged, ForwardInstance, Sm80MaskedRagged, Sm80Ragged, Sm90Ragged
from . import float32, sm80, sm90
from .arguments import Ragged

_STARTS: dict[type, Callable[..., None]] = {
    Sm90Ragged: sm90.start,
    Sm80Ragged: sm80.start,
    Sm80MaskedRagged: sm80.start,
    Float32Ragged: float32.start,
}


@cute.jit
def launch(config: cutlass.Constexpr[ForwardInstance], args: Ragged, stream: cuda.CUstream) -> None:
    _STARTS[type(config)](config, args, stream)
