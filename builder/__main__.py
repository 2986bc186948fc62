import argparse

from .extension import build
from .manifest import ROOT, exit_on_error, read_manifest
from .target import RELEASED_CUDAS, Target, add_arguments, archs_for, has_gpu, own_cuda, parse_cudas


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m builder", description="Build variants into build/.")
    add_arguments(parser)
    parser.add_argument("--portable", action="store_true", help="compile for manylinux_2_28; needs micromamba")
    parser.add_argument("--release", action="store_true", help=f"portable, and CUDA {', '.join(RELEASED_CUDAS)}")
    parser.add_argument("--only-what-runs", action="store_true", help="without a GPU, only the CPU variant")
    arguments, manifest = parser.parse_args(), read_manifest()
    cudas = parse_cudas(arguments.cuda or (" ".join(RELEASED_CUDAS) if arguments.release else own_cuda() or ""))
    if arguments.only_what_runs and not has_gpu():
        print("Built", build(Target(manifest)).relative_to(ROOT), "alone, as there is no GPU here.")
        return
    portable = arguments.portable or arguments.release
    for target in (
        Target(manifest),
        *(Target(manifest, cuda, archs_for(manifest, cuda, arguments.archs), portable) for cuda in cudas),
    ):
        print("Built", build(target).relative_to(ROOT), flush=True)
    if not cudas:
        print("Left out the CUDA variant: it needs Linux and a CUDA build of torch.")


if __name__ == "__main__":
    exit_on_error(main)
