import functools
import gc
import importlib
import re
import subprocess
import sys

import pytest
import torch
from emulator import Emulator
from gpus import CAPABILITY, PRETENDED
from local_build import EXPORTED
from ragged_oracle import Flash

from builder.local import load_build
from builder.manifest import ROOT

# Takes the property tests past 5000 cases on a GPU.
STRESS_SEED_FACTOR = 6
# A skipped test's traceback can hold its CUDA graph. Collecting that during a later capture would spoil it.
torch.compiler.config.force_cudagraph_gc = True


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="more seeds for property tests, and 1000 repeats")
    parser.addoption("--part", default="1/1", metavar="K/N", help="run every Nth test, from the Kth on")


def pytest_collection_finish():
    """Looking for cycles would take a tenth of the time. On a GPU it must go on, since they can hold large tensors."""
    if not torch.cuda.is_available():
        gc.freeze()
        gc.set_threshold(50_000)


def pytest_generate_tests(metafunc):
    if seeds := metafunc.definition.get_closest_marker("seeds"):
        factor = STRESS_SEED_FACTOR if metafunc.config.getoption("stress") else 1
        metafunc.parametrize("seed", range(factor * seeds.args[0]))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def is_repeat(item):
        chosen = getattr(item, "callspec", None)
        return chosen and (chosen.params.get("device"), chosen.params.get("each_family")) == ("cpu", "sm80")

    part, parts = map(int, config.getoption("part").split("/"))
    items[:] = [item for item in items if not is_repeat(item)][part - 1 :: parts]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="GPU test not run: no GPU here"))
        elif item.get_closest_marker("gpu") and CAPABILITY != (9, 0) and needs_hopper(item):
            item.add_marker(pytest.mark.skip(reason="GPU test not run: it needs compute capability 9.0"))


def needs_hopper(item):
    return item.get_closest_marker("hopper") or re.search("sm90|fused|wgmma", item.name)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        needed = re.search(r"needs compute capability (\d+)\.(\d)", str(error))
        if CAPABILITY != (9, 0) and needed and tuple(map(int, needed.groups())) != CAPABILITY:
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session")
def lib():
    lib = load_build()
    if PRETENDED:
        device = importlib.import_module(f"{lib.__name__}.runtime.device")
        pretended = device.typical_gpu(device.Capability(*PRETENDED))
        device.gpu_of = lambda place: pretended if place.type == "cuda" else None
    return lib


