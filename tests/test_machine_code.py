"""What the compiler made of the kernels. None of this needs a GPU."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from builder.extension import DIRECTORY
from cute_kernels.instances import SM90_FORWARD

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="the CUDA variant needs a CUDA build of torch")
each_instance = pytest.mark.parametrize("instance", SM90_FORWARD, ids=lambda instance: instance.name)


@each_instance
def test_the_build_holds_the_instance(internal, instance):
    assert internal("_gpu").find_kernel(instance.name, internal("_gpu").HOPPER) >= 0


@each_instance
def test_uses_tma_and_asynchronous_wgmma_without_spills(instance):
    cubin = DIRECTORY / "kernels" / f"{instance.name}.cubin"
    if not cubin.exists():
        pytest.skip("the build was made elsewhere")
    tool = shutil.which("nvdisasm") or Path(find_spec("triton").origin).parent / "backends/nvidia/bin/nvdisasm"
    code = subprocess.run([tool, "-c", cubin], capture_output=True, text=True, check=True).stdout

    products = re.findall(r"HGMMA\.64x(\d+)x16\.F32(\.BF16)?", code)
    kind = ".BF16" if instance.dtype == "bfloat16" else ""
    assert set(products) == {(str(instance.tile_keys), kind), (str(instance.value_dim), kind)}
    assert "UTMALDG" in code
    assert "USETMAXREG" in code
    assert not re.search(r"\b(STL|LDL)\b", code), "registers spill"
    # When ptxas gives up on overlapping them, it waits after every single wgmma.
    assert code.count("WARPGROUP.DEPBAR") < len(products) / 2
