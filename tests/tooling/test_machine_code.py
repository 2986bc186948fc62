"""What the compiler made of the kernels. None of this needs a GPU."""

import re
import subprocess
from collections import Counter
from functools import cache

import pytest
from local_build import EXPORTED, TARGET, built_here, tool

from builder.compress import SECTION, without_fatbin
from builder.extension import objects_of, tree_of
from cute_kernels.instances import (
    BACKWARD,
    FLOAT32_FORWARD,
    FLOAT32_RAGGED,
    FP8,
    FUSED_BACKWARD,
    INSTANCES,
    MASKED_RAGGED,
    SHORT_FORWARD,
    SM80_FORWARD,
    SM80_RAGGED,
    SM90_FORWARD,
    SM90_RAGGED,
    SM90_SHORT_FORWARD,
    WHOLE_BACKWARD,
    TeamBackward,
)

pytestmark = built_here
# Bytes: room for some addresses, but not for an accumulator.
FEW_SPILLS = 124


def each(instances):
    return pytest.mark.parametrize("instance", instances, ids=lambda instance: instance.name)


@cache
def disassemble(cubin):
    return subprocess.run([tool("nvdisasm"), "-c", "-ndf", cubin], capture_output=True, text=True, check=True).stdout


def kernels_of(source, arch, directory):
    """The machine code of each kernel in a CUDA C++ file, by its mangled name."""
    compiled = objects_of(TARGET.cuda, TARGET.portable) / f"{source.replace('/', '_')}.o"
    subprocess.run([tool("cuobjdump"), "-xelf", "all", compiled], cwd=directory, capture_output=True, check=True)
    cubin = next(directory.glob(f"*.sm_{arch}.cubin"), None) or pytest.skip(f"the build left out {arch}")
    return {code.partition(":")[0]: code for code in disassemble(cubin).split("\n.text.")[1:]}


def between_products(code, instruction="MMA"):
    """From the first such matrix instruction to the last: the main loop."""
    return code[code.index(instruction) : code.rindex(instruction)]


def cubin_of(instance):
    if not (tree_of(TARGET.cuda) / "exported" / f"{instance.name}.o").exists():
        pytest.skip(f"the build left out {instance.arch}")
    return EXPORTED / f"{instance.name}.cubin"


def spilled_bytes(instance):
    usage = subprocess.run(
        [tool("cuobjdump"), "-res-usage", cubin_of(instance)], capture_output=True, text=True, check=True
    )
    return max(map(int, re.findall(r"STACK:(\d+)", usage.stdout)))


@each({instance.arch: instance for instance in INSTANCES}.values())
def test_the_staged_object_unpacks_to_the_exported_code(instance, tmp_path):
    cubin, staged = cubin_of(instance), tree_of(TARGET.cuda) / "exported" / f"{instance.name}.o"
    subprocess.run(["objcopy", "-O", "binary", f"--only-section={SECTION}", staged, tmp_path / "section"], check=True)
    section = (tmp_path / "section").read_bytes()
    assert len(section) < cubin.stat().st_size
    (tmp_path / "code.fatbin").write_bytes(section.removeprefix(without_fatbin(section)))
    subprocess.run([tool("cuobjdump"), "-xelf", "all", "code.fatbin"], cwd=tmp_path, capture_output=True, check=True)
    assert next(tmp_path.glob(f"*.sm_{instance.arch.replace('.', '')}.cubin")).read_bytes() == cubin.read_bytes()


def test_the_build_holds_each_instance_of_its_architectures(internal):
    built = {
        instance.arch for instance in INSTANCES if internal("runtime.device").extension.find_kernel(instance.name) >= 0
    }
    assert built
    for instance in INSTANCES:
        assert (
            instance.arch not in built
            or internal("runtime.device").find_kernel(instance.name, internal("runtime.device").HOPPER) >= 0
        )


@each(SM80_FORWARD + SHORT_FORWARD + SM80_RAGGED + MASKED_RAGGED + WHOLE_BACKWARD)
def test_uses_mma_sync_and_asynchronous_copies(instance):
    code = disassemble(cubin_of(instance))
    products = {"bfloat16": "HMMA.16816.F32.BF16", "float16": "HMMA.16816.F32", "float32": "HMMA.1688.F32.TF32"}
    assert set(re.findall(r"H\w?MMA[.\w]+", code)) == {products[instance.dtype]}
    assert all(instruction in code for instruction in ("LDGSTS", "LDSM"))
    assert spilled_bytes(instance) <= FEW_SPILLS


@each([x for x in SM80_RAGGED + MASKED_RAGGED if x.general and not x.deep and (x.warps == 1 or not x.masked)])
def test_a_general_ragged_kernel_has_its_own_loop_for_calls_without_options(instance):
    code, each_loop = disassemble(cubin_of(instance)), 2 * instance.head_dim * instance.tile_keys // (16 * 8)
    assert code.count("HMMA") == 2 * each_loop
    # Some versions of ptxas give a copy with a cache policy an odd descriptor, which is an illegal instruction.
    assert not re.search(r"desc\[UR(\d*[13579]|Z)\]", code)


