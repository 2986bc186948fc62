"""Builds the PTX for 8.0 and for 8.9 into `.cache/ptx/`, so that a later GPU can test the code that those get."""

from .extension import build
from .manifest import ROOT, BuildError, exit_on_error, read_manifest
from .target import Target, own_cuda


def main() -> None:
    if (cuda := own_cuda()) is None:
        raise BuildError("this needs Linux and a CUDA build of torch")
    for arch in ("8.0", "8.9"):
        print("Built", build(Target(read_manifest(), cuda, (arch,), ptx=True)).relative_to(ROOT), flush=True)


if __name__ == "__main__":
    exit_on_error(main)
