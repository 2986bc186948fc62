import argparse
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from .extension import compile_extension
from .manifest import ROOT, BuildError, Manifest, read_manifest
from .toolkit import find_toolkit
from .variant import assemble, build_id


def build_cuda(manifest: Manifest, archs: tuple[str, ...], cuda_version: str) -> Path:
    toolkit = find_toolkit(cuda_version)
    inputs = (*manifest.sources, *(ROOT / "cute_kernels").rglob("*.py"))
    identifier = build_id(manifest, "cuda", inputs, (archs, toolkit.version, version("nvidia-cutlass-dsl")))
    extension = compile_extension(manifest, identifier, archs, toolkit, Path(torch.__path__[0]), Path(sys.executable))
    abi = "{}{}".format(*manifest.torch_abi)
    # Named for torch's CUDA, which is what `kernels` compares and whose runtime library the extension will use.
    variant = f"torch-stable-abi{abi}-cu{cuda_version.replace('.', '')}-{platform.machine()}-linux"
    return assemble(manifest, variant, identifier, extension, archs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m builder", description="Build every variant into build/.")
    parser.add_argument("--archs", default="", help='such as "9.0a"; by default, all that build.toml lists')
    manifest = read_manifest()
    archs = manifest.select_archs(parser.parse_args().archs)
    print("Built", assemble(manifest, "torch-cpu", build_id(manifest, "cpu")).relative_to(ROOT), flush=True)
    if torch.version.cuda is None or sys.platform != "linux":
        print("Left out the CUDA variant: it needs Linux and a CUDA build of torch.")
    else:
        print("Built", build_cuda(manifest, archs, torch.version.cuda).relative_to(ROOT))


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(f"error: {error}")
