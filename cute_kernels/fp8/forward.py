"""The one entry point of the kernels for e4m3."""

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int64

from ..instances import Sm80Fp8, Sm90Fp8
from ..ragged.arguments import Ragged
from . import sm80, sm90
from .descales import Descales


@cute.jit
def launch(
    config: cutlass.Constexpr[Sm80Fp8 | Sm90Fp8], descales: Descales, q_kind: Int64, args: Ragged, stream: cuda.CUstream
) -> None:
    if cutlass.const_expr(isinstance(config, Sm90Fp8)):
        sm90.start(config, descales, q_kind, args, stream)
    else:
        sm80.start(config, descales, q_kind, args, stream)
