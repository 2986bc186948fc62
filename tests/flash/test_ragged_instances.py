"""Every ragged instance of this GPU's architecture, whichever the plan would choose."""

import random

import pytest
import torch
from gpus import ARCH
from mask_oracle import as_mask, check_forward, patchy
from oracle import head_sizes, make_qkv, randn
from ragged_oracle import Flash

from cute_kernels.instances import MASKED_RAGGED, PLAIN, RAGGED


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def forced(request, lib, internal, instance, patch_plans):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    division = internal("exact.ragged.choice").Division
    own = next(x for x in internal("runtime.instances").RAGGED if x.name == instance.name)
    forced = division(None, own, 2**29) if own.splits_keys else division(own, None, -1)
    patch_plans("exact.ragged.plan", "divide", lambda *_: forced)
    return Flash(lib, request.param, instance.family)


@pytest.mark.edge
@pytest.mark.parametrize(
    "instance", [x for x in RAGGED if x.arch == ARCH and not x.masked], ids=lambda instance: instance.name
)
def test_instance(forced, instance):
    lengths = [(1, 1), (270, 330), (70, 20), (2, 600), (9, 0)]
    inputs = forced.sequences(lengths, 2, 1, *head_sizes(instance), getattr(torch, instance.dtype))
    options = {"s_aux": randn(forced.device, 2)}
    if instance.scope != PLAIN:
        options["window_size"] = (100, 30)
    if instance.general:
        options |= {"softcap": 4.0, "alibi_slopes": torch.rand(len(lengths), 2, device=forced.device) / 8}
    forced.check_varlen(*inputs, causal=True, softmax_scale=-0.1)
    forced.check_varlen(*inputs, 16, 3 * instance.splits_keys, **options)


@pytest.mark.edge
@pytest.mark.parametrize("instance", [x for x in MASKED_RAGGED if x.arch == ARCH], ids=lambda instance: instance.name)
def test_masked_instance(forced, instance):
    inputs = make_qkv(forced.device, 2, 21, 700, 4, 2, *head_sizes(instance), dtype=getattr(torch, instance.dtype))
    kept = patchy(random.Random(0), forced.device, (2, 4, 21, 700))
    check_forward(forced, *inputs, kept, causal=True, scale=-0.1)
    bias = as_mask(kept[0], inputs[0].dtype) + randn(forced.device, 700).to(inputs[0].dtype)
    check_forward(forced, *inputs, bias, window=(300, 5), softcap=4.0, sinks=randn(forced.device, 4))


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["sm90", "sm80"])
@pytest.mark.parametrize("page_size", [None, 16])
def test_a_large_mixed_batch_repeats_bit_for_bit_from_a_cold_cache(lib, strategy, page_size):
    flash = Flash(lib, "cuda", strategy)
    inputs = flash.sequences([(1, 30000), (1500, 1500), *[(1, 700), (3, 90), (200, 900)] * 20], 16, 4, 128)
    first = flash.varlen_of(*inputs, page_size, causal=True)
    flash.assert_right(first, *inputs, causal=True)
    flush = torch.empty(2**26, dtype=torch.uint8, device="cuda")
    for _ in range(20):
        flush.zero_()
        assert all(map(torch.equal, flash.varlen_of(*inputs, page_size, causal=True), first))