@each(FLOAT32_FORWARD + FLOAT32_RAGGED)
def test_float32_takes_three_float16_products(instance):
    code, depth = disassemble(cubin_of(instance)), instance.head_dim + instance.value_dim
    if instance.wgmma:
        assert len(re.findall(r"HGMMA\.64x\d+x16\.F32 ", code)) == 3 * (instance.head_dim + instance.tile_keys) // 16
        assert code.count("WARPGROUP.DEPBAR") == 2
    else:
        assert code.count("HMMA.16816.F32 ") == 3 * depth * instance.tile_keys // (16 * 8)
    assert spilled_bytes(instance) <= (0 if instance.stages else FEW_SPILLS)


@each(SM90_FORWARD + SM90_SHORT_FORWARD + SM90_RAGGED)
def test_uses_tma_and_asynchronous_wgmma_without_spills(instance):
    code = disassemble(cubin_of(instance))
    products = re.findall(r"HGMMA\.64x(\d+)x16\.F32(\.BF16)?", code)
    kind = ".BF16" if instance.dtype == "bfloat16" else ""
    assert set(products) == {(str(instance.tile_keys), kind), (str(instance.value_dim), kind)}
    assert "UTMALDG" in code
    assert "USETMAXREG" in code
    assert spilled_bytes(instance) <= (
        FEW_SPILLS if instance.scales_scores or (instance.ragged and instance.scope) else 0
    )
    # When ptxas gives up on overlapping them, it waits after every single wgmma.
    assert code.count("WARPGROUP.DEPBAR") < len(products) / 2


@each(FP8)
def test_fp8_kernels_use_their_products(instance):
    code, products = disassemble(cubin_of(instance)), {"HMMA.16816.F32"}
    if instance.family == "sm90":
        widths = (instance.tile_keys, instance.value_dim)
        products = {f"HGMMA.64x{width}x16.F32" for width in widths}
        if instance.native:
            parts = [instance.part_columns] * (instance.value_dim > instance.part_columns)
            products = {f"QGMMA.64x{x}x32.F32.E4M3.E4M3" for x in (widths[0], instance.part_columns + 8, *parts)}
            assert code.count("WARPGROUP.DEPBAR") == 1 + instance.value_dim // instance.part_columns
        assert ("MULTICAST" in code) == (instance.tile_blocks > 1)
    assert set(re.findall(r"[HQ]G?MMA[.\w]+", code)) == products
    assert spilled_bytes(instance) <= FEW_SPILLS


@each(BACKWARD)
def test_backward_kernels_use_their_family_s_products(instance):
    code = disassemble(cubin_of(instance))
    if instance.family == "sm90":
        assert all(instruction in code for instruction in ("HGMMA", "UTMALDG", "USETMAXREG"))
        # In float32, each of the three gradients waits for its own product. A team's step has no other wait.
        waits = 1 if isinstance(instance, TeamBackward) else 2
        assert code.count("WARPGROUP.DEPBAR") == waits * len(instance.kernels) + 3 * (instance.dtype == "float32")
    else:
        product = "HMMA.1688.F32.TF32" if instance.dtype == "float32" else "HMMA.16816.F32"
        assert all(instruction in code for instruction in (product, "LDGSTS", "LDSM"))
    # The deep float32 kernels are faster with their longer steps, although those spill some operands.
    assert spilled_bytes(instance) <= FEW_SPILLS * (3 if instance.deep and instance.dtype == "float32" else 1)


@each(FUSED_BACKWARD)
def test_the_fused_backward_kernel_overlaps_its_products_without_spills(instance):
    code = disassemble(cubin_of(instance))
    assert all(instruction in code for instruction in ("HGMMA", "UTMALDG", "F32x4"))
    assert code.count("WARPGROUP.DEPBAR") == (10 if instance.wide else 8)
    # With an option, head size 64 keeps a few addresses on the stack.
    if not ((instance.drops or instance.caps) and instance.head_dim == 64):
        assert not re.search(r"\b(STL|LDL)\b", between_products(code, "GMMA")), "registers spill"
    # The producer has 24 registers, and with a mask or three panels it keeps a few addresses on the stack.
    assert spilled_bytes(instance) <= (FEW_SPILLS if instance.masked or instance.head_dim == 48 else 0)


@each([x for x in INSTANCES if x.module.startswith(("ragged", "fp8")) and x.arch != "8.0"])
def test_ragged_kernels_wait_for_the_one_before_they_touch_memory(instance):
    code = disassemble(cubin_of(instance))
    # Merging and decoding first read indices that are two kernels old.
    reads_early = instance.module == "ragged.merge" or getattr(instance, "warps", 0) == 1
    access = r"\b(LDGSTS|LDG\.E\.64|STG)" if reads_early else r"\b(LDG|STG|ATOMG|UTMALDG)"
    assert code.index("ACQBULK") < re.search(access, code).start()


