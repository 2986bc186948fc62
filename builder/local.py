"""Loading this checkout's build the way users load the Hub's."""

import os
from types import ModuleType

import kernels

from .manifest import BUILD

REPO_ID = "org/attention"


def load_build() -> ModuleType:
    """The build in `build/`, unless LOCAL_KERNELS already names another."""
    overrides = os.environ.get("LOCAL_KERNELS", "")
    if f"{REPO_ID}=" not in overrides:
        if not BUILD.is_dir():
            raise FileNotFoundError(f"{BUILD} does not exist; run `make build` first")
        os.environ["LOCAL_KERNELS"] = ":".join(filter(None, [overrides, f"{REPO_ID}={BUILD}"]))
    module: ModuleType = kernels.get_kernel(REPO_ID, version=1)
    return module
