"""Plain attention, which shares no code with the product, and the rule by which results are judged."""

import math
from contextlib import contextmanager

import torch

LSE_TOLERANCE = 2e-5
FLOAT32_ERROR = 2e-6


def plain_attention(q, k, v, scale=None, *, causal=False, mask=None, window=None, softcap=None, sinks=None, dropout=1):
    """Computes in the inputs' dtype, with the whole score matrix, times `dropout`. Returns (out, lse)."""
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)

    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    left, right = window or (-1, -1)
    if causal:
        scores = scores.masked_fill(ahead > 0, -math.inf)
    if left >= 0:
        scores = scores.masked_fill(ahead < -left, -math.inf)
    if right >= 0:
        scores = scores.masked_fill(ahead > right, -math.inf)

    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    unseen = (scores == -math.inf).all(-1, keepdim=True)
    # Their gradients would be NaN.
    scores = scores.masked_fill(unseen, 0)
    weights = (scores.softmax(-1).masked_fill(unseen, 0)[..., :keys] * dropout).to(v.dtype)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), scores.logsumexp(-1).masked_fill(unseen[..., 0], -math.inf)


def assert_close_to(out, exact, plain, emulated=False):
    """The worst row may err twice as much as plain attention's in the same dtype.

    On few rows the plain result can be lucky, so its error counts as at least one rounding of the largest output.
    The float32 kernels keep 22 bits, and may err by FLOAT32_ERROR in each row, relative to the largest.
    """
    assert (out.shape, out.dtype) == (exact.shape, plain.dtype)
    assert torch.equal(out.isnan(), exact.isnan())
    assert torch.equal(out.isinf(), exact.isinf())
    if (out.is_cuda or emulated) and out.dtype == torch.float32:
        error, plain_error, size = (
            _largest(x.nan_to_num(0, 0, 0).norm(dim=-1)) for x in (out - exact, plain - exact, exact)
        )
        assert error <= max(2 * plain_error, FLOAT32_ERROR * size)
    else:
        rounding = torch.finfo(out.dtype).eps / 2 * _largest(exact)
        assert _largest(out - exact) <= 2 * max(_largest(plain - exact), rounding)


def relative_l2(out, exact):
    return ((out - exact).norm() / exact.norm()).item()


def assert_matches(out, lse, q, k, v, emulated=False, **options):
    exact, exact_lse = plain_attention(q.double(), k.double(), v.double(), **options)
    assert_close_to(out, exact, plain_attention(q, k, v, **options)[0], emulated)
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), exact_lse, rtol=LSE_TOLERANCE, atol=LSE_TOLERANCE, equal_nan=True)


def _largest(values):
    return values.abs().nan_to_num(0, 0).max().item()


@contextmanager
def poisoned_memory():
    """In deterministic mode, torch fills each new uninitialised tensor with NaN."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def check(lib, q, k, v, strategy=None, **options):
    with poisoned_memory():
        out, lse = lib.attention(q, k, v, return_lse=True, **options, **({"strategy": strategy} if strategy else {}))
    assert out.is_contiguous()
    assert_matches(out, lse, q, k, v, **options)
    return out, lse


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype)


def make_qkv(device, batch=2, queries=70, keys=150, heads=4, kv_heads=2, dim=64, value_dim=None, dtype=torch.bfloat16):
    return (
        randn(device, batch, queries, heads, dim, dtype=dtype),
        randn(device, batch, keys, kv_heads, dim, dtype=dtype),
        randn(device, batch, keys, kv_heads, value_dim or dim, dtype=dtype),
    )


def head_sizes(instance):
    """Return sizes that fill an instance's tiles. A deep one gets more than one slice."""
    return (392, 264) if instance.deep else (instance.head_dim, getattr(instance, "value_dim", instance.head_dim))


def in_random_layout(rng, tensor):
    """The same values with permuted dimensions, gaps and an offset, in a buffer of NaN, or of True."""
    order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3), (2, 1, 0, 3), tuple(rng.sample(range(4), 4))])
    step = rng.choice([1, 8, 8])
    margins = [rng.randrange(2) * (step if dim == 3 else 1) for dim in range(4)]
    buffer = tensor.new_full([tensor.shape[dim] + 2 * margins[dim] for dim in order], math.nan)
    view = buffer.permute([order.index(dim) for dim in range(4)])
    return view[tuple(slice(margin, margin + size) for margin, size in zip(margins, tensor.shape))].copy_(tensor)


def per_key(values, like):
    """A V in which every channel of key j holds values[j]."""
    return torch.tensor(values).to(like)[None, :, None, None].expand_as(like).contiguous()
