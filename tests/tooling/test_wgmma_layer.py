"""The options of `wgmma.gemm`, read from the PTX that they give."""

import os
import re

import pytest

os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")
cutlass = pytest.importorskip("cutlass", reason="needs the CuTe DSL")

import cutlass.cute as cute  # noqa: E402

from cute_kernels.common.fragments import make_accumulator  # noqa: E402
from cute_kernels.common.tiles import Shared, TileLayout  # noqa: E402
from cute_kernels.sm90 import wgmma  # noqa: E402


@cute.kernel
def probe_kernel(body: cutlass.Constexpr, address: cutlass.Int32):
    body(address)


@cute.jit
def probe(body: cutlass.Constexpr, address: cutlass.Int32):
    probe_kernel(body, address).launch(grid=(1, 1, 1), block=(128, 1, 1))


@pytest.fixture
def ptx(tmp_path_factory):
    """The code of a product of A (64 x 32, 2 stages) and B (96 x 32, 3 stages), given in the order `order`."""

    def compile_product(order="ab", transposed=False, **options):
        def body(address):
            a_layout = TileLayout(cutlass.BFloat16, *((32, 64) if transposed else (64, 32)), stages=2)
            operands = {
                "a": Shared(a_layout, address, transposed),
                "b": Shared(TileLayout(cutlass.BFloat16, 96, 32, stages=3), address + a_layout.bytes),
            }
            accumulator = make_accumulator(96)
            accumulator.fill(1.0)
            wgmma.gemm(accumulator, *(operands[name] for name in order), **options)

        directory = tmp_path_factory.mktemp("ptx")
        cute.compile(probe, body, cutlass.Int32(0), options=f"--gpu-arch sm_90a --keep-ptx --dump-dir {directory}")
        text = next(directory.glob("*.ptx")).read_text()
        return re.sub(r"kernel_cutlass\w+", "kernel", text[text.index(".visible .entry") :])

    return compile_product


def test_one_instruction_for_each_16_columns_then_a_wait(ptx):
    code = ptx()
    assert code.count("wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16") == 2
    assert "wgmma.wait_group" in code
    assert "wgmma.wait_group" not in ptx(wait=False)


def test_swap_exchanges_operands_and_their_stages(ptx):
    assert ptx("ba", swap=True, a_stage=2, b_stage=1) == ptx("ab", a_stage=1, b_stage=2)


def test_each_option_changes_the_code(ptx):
    options = [{}, {"accumulate": True}, {"a_stage": 1}, {"b_stage": 1}, {"transposed": True}]
    assert len({ptx(**option) for option in options}) == len(options)


def test_the_rows_operand_must_have_64_rows(ptx):
    with pytest.raises(Exception, match="64 rows"):
        ptx("ba")


@pytest.mark.parametrize(("columns", "swizzle", "panels"), [(64, 128, 1), (96, 64, 3), (80, 32, 5), (256, 128, 4)])
def test_layouts_take_the_widest_swizzle_and_no_padding(columns, swizzle, panels):
    layout = TileLayout(cutlass.Float16, 80, columns, stages=2)
    assert (layout.swizzle_bytes, layout.panels, layout.bytes) == (swizzle, panels, 2 * 80 * columns * 2)
