"""The fused kernel, which is persistent, and the launch of those around it.

Warps
    Warpgroup 0 gives up its registers. Its warps are the producer, the reporter and two recyclers.
    Warpgroups 1 and 2 are the consumers.
"""

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from ...common.access import follow_previous_kernel, store
from ...instances import FusedBackward
from ...sm90.forward import REGISTERS
from ...sm90.forward_memory import WARPS_PER_GROUP
from ..arguments import Backward
from ..copies import describe_all
from .consumer import Consumer
from .memory import RECYCLERS, Memory
from .passes import attention_backward_finish, attention_backward_prepare, prepare_blocks
from .producer import Grid, Producer
from .recycler import Recycler, report_tiles
from .scratch import WARPGROUPS, WARPS, Scratch
from .sparse_consumer import SparseConsumer
from .wide_consumer import KeyConsumer, ValueConsumer


@cute.kernel
def attention_backward_fused(
    config: cutlass.Constexpr[FusedBackward],
    k_map: GridConstant[TensorMap],
    v_map: GridConstant[TensorMap],
    q_map: GridConstant[TensorMap],
    grad_out_map: GridConstant[TensorMap],
    grid: Grid,
    scratch: Scratch,
    args: Backward,
) -> None:
    warp, memory = cute.arch.make_warp_uniform(cute.arch.warp_idx()), Memory.of(config)
    if warp == 0:
        with cute.arch.elect_one():
            memory.initialize()
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    follow_previous_kernel(config.arch)
    wanted = ~scratch.has_large_lse()
    store(
        "global", args.large_lse, [Int32(~wanted)], (cute.arch.block_idx()[0] == 0) & (cute.arch.thread_idx()[0] == 0)
    )
    if warp < WARPS_PER_GROUP:
        cute.arch.setmaxregister_decrease(REGISTERS[WARPGROUPS][0])
        if wanted & (warp == 0):
            with cute.arch.elect_one():
                Producer(memory, (k_map, v_map, q_map, grad_out_map), grid, scratch, args).run()
        elif wanted & (warp == 1):
            report_tiles(memory, scratch, args)
        elif wanted:
            Recycler(memory, scratch, args, warp - (WARPS_PER_GROUP - RECYCLERS)).run()
    else:
        cute.arch.setmaxregister_increase(REGISTERS[WARPGROUPS][1])
        if wanted:
            if cutlass.const_expr(config.masked):
                SparseConsumer(memory, scratch, args, warp - WARPS_PER_GROUP).run()
            elif cutlass.const_expr(not config.wide):
                Consumer(memory, scratch, args, warp - WARPS_PER_GROUP).run()
            elif warp < 2 * WARPS_PER_GROUP:
                ValueConsumer(memory, scratch, args, warp - WARPS_PER_GROUP).run()
            else:
                KeyConsumer(memory, scratch, args, warp - 2 * WARPS_PER_GROUP).run()


@cute.jit
def launch(
    config: cutlass.Constexpr[FusedBackward],
    grid: Grid,
    scratch: Scratch,
    needs_values: Int64,
    args: Backward,
    stream: cuda.CUstream,
) -> None:
    threads, early = (32 * WARPS, 1, 1), {"stream": stream, "use_pdl": True}
    attention_backward_prepare(config, scratch, needs_values, args).launch(
        grid=(prepare_blocks(scratch, args), 1, 1), block=threads, **early
    )
    attention_backward_fused(config, *describe_all(args, "kv", Memory.layouts(config)), grid, scratch, args).launch(
        grid=(Int32(grid.workers), 1, 1),
        block=(32 * (WARPS_PER_GROUP + WARPS), 1, 1),
        smem=Memory.size(config),
        min_blocks_per_mp=1,
        **early,
    )
    held = (scratch.batch_heads.held_slots(), 1, 1)
    attention_backward_finish(config, scratch, args).launch(grid=held, block=threads, **early)
