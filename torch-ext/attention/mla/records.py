"""FlashMLA's two formats of an FP8 cache, which docs/topk.md describes, and writing latents into them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exact.call import E4M3
from ..runtime.checks import HALVES, check_device, check_tensor
from ..runtime.device import DTYPE_CODES
from ..runtime.operand import ALIGNMENT, Array, Operand
from ..runtime.program import Arguments, Program
from ..runtime.staging import contiguous, readable, require_distinct_elements
from ..runtime.tiling import round_up
from .call import LATENT, ROPE
from .launch import RECORDS_512, RECORDS_576, divisor

INTEGERS = (torch.int32, torch.int64)
LEAST_SCALE = 1e-4


class Format(NamedTuple):
    code: int
    token_bytes: int
    fp8_columns: int
    group: int  # channels that share a scale


# By the number of channels.
FORMATS = {LATENT + ROPE: Format(RECORDS_576, 656, LATENT, 128), LATENT: Format(RECORDS_512, 584, LATENT - ROPE, 64)}


def check_channels(name: str, x: Array, dims: tuple[str, ...]) -> int:
    if len(x.shape) != len(dims) + 1 or all(x.shape[-1] != channels for channels in FORMATS):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({', '.join(dims)}, 576 or 512)")
    return int(x.shape[-1])


def check_cache(name: str, cache: Array, channels: int, beside: Array) -> None:
    check_tensor(name, cache, (E4M3, torch.uint8, torch.int8), beside)
    size = FORMATS[channels].token_bytes
    if len(cache.shape) != 4 or tuple(cache.shape[2:]) != (1, size) or cache.shape[1] == 0:
        wanted = f"for {channels} channels it must be (pages, page_size, 1, {size})"
        raise ValueError(f"{name} has shape {tuple(cache.shape)}; {wanted}")


def row_count(cache: Array) -> int:
    return math.prod(cache.shape[:2])


def as_records(program: Program, cache: Operand, written: bool = False) -> Arguments:
    """Make a `Records` of csrc/mla/params.cuh, of a copy unless each page is contiguous and aligned."""
    pages, page_size, _, size = cache.shape
    is_aligned = cache.aligned and cache.byte_strides()[0] % ALIGNMENT == 0
    if not (is_aligned and cache.narrow(0, 0, min(pages, 1)).is_contiguous()):
        given, stride = cache, round_up(page_size * size, ALIGNMENT)
        cache = program.new((pages, stride), cache.dtype).as_strided(cache.shape, (stride, size, size, 1))
        program.call(Tensor.copy_, cache, given)
        if written:
            program.call_last(Tensor.copy_, given, cache)
    return {"data": cache, "page_stride": cache.strides[0], "rows": row_count(cache), "page_size": divisor(page_size)}


def read_rows(cache: Tensor, numbers: Tensor, channels: int) -> Tensor:
    """Return those rows' values, in bfloat16."""
    form = FORMATS[channels]
    values, scales, tail = (cache.view(torch.uint8)[x] for x in _places(cache, numbers, form))
    scales = (
        scales.view(torch.float32) if form.code == RECORDS_576 else scales[..., :-1].view(torch.float8_e8m0fnu).float()
    )
    scaled = values.view(E4M3).float() * scales.bfloat16().repeat_interleave(form.group, -1)
    return torch.cat([scaled.bfloat16(), tail.view(torch.bfloat16)], -1)


def _places(cache: Tensor, numbers: Tensor, form: Format) -> list[tuple[Any, ...]]:
    """Index the bytes of some rows' values, scales and rotary channels."""
    page_size = cache.shape[1]
    pages, rows = numbers[..., None] // page_size, numbers[..., None].long() % page_size
    if form.code == RECORDS_576:
        spans = [(rows * 656, 512), (rows * 656 + 512, 16), (rows * 656 + 528, 128)]
    else:
        spans = [(rows * 576, 448), (page_size * 576 + rows * 8, 8), (rows * 576 + 448, 128)]
    offsets = (first + torch.arange(count, device=cache.device) for first, count in spans)
    return [(pages, x // form.token_bytes, 0, x % form.token_bytes) for x in offsets]


class WriteCall(NamedTuple):
    k_cache: Array
    latents: Array
    slots: Array

    def check(self) -> None:
        check_cache("k_cache", self.k_cache, check_channels("latents", self.latents, ("T",)), self.k_cache)
        check_tensor("latents", self.latents, HALVES, self.k_cache)
        check_tensor("slots", self.slots, INTEGERS, self.k_cache, self.latents.shape[:1])

    def check_slots(self) -> None:
        for index in (self.slots >= row_count(self.k_cache)).nonzero()[:1, 0].tolist():
            raise ValueError(f"slots[{index}] is {self.slots[index]}; the cache has {row_count(self.k_cache)} rows")

    def results(self) -> list[Any]:
        return []


def plan_write(program: Program, *fields: Any) -> tuple[()]:
    cache, latents, slots = call = WriteCall(*fields)
    call.check()
    check_device("write_fp8_cache", cache.device, program.gpu)
    require_distinct_elements("k_cache", cache)
    if row_count(cache) > 2**31:
        raise ValueError(f"k_cache has {row_count(cache)} rows; the kernel takes at most {2**31}")
    program.check_values(WriteCall.check_slots, call)
    program.writes(cache)
    if program.gpu is None:
        program.call(_write, *call)
    elif latents.shape[0]:
        latents = readable(program, latents)
        arguments = {
            "latents": latents,
            "token_stride": latents.byte_strides()[0],
            "tokens": latents.shape[0],
            "dtype": DTYPE_CODES[latents.dtype],
            "slots": contiguous(program, slots),
            "are_int64": slots.dtype == torch.int64,
            "records": as_records(program, cache, written=True),
            "format": FORMATS[latents.shape[1]].code,
        }
        program.launch("write_records", arguments)
    return ()


def _write(cache: Tensor, latents: Tensor, slots: Tensor) -> None:
    form, latents = FORMATS[latents.shape[1]], latents[slots >= 0]
    groups = torch.unflatten(latents[:, : form.fp8_columns].float(), 1, (-1, form.group))
    groups = groups.masked_fill(groups.isinf(), math.nan)
    least = (groups.nan_to_num().abs().amax(2) / torch.finfo(E4M3).max).clamp(min=LEAST_SCALE)
    exponents = (least.view(torch.int32) + 0x7FFFFF) >> 23
    scales = (exponents << 23).view(torch.float32)
    values = (groups / scales[..., None]).to(E4M3).flatten(1)
    if form.code == RECORDS_512:
        scales = torch.nn.functional.pad(exponents, (0, 1)).byte()
    parts = (values, scales, latents[:, form.fp8_columns :].bfloat16())
    for place, part in zip(_places(cache, slots[slots >= 0], form), parts):
        cache.view(torch.uint8)[place] = part.contiguous().view(torch.uint8)
