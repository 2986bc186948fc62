"""The launch of `sm90.py`'s kernels for float32. They load the triples that `split_rows.py` has made."""

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute

from ..instances import Float32Backward
from .arguments import Backward, Triples
from .sm90 import start


@cute.jit
def launch(config: cutlass.Constexpr[Float32Backward], triples: Triples, args: Backward, stream: cuda.CUstream) -> None:
    for index in cutlass.range_constexpr(len(config.kernels)):
        start(config, config.kernels[index], args, triples, stream)
