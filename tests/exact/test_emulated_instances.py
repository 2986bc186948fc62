"""The dense instances of every architecture, in the emulator. It checks bounds, and needs none of those GPUs."""

import math

import pytest
import torch
from gradient_oracle import check_gradients
from local_build import EXPORTED
from mask_oracle import as_mask, check_forward
from oracle import head_sizes, make_qkv, randn
from ragged_oracle import Flash

from cute_kernels.instances import BACKWARD, BIASED, FORWARD, WHOLE_BACKWARD, TeamBackward


def each(instances):
    """float16 has the tiles of bfloat16."""
    return pytest.mark.parametrize("instance", [x for x in instances if x.dtype != "float16"], ids=lambda x: x.name)


@pytest.fixture
def forced(lib, internal, emulated, patch_plans, make_gpu, instance):
    """Leaves the plan one instance, on a GPU so small that it splits no keys."""
    if not (EXPORTED / f"{instance.name}.ptx").exists():
        pytest.skip(f"needs a build for {instance.arch}")
    own = next(x for x in internal("runtime.instances").INSTANCES if x.name == instance.name)
    teams = isinstance(instance, TeamBackward)
    gpu = make_gpu((int(instance.arch.partition(".")[0]), 0), multiprocessors=7 if teams else 1, l2_bytes=2**20)
    patch_plans("runtime.device", "gpu_of", lambda _: gpu)
    patch_plans("exact.plan", "beats_dense", lambda *_: False)
    patch_plans("exact.dense.choice", "may_be_copy_bound", lambda *_: False)
    if instance in WHOLE_BACKWARD:
        patch_plans("exact.backward.choice", "faster_small_tiles", lambda *kind: own)
    elif instance in BACKWARD:
        patch_plans("exact.backward.choice", "faster_small_tiles", lambda *_: None)
        patch_plans("exact.backward.choice", "_deterministic", lambda *kind: own)
        patch_plans("exact.backward.choice", "fastest_float32", lambda *kind: own)
        patch_plans("exact.backward.choice", "gains_by_fusing", lambda *_: False)
    else:
        patch_plans("exact.dense.choice", "_candidates", lambda *kind: [own])
    yield Flash(lib, "emulated", instance.family)
    assert instance.name in emulated


@each(x for x in FORWARD if x.masked)
def test_a_head_that_sees_nothing_reads_no_other_head(forced, always_listed, instance):
    q, k, v = make_qkv("cpu", 1, 70, 200, 3, 3, *head_sizes(instance), getattr(torch, instance.dtype))
    mask = randn("cpu", 3, 70, 200) > 0
    mask[::2] = False
    mask = as_mask(mask, q.dtype) if instance.scope == BIASED else mask
    check_forward(forced, q, k, v, mask)
    v[:, :, 1] = math.nan
    assert not forced.lib.attention(q, k, v, mask=mask, strategy=forced.strategy)[:, :, ::2].any()


@each(WHOLE_BACKWARD)
def test_gradients_of_sequences_that_fit_a_tile(forced, instance):
    queries, keys = instance.tile_rows - 5, instance.tile_rows - 1
    inputs = make_qkv("cpu", 11, queries, keys, 2, 2, instance.head_dim)
    check_gradients(forced, *inputs, ["mask"], mask=randn("cpu", 2, queries, keys), causal=True)


@each(BACKWARD)
def test_gradients(forced, instance):
    inputs = make_qkv("cpu", 1, 70, 150, 2, 1, *head_sizes(instance), dtype=getattr(torch, instance.dtype))
    check_gradients(forced, *inputs, causal=True)
    if instance.general:
        bias = randn("cpu", 70, 150, dtype=inputs[0].dtype)
        check_gradients(forced, *inputs, ["mask"], mask=bias, softcap=4.0)
