"""Flash attention forward for Hopper, on a persistent grid of one block an SM, or of two with one consumer each.

Warps
    Warpgroup 0 gives up its registers, and one of its threads is the producer (`forward_producer`).
    Warpgroups 1 and up are consumers of 64 query rows each (`forward_consumer`). Step j issues S = Q·K[j]ᵀ and
    O += P[j-1]·V[j-1] together, then turns S into P[j]. Nothing ties the consumers to one another but the buffers, so
    one's softmax runs under the others' products.

Shared memory (`forward_memory`)
    Q for each consumer | K stages | V stages | each warp's output | stages of a bias |
    each warp's rows of the mask, or `Notes` | its `Exchange`, in a deep kernel | work slots | barriers

Barriers: a `Pipeline` of full and empty barriers for each of
    work   filled by the producer's store; released once read
    Q      one pipeline for each consumer; released once Q is in registers, or else after the tile's last Q·Kᵀ
    K, V   filled by TMA; released when the product that reads the stage ends, or unread if the mask hides it. A bias
           arrives with K, which is then released only once the bias is read.
"""

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
from cutlass import GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from ..common.access import follow_previous_kernel
from ..common.arguments import Forward
from ..common.fragments import ELEMENT_BYTES
from ..instances import BIASED, Sm90Forward
from ..masks import bias_tiles
from . import cluster, tma
from .forward_consumer import Consumer
from .forward_memory import WARPS_PER_GROUP, Layouts, Memory, shared_bytes
from .forward_producer import Producer

# Registers a thread for the producer and for a consumer, by the number of consumer warpgroups.
REGISTERS = {1: (40, 216), 2: (24, 240), 3: (32, 160), 4: (32, 112)}
GENERAL_REGISTERS = (40, 232)


@cute.jit
def set_up(config: cutlass.Constexpr[Sm90Forward], maps: tuple[TensorMap, ...]) -> tuple[Int32, Memory]:
    """Returns the warp's number, and shared memory with its barriers ready."""
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    memory = Memory.carve(config)
    if warp == 0:
        with cute.arch.elect_one():
            for index in cutlass.range_constexpr(len(maps)):
                tma.prefetch_map(maps[index])
            memory.initialize(config)
    cute.arch.mbarrier_init_fence()
    cluster.meet() if cutlass.const_expr(config.deep or config.tile_blocks > 1) else cute.arch.sync_threads()
    return warp, memory


@cute.kernel
def attention_forward(
    config: cutlass.Constexpr[Sm90Forward],
    q_map: GridConstant[TensorMap],
    k_map: GridConstant[TensorMap],
    v_map: GridConstant[TensorMap],
    out_map: GridConstant[TensorMap],
    args: Forward,
) -> None:
    _run(config, (q_map, k_map, v_map), out_map, None, args)


@cute.kernel
def attention_forward_biased(
    config: cutlass.Constexpr[Sm90Forward],
    q_map: GridConstant[TensorMap],
    k_map: GridConstant[TensorMap],
    v_map: GridConstant[TensorMap],
    out_map: GridConstant[TensorMap],
    bias_map: GridConstant[TensorMap],
    args: Forward,
) -> None:
    _run(config, (q_map, k_map, v_map), out_map, bias_map, args)


@cute.jit
def _run(
    config: cutlass.Constexpr[Sm90Forward],
    maps: tuple[TensorMap, TensorMap, TensorMap],
    out_map: TensorMap,
    bias_map: TensorMap | None,
    args: Forward,
) -> None:
    warp, memory = set_up(config, maps)
    if cutlass.const_expr(config.deep):
        out = args.results.out.from_column(cluster.rank() * config.value_dim, ELEMENT_BYTES)
        args = args._replace(results=args.results._replace(out=out))
    roomy = config.masked and config.warpgroups == 2
    registers = GENERAL_REGISTERS if cutlass.const_expr(roomy) else REGISTERS[config.warpgroups]
    if cutlass.const_expr(config.masked):
        follow_previous_kernel(config.arch)
    if warp < WARPS_PER_GROUP:
        cute.arch.setmaxregister_decrease(registers[0])
        if warp == 0:
            with cute.arch.elect_one():
                Producer(config, memory, *maps, bias_map, args).run()
    else:
        cute.arch.setmaxregister_increase(registers[1])
        Consumer(config, memory, out_map, args, warp - WARPS_PER_GROUP).run()


def launch_options(config: Sm90Forward, blocks: Int32, *columns: Int32 | Int64) -> dict[str, object]:
    """`columns` are those of Q and V. A kernel with clusters gets one for each of `blocks`."""
    threads = (config.warpgroups + 1) * cute.arch.THREADS_PER_WARPGROUP
    sizes = {"grid": (blocks, 1, 1), "block": (threads, 1, 1), "smem": shared_bytes(config)}
    if config.deep:
        sizes |= cluster.grid_for(blocks, config.head_dim, *columns)
    elif config.tile_blocks > 1:
        sizes |= {"grid": (blocks * config.tile_blocks, 1, 1), "cluster": (config.tile_blocks, 1, 1)}
    return sizes | {"min_blocks_per_mp": config.blocks_per_sm, "preferred_smem_carveout": -1}


def start(config: Sm90Forward, args: Forward, blocks: Int32, stream: cuda.CUstream) -> None:
    layouts, heads = Layouts.of(config), args.order.heads
    sequences, queries, keys = args.order.batch_heads // heads, args.visibility.queries, args.visibility.keys
    maps = [
        tma.describe(args.q, sequences, queries, heads, layouts.q),
        tma.describe(args.k, sequences, keys, heads // args.group_size, layouts.k),
        tma.describe(args.v, sequences, keys, heads // args.group_size, layouts.v),
        tma.describe(args.results.out, sequences, queries, heads, layouts.out),
    ]
    if config.scope == BIASED:
        maps.append(bias_tiles.describe(args.mask, args.q.address, sequences, heads, layouts.bias))
    kernel = attention_forward_biased if config.scope == BIASED else attention_forward
    kernel(config, *maps, args).launch(
        **launch_options(config, blocks, args.q.columns, args.v.columns), stream=stream, use_pdl=config.masked
    )