@pytest.fixture(scope="session")
def internal(lib):
    """Imports one of the loaded build's private modules."""
    return lambda name: importlib.import_module(f"{lib.__name__}.{name}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["auto", "sm80"])
def each_family(request, lib, monkeypatch):
    """Runs a test on the GPU a second time, with the mma.sync kernels as `attention`'s default."""
    monkeypatch.setattr(lib, "attention", functools.partial(lib.attention, strategy=request.param))


@pytest.fixture
def patch_plans(internal, monkeypatch):
    """Replaces a name in one of the package's modules, and forgets the programs that were planned without that."""

    def forget():
        internal("runtime.execute").programs.clear()
        internal("exact.ragged.plan").choose_ragged.cache_clear()

    yield lambda module, name, value: monkeypatch.setattr(internal(module), name, value) or forget()
    forget()


@pytest.fixture
def make_gpu(internal):
    device = internal("runtime.device")
    return lambda capability=CAPABILITY, **sizes: device.typical_gpu(device.Capability(*capability))._replace(**sizes)


@pytest.fixture
def dry_run(internal):
    """Plans a family's `Call` for a GPU, and returns the program."""

    def plan(planner, call, gpu):
        count = sys.modules[type(call).__module__].TENSORS
        program = internal("runtime.program").dry_program(call[:count], gpu)
        program.finish(planner(program, *program.inputs, *call[count:]))
        return program

    return plan


@pytest.fixture(params=[(9, 0), (8, 9), (8, 0)], ids="{0[0]}.{0[1]}".format)
def guarded(request, internal, patch_plans, make_gpu):
    """`sageattn` and its varlen form quantize at any size, with the arithmetic of the capability that is returned."""
    if request.node.get_closest_marker("gpu") and CAPABILITY not in ((9, 0), request.param):
        pytest.skip("only Hopper has the kernels of the other capabilities too")
    choose = internal("sage.choice").choose_recipe
    patch_plans("sage.choice", "quantizing_pays", lambda *arguments: True)
    patch_plans("sage.plan", "choose_recipe", lambda call, gpu: choose(call, make_gpu(request.param)))
    return request.param


@pytest.fixture(scope="session")
def emulator(internal, tmp_path_factory):
    if not (EXPORTED / "merge_for_90a.ptx").exists():
        pytest.skip("the emulator needs a build for 9.0a that was made here")
    return Emulator(internal("runtime.device").extension, tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulated(emulator, internal, monkeypatch, patch_plans, make_gpu):
    """Gives CPU tensors the plans and the kernels of a small H100. Returns the names of the kernels launched."""
    device, data_ptr = internal("runtime.device"), torch.Tensor.data_ptr
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: emulator.allow(tensor) or data_ptr(tensor))
    describe = device.describe
    patch_plans("runtime.device", "describe", lambda call: emulator.allow_all(call) or describe(call))
    patch_plans("runtime.device", "extension", emulator)
    patch_plans("runtime.device", "gpu_of", lambda _: make_gpu((9, 0), multiprocessors=12, l2_bytes=2**20))
    device.find_kernel.cache_clear()
    yield emulator.launched
    device.find_kernel.cache_clear()
    emulator.reset()


KERNELS = ["emulated-sm90", "emulated-sm80", *(pytest.param(f"cuda-sm{x}", marks=pytest.mark.gpu) for x in (90, 80))]


def make_flash(request, name):
    place, _, strategy = name.partition("-")
    if place == "emulated":
        request.getfixturevalue("emulated")
    return Flash(request.getfixturevalue("lib"), place, strategy or "auto")


@pytest.fixture(params=["cpu", *KERNELS])
def flash(request):
    """The `flash_attn_*` functions: in PyTorch, and on each family of kernels, emulated and real."""
    return make_flash(request, request.param)


@pytest.fixture(params=KERNELS)
def flash_kernels(request):
    return make_flash(request, request.param)


@pytest.fixture
def force(patch_plans):
    """Fixes the result of one of the plan's functions."""
    return lambda name, result: patch_plans("exact.backward.choice", name, lambda *arguments: result)


@pytest.fixture
def always_listed(patch_plans):
    """Calls as short as a test's would otherwise skip no tiles of a floating mask."""
    for name in ("MIN_WORK_TO_SKIP", "MIN_WORK_TO_SKIP_BY_HEAD", "MAX_UNSKIPPED_KEYS"):
        patch_plans("exact.masks.plan", name, 0)


@pytest.fixture(params=["listed", "unlisted"])
def listing(request):
    if request.param == "listed":
        request.getfixturevalue("always_listed")


@pytest.fixture
def always_fused(force):
    force("gains_by_fusing", True)


@pytest.fixture
def little_room(always_fused, force, patch_plans):
    """So that small calls too must reuse the room for Q's sums, and find their deltas on the way."""
    patch_plans("exact.backward.choice", "MIN_RECYCLED_KEYS", 0)
    force("choose_l2_group", 1)
    force("held_batch_heads", 1)


@pytest.fixture(params=["cpu", *KERNELS, "emulated-fused", pytest.param("cuda-fused", marks=pytest.mark.gpu)])
def trainer(request):
    """Like `flash`, and also with the fused backward kernel at sizes that are too small to get it."""
    if "fused" in request.param:
        request.getfixturevalue("little_room")
    return make_flash(request, request.param.replace("fused", "sm90"))


@pytest.fixture
def intercept(internal, patch_plans):
    """Passes each forward call of exact attention through a function, which may return another call to run."""
    execute, planner = internal("runtime.execute").execute, internal("exact.plan").plan_attention
    call_type = internal("exact.call").Call

    def install(function):
        def intercepted(own_planner, tensors, options, *others):
            if own_planner is not planner:
                return execute(own_planner, tensors, options)
            call = call_type(*tensors, *options)
            call = function(call) or call
            return execute(planner, call[: len(tensors)], call[len(tensors) :])

        for module in ("dispatch.route", "dispatch.exact", "integrations.transformers.sequence_ops"):
            patch_plans(module, "execute", intercepted)

    return install


@pytest.fixture
def exact_calls(intercept):
    """Each forward call of exact attention that ran. transformers may swap kernels without an error."""
    seen = []
    intercept(seen.append)
    return seen


@pytest.fixture
def sage_calls(internal, patch_plans):
    """For each call of `sageattn` that ran, whether it quantized."""
    choose, seen = internal("sage.choice").choose_recipe, []

    def spy(*arguments):
        recipe = choose(*arguments)
        seen.append(recipe is not None)
        return recipe

    patch_plans("sage.plan", "choose_recipe", spy)
    patch_plans("runtime.execute", "MAX_PROGRAMS", 0)
    return seen


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def release_large_buffers():
    """Several test processes may share one GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def run_python():
    """Runs a new interpreter in the repository's root, and returns what it printed."""

    def run(*arguments):
        result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
