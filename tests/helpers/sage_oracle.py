"""The quantized recipe, written plainly and apart from the product. Tensors are (B, H, S, D)."""

import itertools
import math

import torch
from oracle import plain_attention, randn
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
TOKEN_ORDER = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]
FP16, FP8_MMA, SM90 = (f"sageattn_qk_int8_pv_{name}" for name in ("fp16_cuda", "fp8_cuda", "fp8_cuda_sm90"))
# Relative L1 against exact attention, on standard-normal inputs.
BUDGET = {FP16: 0.012, FP8_MMA: 0.04, SM90: 0.04, "sageattn": 0.04}


def make_hnd(device, batch=2, queries=70, keys=150, heads=4, kv_heads=2, dim=64, value_dim=None, dtype=torch.bfloat16):
    return (
        randn(device, batch, heads, queries, dim, dtype=dtype),
        randn(device, batch, kv_heads, keys, dim, dtype=dtype),
        randn(device, batch, kv_heads, keys, value_dim or dim, dtype=dtype),
    )


def in_layout(tensor, layout):
    """To or from NHD, if `layout` says so."""
    return tensor.transpose(1, 2).contiguous() if layout in (0, "NHD") else tensor


def query_group(rows, span, per_thread):
    return 8 * (rows // span) + rows % 8 if per_thread else rows // span


def key_group(rows, span, per_thread):
    return 4 * (rows // span) + rows % 8 // 2 if per_thread else rows // span


def rotated(x, stretch):
    """With a few signs flipped, through an orthonormal matrix, and with K's (1) or Q's (-1) columns stretched."""
    dim = x.shape[3]
    bits = torch.arange(dim, device=x.device)[:, None] >> torch.arange(7, device=x.device) & 1
    flips = bits[:, 0] * bits[:, 2] + bits[:, 3] * bits[:, 4] + bits[:, 1] * bits[:, 5]
    leans = torch.tensor([1, 7 / 8, 1, 1, 1, 15 / 16, 31 / 32], dtype=torch.float64, device=x.device)
    matrix = ((-1) ** (bits[:, None] & bits) * leans ** (bits[:, None] ^ bits)).prod(2)
    exponents = (bits[:, 3] + 2 * bits[:, 4] + 4 * bits[:, 0] + 8 * bits[:, 2]).double() * stretch / (3 * dim)
    return (x.double() * (-1) ** flips) @ matrix / matrix[0].norm() * 2**exponents


def quantize(x, group_of, span, per_thread=False, block=None):
    """The int8 tensor, its scales, and the float64 values that they stand for."""
    x, length = x.float(), x.shape[2]
    groups = group_of(torch.arange(math.ceil(length / (block or span)) * (block or span)), span, per_thread).to(
        x.device
    )
    members = groups[:length] == torch.arange(groups.max() + 1, device=x.device)[:, None]
    largest = (x.abs().amax(3)[:, :, None] * members).amax(3).clamp(min=1e-7)
    integers = (x * (127 / largest.double()).float()[:, :, groups[:length], None]).round().to(torch.int8)
    scale = (largest.double() / 127).float()
    return integers, scale, integers.double() * scale[:, :, groups[:length], None]


def quantize_channels(v, limit, centred):
    """The e4m3 tensor, not yet transposed, its scales and its means."""
    mean = v.double().mean(2).float() * centred
    v = v.float() - mean[:, :, None]
    scale = (v.abs().amax(2).double() / limit).float()
    return (v * (1 / scale).nan_to_num(0, 0)[:, :, None]).clamp(-448, 448).to(FP8), scale, mean


def transposed(v, multiple):
    padded = pad(v.float(), (0, 0, 0, -v.shape[2] % multiple))
    return padded.mT.unflatten(3, (-1, 16))[..., TOKEN_ORDER].flatten(3).contiguous().to(v.dtype)


def rounded_attention(q, k, v, scale, causal, fp8, step, headroom):
    """float64 attention whose weights are rounded, relative to their row's reference score.

    The largest of each `step` keys becomes the reference if it passes it by over `headroom` powers of two, or if it
    would weigh under 1/4 in e4m3 or 2^-12 in float16.
    Returns the output and the natural lse.
    """
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores, keys = q.double() @ k.mT * scale, k.shape[2]
    if causal:
        scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
    references = pad(scores, (0, -keys % step), value=-math.inf).unflatten(3, (-1, step)).amax(4)
    top, dtype = (448 / 2**headroom, FP8) if fp8 else (1, torch.float16)
    for before, largest in itertools.pairwise(references.unbind(3)):
        rise = (largest - before).nan_to_num(neginf=0) / math.log(2)
        largest.copy_(torch.where((rise > headroom) | (rise < -math.log2(4 * top if fp8 else 2**12)), largest, before))
    running = references.repeat_interleave(step, 3)[..., :keys]
    lse = scores.logsumexp(3)
    weights = ((scores - running).exp() * top).float().to(dtype).double() / top * (running - lse[..., None]).exp()
    return weights @ v, lse


def recipe(
    q,
    k,
    v,
    fp8,
    block,
    headroom,
    limit=448,
    causal=False,
    scale=None,
    per_thread=True,
    smooth_k=True,
    smooth_v=False,
    small_mean=1 / 64,
):
    """What the functions compute: K's scales are for `block` keys, and V's channels reach `limit`."""
    scale, group = q.shape[3] ** -0.5 if scale is None else scale, q.shape[1] // k.shape[1]
    padding = (0, (64 if max(q.shape[3], v.shape[3]) <= 64 else 128) - q.shape[3])
    k_mean = (
        k[:, :, [(2 * i + 1) * k.shape[2] // 64 for i in range(32)]].double().mean(2, keepdim=True).to(k.dtype).double()
        * smooth_k
    )
    q_values = quantize(rotated(pad(q, padding), -1), query_group, 1 if per_thread else 16)[2]
    k_values = quantize(rotated(pad(k - k_mean, padding), 1), key_group, block, per_thread)[2]
    large_mean = v.double().mean(2).abs() > v.abs().amax(2) * small_mean
    taken = (v.double().mean(2) * large_mean).square().sum(2, keepdim=True)
    large_mean &= v.double().square().sum(3).amin(2, keepdim=True) >= taken / 2
    values, v_scale, v_mean = quantize_channels(v, limit, large_mean & smooth_v)
    values = values.double() * v_scale[:, :, None] if fp8 else v.double() - v_mean[:, :, None]
    out, lse = rounded_attention(q_values, k_values, values, scale, causal, fp8, block, headroom)
    smoothed_away = (q.double() * k_mean.repeat_interleave(group, 1)).sum(3) * scale
    return out + v_mean.repeat_interleave(group, 1)[:, :, None], lse + smoothed_away


def exact_attention(q, k, v, scale=None, causal=False):
    """With the causal mask aligned top-left."""
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril() if causal else None
    out, lse = plain_attention(*(x.double().transpose(1, 2) for x in (q, k, v)), scale, mask=mask)
    return out.transpose(1, 2), lse


def head_errors(out, expected):
    """Relative L2, (B, H)."""
    return (out - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))


def relative_l1(out, expected):
    return ((out - expected).abs().sum() / expected.abs().sum()).item()


def assert_follows_recipe(out, expected, fp8):
    """Overall, the output's own rounding and little more. In one row, a large weight may round the other way."""
    assert out.shape == expected.shape
    assert relative_l1(out, expected) < (0.004 if fp8 else 0.0025)
    rows = (out - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=0.1)
    assert (rows <= (0.08 if fp8 else 0.02)).all(), rows.flatten().topk(min(rows.numel(), 5))
