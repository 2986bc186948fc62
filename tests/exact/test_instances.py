"""Every forward instance of this GPU's architecture, whichever the plan would choose."""

import math

import pytest
import torch
from gpus import ARCH
from oracle import check, head_sizes, make_qkv, randn

from cute_kernels.instances import BIASED, FORWARD, PLAIN, SM90_FORWARD, SPARSE

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("always_listed")]
INSTANCES = [instance for instance in FORWARD if instance.arch == ARCH]


def each(instances):
    return pytest.mark.parametrize("instance", instances, ids=lambda instance: instance.name)


@pytest.fixture
def inputs(instance, internal, patch_plans):
    """Leaves the plan one instance, and makes inputs of its dtype and head sizes."""
    own = next(x for x in internal("runtime.instances").FORWARD if x.name == instance.name)
    patch_plans("exact.dense.choice", "_candidates", lambda *kind: [own])
    patch_plans("exact.dense.choice", "may_be_copy_bound", lambda *_: False)
    patch_plans("exact.plan", "beats_dense", lambda *_: False)
    dtype = getattr(torch, instance.dtype)
    return lambda *shape: make_qkv("cuda", *shape, *head_sizes(instance), dtype)


@pytest.fixture(params=[1, 5, 132], ids="{}_sms".format)
def gpu_size(request, patch_plans, make_gpu):
    """A GPU made to look small takes small problems through every turn of the tile order, and splits no keys."""
    patch_plans("runtime.device", "gpu_of", lambda _: make_gpu(multiprocessors=request.param, l2_bytes=2**21))


@pytest.mark.edge
@pytest.mark.usefixtures("gpu_size")
@each(INSTANCES)
def test_ragged_shapes(lib, inputs):
    for queries, keys in [(1, 1), (1, 900), (700, 1), (513, 513), (600, 130), (260, 777), (768, 640)]:
        for causal in (False, True):
            check(lib, *inputs(1, queries, keys, 7, 7), causal=causal)
    check(lib, *inputs(3, 300, 500, 4, 2), causal=True, scale=-3.0)


@pytest.mark.edge
@each([instance for instance in SM90_FORWARD if instance.cuts_tiles])
def test_cutting_tiles_changes_no_bit(lib, internal, monkeypatch, instance, inputs):
    def attend(tensors, cut, pieces):
        def forced(self, work, schedule, gpu):
            return schedule._replace(blocks=3), internal("runtime.tail").Tail(schedule.tiles - cut, pieces)

        monkeypatch.setattr(internal("runtime.tail").Cutter, "cut", forced)
        internal("runtime.execute").programs.clear()
        return check(lib, *tensors)

    for queries in (instance.tile_rows + 1, 2 * instance.tile_rows - 70, 2 * instance.tile_rows):
        tensors = inputs(1, queries, 300, 4, 2)
        whole = attend(tensors, 0, 1)
        for cut, pieces in ((1, 2), (4, 2), (3, instance.warpgroups)):
            assert all(map(torch.equal, attend(tensors, cut, pieces), whole))


def mask_for(instance, bias):
    return bias if instance.scope == BIASED else bias >= 0 if instance.masked else None


def patchy_bias(dtype, keys=777):
    bias = randn("cuda", 2, 4, 300, keys, dtype=dtype)
    bias[0, :, :, 100:600], bias[1, :, :, :400], bias[:, 1, :256] = -math.inf, 0, -math.inf
    return bias


@pytest.mark.edge
@pytest.mark.usefixtures("gpu_size")
@each([instance for instance in INSTANCES if instance.general])
def test_options(lib, inputs):
    q, k, v = inputs(2, 300, 777, 4, 2)
    bias = patchy_bias(q.dtype)
    for mask in (bias, bias >= 0, bias.float()[:, :1], bias.mT.contiguous().mT):
        check(lib, q, k, v, mask=mask)
    check(lib, q, k, v, causal=True, mask=bias[0, 0], window=(500, -1), softcap=3.0, sinks=bias[1, 0, 0, -4:])


@pytest.mark.edge
@pytest.mark.usefixtures("gpu_size")
@each([instance for instance in INSTANCES if instance.scope == SPARSE])
def test_bits(lib, inputs):
    q, k, v = inputs(2, 300, 777, 4, 2)
    mask = patchy_bias(q.dtype) >= 0
    for scale in (None, -0.2, 0.0):
        check(lib, q, k, v, mask=mask, scale=scale)
    check(lib, q, k, v, causal=True, mask=mask[0, 0], window=(500, -1), sinks=randn("cuda", 4))


@pytest.mark.edge
@pytest.mark.usefixtures("gpu_size")
@each([instance for instance in INSTANCES if instance.scope == BIASED])
def test_biases(lib, inputs):
    q, k, v = inputs(2, 300, 777, 4, 2)
    bias = patchy_bias(q.dtype, 784)[..., :777]
    for mask in (bias, bias[:, :1, :1], bias[:1]):
        check(lib, q, k, v, mask=mask, scale=-0.1)
    check(lib, q, k, v, softcap=3.0)
    check(lib, q, k, v, causal=True, mask=bias[0, 0], window=(500, -1), softcap=3.0, sinks=bias[1, 0, 0, -4:])


@pytest.mark.edge
@pytest.mark.usefixtures("gpu_size")
@each([instance for instance in INSTANCES if instance.scope != PLAIN])
def test_windows_and_sinks(lib, inputs):
    for queries, keys in [(1, 900), (700, 700), (900, 300), (300, 1100)]:
        q, k, v = inputs(2, queries, keys, 4, 2)
        check(lib, q, k, v, window=(200, 30))
        check(lib, q, k, v, window=(0, 0), scale=-0.1)
        check(lib, q, k, v, window=(128, -1), causal=True, sinks=randn("cuda", 4) * 4)
    check(lib, q, k, v, window=(7, -1), scale=0.0, sinks=randn("cuda", 4))


@pytest.mark.parametrize("causal", [False, True])
@each(INSTANCES)
def test_repeats_bit_for_bit_on_a_full_gpu(lib, instance, inputs, causal):
    q, k, v = inputs(3, 1100, 1300, 24, 8)
    options = {"causal": causal, "mask": mask_for(instance, randn("cuda", 1100, 1304, dtype=q.dtype)[:, :1300])}
    options["window"] = (700, -1) if instance.scope != PLAIN else None
    out, lse = check(lib, q, k, v, **options)
    for _ in range(10):
        again, lse_again = lib.attention(q, k, v, return_lse=True, **options)
        assert torch.equal(again, out)
        assert torch.equal(lse_again, lse)


@each(INSTANCES)
def test_repeats_bit_for_bit_from_a_cold_cache(lib, instance, inputs):
    """Cache misses drive a block's warpgroups apart, which shows a buffer that is freed too soon."""
    q, k, v = inputs(2, 300, 777, 4, 2)
    mask = (
        patchy_bias(torch.float32)[:, :1]
        if instance.general
        else mask_for(instance, patchy_bias(q.dtype, 784)[..., :777])
    )
    out, _ = check(lib, q, k, v, mask=mask)
    flush, differing = torch.empty(2**26, dtype=torch.uint8, device="cuda"), 0
    for _ in range(300):
        flush.zero_()
        differing += (lib.attention(q, k, v, mask=mask) != out).sum()
    assert differing == 0
