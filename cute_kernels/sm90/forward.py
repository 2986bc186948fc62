"""Flash attention forward for Hopper, on a persistent grid of one block an SM.

Warps
    Warpgroup 0 gives up its registers, and one of its threads is the producer (`forward_producer`).
    Warpgroups 1 and up are consumers of 64 query rows each (`forward_consumer`). Step j issues S = Q·K[j]ᵀ and
    O += P[j-1]·V[j-1] together, then turns S into P[j]. Nothing ties the consumers to one another but the buffers, so
    one's softmax runs under the others' products.

Shared memory (`forward_memory`)
    Q for each consumer | K stages | V stages | output staging for each warp | work slots | barriers

Barriers: a `Ring` of filled and freed barriers for each of
    work   filled by the producer's store; freed once read
    Q      one ring for each consumer; freed once Q is in registers, or else after the tile's last Q·Kᵀ
    K, V   filled by TMA; freed when the product that reads the stage ends, or unread if the mask hides it
"""

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from ..common.mask import Visibility
from ..common.output import Results
from ..common.tile_order import TileOrder
from ..instances import Sm90Forward
from . import tma
from .forward_consumer import Consumer
from .forward_memory import WARPS_PER_GROUP, Layouts, Memory, shared_bytes
from .forward_producer import Producer

# Registers a thread for the producer and for a consumer, by the number of consumer warpgroups.
REGISTERS = {2: (24, 240), 3: (32, 160), 4: (32, 112)}


@cute.kernel
def attention_forward(
    config: cutlass.Constexpr[Sm90Forward],
    q_map: GridConstant[TensorMap],
    k_map: GridConstant[TensorMap],
    v_map: GridConstant[TensorMap],
    out_map: GridConstant[TensorMap],
    results: Results,
    visibility: Visibility,
    order: TileOrder,
    group_size: Int32,
    scale: Float32,
    scale_log2: Float32,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    memory = Memory.carve(config)
    if warp == 0:
        with cute.arch.elect_one():
            tma.prefetch_map(q_map)
            tma.prefetch_map(k_map)
            tma.prefetch_map(v_map)
            memory.initialize(config)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()

    if warp < WARPS_PER_GROUP:
        cute.arch.setmaxregister_decrease(REGISTERS[config.warpgroups][0])
        if warp == 0:
            with cute.arch.elect_one():
                Producer(config, memory, q_map, k_map, v_map, visibility, order, group_size).run()
    else:
        cute.arch.setmaxregister_increase(REGISTERS[config.warpgroups][1])
        Consumer(config, memory, out_map, results, visibility, scale, scale_log2, warp - WARPS_PER_GROUP).run()


@cute.jit
def launch(
    config: cutlass.Constexpr[Sm90Forward],
    q: Int64,
    k: Int64,
    v: Int64,
    out: Int64,
    lse: Int64,
    counter: Int64,
    sequences: Int64,
    queries: Int64,
    keys: Int64,
    heads: Int64,
    kv_heads: Int64,
    head_dim: Int64,
    value_dim: Int64,
    out_dim: Int64,
    q_sequence_stride: Int64,
    q_row_stride: Int64,
    q_head_stride: Int64,
    k_sequence_stride: Int64,
    k_row_stride: Int64,
    k_head_stride: Int64,
    v_sequence_stride: Int64,
    v_row_stride: Int64,
    v_head_stride: Int64,
    out_sequence_stride: Int64,
    out_row_stride: Int64,
    out_head_stride: Int64,
    diagonal: Int64,
    row_tiles: Int64,
    section: Int64,
    blocks: Int64,
    scale: Float32,
    scale_log2: Float32,
    stream: cuda.CUstream,
) -> None:
    """Addresses, then integers, then floats, as the launcher passes them. Strides count elements."""
    layouts = Layouts.of(config)
    q_strides = (q_sequence_stride, q_row_stride, q_head_stride)
    k_strides = (k_sequence_stride, k_row_stride, k_head_stride)
    v_strides = (v_sequence_stride, v_row_stride, v_head_stride)
    out_strides = (out_sequence_stride, out_row_stride, out_head_stride)
    attention_forward(
        config,
        tma.describe(q, (sequences, queries, heads, head_dim), q_strides, layouts.q),
        tma.describe(k, (sequences, keys, kv_heads, head_dim), k_strides, layouts.k),
        tma.describe(v, (sequences, keys, kv_heads, value_dim), v_strides, layouts.v),
        tma.describe(out, (sequences, queries, heads, out_dim), out_strides, layouts.out),
        Results(out, *out_strides, Int32(out_dim), lse, Int32(heads), Int32(queries)),
        Visibility(Int32(queries), Int32(keys), Int32(diagonal)),
        TileOrder(
            Int32(sequences * heads),
            Int32(heads),
            Int32(row_tiles),
            Int32(section),
            cute.make_ptr(Int32, counter, cutlass.AddressSpace.gmem),
        ),
        Int32(heads // kv_heads),
        scale,
        scale_log2,
    ).launch(
        grid=(Int32(blocks), 1, 1),
        block=((config.warpgroups + 1) * cute.arch.THREADS_PER_WARPGROUP, 1, 1),
        smem=shared_bytes(config),
        min_blocks_per_mp=1,
        stream=stream,
    )