@each([x for x in INSTANCES if x.module.startswith(("backward", "masks")) and x.arch != "8.0"])
def test_backward_and_mask_kernels_wait_for_the_one_before_they_touch_memory(instance):
    kernels = disassemble(cubin_of(instance)).split("\n.text.")[1:]
    assert len(kernels) >= (2 if instance in BACKWARD + FUSED_BACKWARD else 1)
    for code in kernels:
        assert code.index("ACQBULK") < re.search(r"\b(LDG|STG|ATOMG|UTMALDG)", code).start()


def test_quantized_wgmma_kernels(internal, tmp_path):
    kernels, tilings = kernels_of("sage/attention_wgmma.cu", "90a", tmp_path), internal("sage.tilings").TILINGS
    assert len(kernels) == len(tilings)
    for tiling in tilings:
        assert internal("runtime.device").find_kernel(tiling.name, internal("runtime.device").HOPPER) >= 0
        fp8 = tiling.values == "fp8"
        (code,) = (
            code
            for name, code in kernels.items()
            if f"Li{tiling.head_dim}ELb{fp8:d}ELi{tiling.rows // 64}ELb{tiling.masked:d}E" in name
        )
        values = f"QGMMA.64x{tiling.head_dim}x32.F32.E4M3.E4M3" if fp8 else f"HGMMA.64x{tiling.head_dim}x16.F32"
        assert all(instruction in code for instruction in ("IGMMA.64x128x32.S8.S8", values, "UTMALDG", "USETMAXREG"))
        assert code.count("WARPGROUP.DEPBAR") == (4 if fp8 and tiling.rows == 128 else 2)
        assert not re.search(r"\b(STL|LDL)\b", between_products(code, "GMMA")), "registers spill"
        # Between Q's rotation and the loop, once a tile, the kernel with the fewest registers to spare reloads six.
        reloads = 6 if (tiling.head_dim, tiling.rows) == (128, 192) else 0
        spills = Counter(re.findall(r"\b(STL|LDL)\b", between_products(code)))
        assert spills <= Counter(LDL=reloads), f"registers spill in {tiling.name}"


@pytest.mark.parametrize(
    ("values", "arch", "products"),
    [
        *(("fp16", arch, {"HMMA.16816.F32": 4, "HMMA.16816.F16": 4}) for arch in ("80", "89", "90a", "100", "120")),
        *(("fp8", arch, {"QMMA.16832.F32.E4M3.E4M3": 4, "QMMA.16832.F16.E4M3.E4M3": 4}) for arch in ("89", "120")),
    ],
)
def test_quantized_mma_kernels_sum_in_the_types_that_they_name(tmp_path, values, arch, products):
    kernels = kernels_of(f"sage/attention_mma_{values}.cu", arch, tmp_path).values()
    assert all("IMMA.16832.S8.S8" in code for code in kernels)
    # Before the first score, products rotate Q.
    loops = (code.partition("IMMA")[2] for code in kernels)
    assert Counter(name for code in loops for name in set(re.findall(r"[HQ]MMA[.\w]+", code))) == products


@pytest.mark.parametrize(
    "source", ["attention_wgmma", "channel_statistics", "convert_values", "quantize_int8", "quantize_keys", "screen"]
)
def test_kernels_that_start_early_wait_before_they_load(tmp_path, source):
    for code in kernels_of(f"sage/{source}.cu", "90a", tmp_path).values():
        assert code.index("ACQBULK") < code.index("LDG.")


def test_mla_kernels(tmp_path):
    (tmp_path / "mma").mkdir()
    hopper, older = (
        kernels_of("mla/attention_wgmma.cu", "90a", tmp_path),
        kernels_of("mla/attention_mma.cu", "80", tmp_path / "mma"),
    )
    assert (len(hopper), len(older)) == (16, 2)
    for code in hopper.values():
        assert all(instruction in code for instruction in ("HGMMA.64x64x16", "HGMMA.64x128x16", "LDGSTS", "USETMAXREG"))
        assert code.count("WARPGROUP.DEPBAR") == 3
    for code in (*hopper.values(), *older.values()):
        assert not re.search(r"\b(STL|LDL)\b", between_products(code)), "registers spill"


def test_the_indexer_multiplies_in_fp8_on_hopper(tmp_path):
    (code,) = kernels_of("indexer/logits_wgmma.cu", "90a", tmp_path).values()
    assert code.count("QGMMA.64x64x32.F32.E4M3.E4M3") == 4
    assert not re.search(r"\b(STL|LDL)\b", code)


def test_the_few_token_mla_kernels_do_not_spill(tmp_path):
    kernels = kernels_of("mla/attention_tokens.cu", "90a", tmp_path)
    assert len(kernels) == 4
    for code in kernels.values():
        assert "HMMA.16816.F32" in code
        assert not re.search(r"\b(STL|LDL)\b", code)
