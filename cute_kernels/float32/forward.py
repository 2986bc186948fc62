"""float32 attention forward, on wgmma or mma.sync. `block` has the arithmetic and the map of shared memory.

K and V reach shared memory in one of two ways.

In turns, which suits mma.sync and few rows. All warps load and split them, and the block meets twice a step:
    K is stored and V's buffer is free, so V is split under Q·Kᵀ
    V is stored and K's buffer is free, so the next K is split under P·V

In stages. An earlier kernel has split them (`presplit`). One thread of a last warpgroup copies K and V alternately
into one `Pipeline`. The other warpgroups run freely, so one's softmax runs under another's products.

After either loop, a warp whose rows may have lost precision (`watch`) computes them again (`unsplit`).
"""

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ..common.arguments import Forward
from ..common.fragments import by_rows, make_accumulator
from ..instances import Float32Forward
from ..sm90 import cluster
from ..sm90.forward import REGISTERS
from .block import WARPGROUP_THREADS, Block, shared_bytes
from .presplit import first_presplit_tile, load_presplit_tile, presplit_kv
from .softmax import ExactSoftmax
from .unsplit import store_or_redo
from .watch import Watch


def _meet(block: Block) -> None:
    if block.config.wgmma:
        cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()


@cute.jit
def take_turns(block: Block) -> None:
    q_values, k_values, v_values = block.load_q(), block.k.make_registers(), block.v.make_registers()
    steps = block.steps()
    entry, following = steps.entry(steps.begin), steps.entry(steps.begin + 1)
    block.k.load(k_values, block.options.first_key(entry))
    block.v.load(v_values, block.options.first_key(entry))
    block.prefetch(following)
    block.options.fetch(entry)
    block.q.store(q_values)
    block.k.store(k_values)
    softmax, watch = ExactSoftmax.create(by_rows(make_accumulator(block.config.value_dim))), Watch.create()

    for step in cutlass.range(steps.begin, steps.end, unroll=1):
        later = steps.entry(step + 2)
        _meet(block)
        scores = block.start_scores(block.k)
        block.v.store(v_values)
        block.k.load(k_values, block.options.first_key(following))
        watch.see_keys(block.k)
        block.end_scores(scores, block.k)
        decays = block.softmax_step(scores, entry, following, softmax)

        _meet(block)
        watch.see_values(block.v, step == steps.begin)
        sums, units = block.start_sums(scores, block.v)
        if step + 1 < steps.end:
            block.k.store(k_values)
            block.v.load(v_values, block.options.first_key(following))
            block.prefetch(later)
        block.wait()
        softmax.accumulate(decays, sums, units)
        entry, following = following, later
    store_or_redo(block, softmax, watch)


@cute.jit
def _produce(block: Block) -> None:
    config, steps, pipeline = block.config, block.steps(), block.pipeline
    presplit = first_presplit_tile(config, block.args, block.sequence, block.head)
    cute.arch.inline_ptx("griddepcontrol.wait;")
    for use in cutlass.range(2 * (steps.end - steps.begin), unroll=1):
        presplit_tile = (
            presplit + Int64(2 * steps.tiles.number(steps.begin + (use >> 1)) + (use & 1)) * config.presplit_bytes
        )
        pipeline.wait_empty(Uint32(use))
        pipeline.expect(Uint32(use), config.presplit_bytes)
        load_presplit_tile(block.k.in_stage(pipeline.stage(use)), presplit_tile, pipeline.full(use))


@cute.jit
def _consume(block: Block) -> None:
    q_values, steps, pipeline = block.load_q(), block.steps(), block.pipeline
    entry = steps.entry(steps.begin)
    block.options.fetch(entry)
    block.q.store(q_values)
    cute.arch.fence_view_async_shared()
    cute.arch.barrier(barrier_id=1 + (block.warp >> 2), number_of_threads=WARPGROUP_THREADS)
    softmax, watch = ExactSoftmax.create(by_rows(make_accumulator(block.config.value_dim))), Watch.create()

    for step in cutlass.range(steps.begin, steps.end, unroll=1):
        use, following = 2 * Uint32(step - steps.begin), steps.entry(step + 1)
        k, v = block.k.in_stage(pipeline.stage(use)), block.v.in_stage(pipeline.stage(use + 1))
        pipeline.wait_full(use)
        scores = block.start_scores(k)
        watch.see_keys(k)
        block.end_scores(scores, k)
        # A bulk copy could overtake the loads of K's sizes. Those of V's are used before its product.
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        pipeline.release(use)
        decays = block.softmax_step(scores, entry, following, softmax)

        pipeline.wait_full(use + 1)
        watch.see_values(v, use == 0)
        sums, units = block.start_sums(scores, v)
        block.wait()
        pipeline.release(use + 1)
        softmax.accumulate(decays, sums, units)
        entry = following
    store_or_redo(block, softmax, watch)


@cute.kernel
def attention_forward_float32(config: cutlass.Constexpr[Float32Forward], args: Forward) -> None:
    if cutlass.const_expr(config.arch != "8.0"):
        cute.arch.inline_ptx("griddepcontrol.launch_dependents;")
    block = Block.locate(config, args)
    if cutlass.const_expr(config.deep):
        if cute.arch.thread_idx()[0] == 0:
            block.exchange.initialize(4 * config.warpgroups)
        cute.arch.mbarrier_init_fence()
        cluster.meet()
        take_turns(block.sliced())
    elif cutlass.const_expr(config.stages == 0):
        take_turns(block)
    else:
        if cute.arch.thread_idx()[0] == 0:
            block.pipeline.initialize(4 * config.warpgroups)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if block.warp < 4 * config.warpgroups:
            cute.arch.setmaxregister_increase(REGISTERS[config.warpgroups][1])
            _consume(block)
        else:
            cute.arch.setmaxregister_decrease(REGISTERS[config.warpgroups][0])
            if block.warp == 4 * config.warpgroups:
                with cute.arch.elect_one():
                    _produce(block)


def launch_options(config: Float32Forward, blocks: Int32) -> dict[str, object]:
    return {
        "grid": (blocks, 1, 1),
        "block": ((config.warpgroups + (config.stages > 0)) * WARPGROUP_THREADS, 1, 1),
        "smem": shared_bytes(config),
        "min_blocks_per_mp": config.blocks_per_sm,
        "preferred_smem_carveout": -1,  # the driver's choice, and not one made for the build machine's GPU
    }


def start(config: Float32Forward, args: Forward, blocks: Int32, stream: cuda.CUstream) -> None:
    if config.stages:
        presplit_kv(config, args, stream)
    options = launch_options(config, blocks)
    if config.deep:
        options |= cluster.grid_for(blocks, config.head_dim, args.q.columns, args.v.columns)
    attention_forward_float32(config, args).launch(**options, stream=stream, use_pdl=config.stages > 0)
