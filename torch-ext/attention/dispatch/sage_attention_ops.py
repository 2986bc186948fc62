"""The 13 low-level attention ops, on tensors that are already quantized."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exact.reference import attend_to_nothing
from ..runtime.checks import HALVES, check_device, check_shapes, check_tensor, require_choice, resolve_scale
from ..runtime.execute import execute
from ..runtime.operand import Array, Operand
from ..runtime.program import Program
from ..runtime.staging import outputs, readable
from ..runtime.tiling import round_up
from ..sage.formats import FP8, HEAD_DIMS, V_PADDING, Arithmetic, Groups, Operands, key_groups, query_groups
from ..sage.steps import steps_for
from ..sage.tensors import channels, check_head_dim, check_size, rows_of, shape_in
from .library import define_op

PER_WARP, PER_THREAD = 2, 3
_OPTIONS = 5  # the last arguments


class Call(NamedTuple):
    query: Array
    key: Array
    value: Array
    output: Array
    query_scale: Array
    key_scale: Array
    tensor_layout: int
    is_causal: int
    qk_quant_gran: int
    sm_scale: float
    return_lse: int
    value_scale: Array = None
    value_mean: Array = None


class AttentionOp(NamedTuple):
    stem: str
    arithmetic: Arithmetic
    extras: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"qk_int8_sv_{self.stem}"

    @property
    def schema(self) -> str:
        return (
            f"{self.name}(Tensor query, Tensor key, Tensor value, Tensor(a!) output, Tensor query_scale, "
            f"Tensor key_scale, {''.join(f'Tensor {extra}, ' for extra in self.extras)}int tensor_layout, "
            "int is_causal, int qk_quant_gran, float sm_scale, int return_lse) -> Tensor"
        )

    def define(self) -> None:
        # The cache tells planners apart by identity, and each `self.plan` is a new object.
        plan = self.plan
        define_op(self.schema, lambda *given: execute(plan, given[:-_OPTIONS], given[-_OPTIONS:])[0], self.fake)

    def fake(self, *arguments: Any) -> Tensor:
        call, lse_shape = self._checked(arguments)
        return call.query.new_empty(lse_shape, dtype=torch.float32)

    def plan(self, program: Program, *arguments: Any) -> tuple[Operand]:
        call, lse_shape = self._checked(arguments)
        q, k, v = (rows_of("", x, call.tensor_layout) for x in call[:3])
        check_device(self.name, q.device, program.gpu, self.arithmetic.capability)
        check_size("query", q.shape)
        check_size("key", k.shape)
        scale, lse = resolve_scale("sm_scale", call.sm_scale, q.shape[3]), program.new(lse_shape, torch.float32)
        inputs = (q, k, v, call.query_scale, call.key_scale, call.value_scale, call.value_mean)
        (output,) = outputs(program, {"output": call.output}, inputs)
        if q.numel() == 0 or k.numel() == 0:
            program.call(attend_to_nothing, None, output, lse)
            return (lse,)
        operands = Operands(
            self.arithmetic,
            *(readable(program, q), readable(program, k), readable(program, v)),
            out=rows_of("", output, call.tensor_layout),
            lse=lse if call.return_lse else None,
            q_scale=call.query_scale,
            k_scale=call.key_scale,
            q_groups=self._query_groups(call),
            v_scale=channels(program, call.value_scale),
            v_mean=channels(program, call.value_mean),
            k_mean=None,
            causal=bool(call.is_causal),
            scale=scale,
            natural_lse=False,
        )
        steps_for(program).attend(operands)
        return (lse,)

    def _query_groups(self, call: Call) -> Groups:
        narrow = self.arithmetic.wgmma or (self.arithmetic == _FP16_FLUSHED and call.query.shape[3] == 128)
        return query_groups(16 if narrow else 32, call.qk_quant_gran == PER_THREAD)

    def _checked(self, arguments: tuple[Any, ...]) -> tuple[Call, tuple[int, ...]]:
        """Return the call, and the lse's shape."""
        call = Call(*arguments[:6], *arguments[-_OPTIONS:], **dict(zip(self.extras, arguments[6:])))
        require_choice("is_causal", call.is_causal, (0, 1))
        require_choice("return_lse", call.return_lse, (0, 1))
        require_choice("qk_quant_gran", call.qk_quant_gran, (PER_WARP, PER_THREAD))
        layout, arithmetic = call.tensor_layout, self.arithmetic
        q, k, v = (rows_of(name, x, layout) for name, x in zip(call._fields, call[:3]))
        sequences, queries, heads, head_dim = q.shape
        _, keys, kv_heads, _ = k.shape
        check_tensor("query", q, [torch.int8], q)
        check_tensor("key", k, [torch.int8], q)
        check_head_dim("query", head_dim)
        check_shapes(q.shape, k.shape, k.shape, HEAD_DIMS[-1], call._fields[:3])
        if arithmetic.fp8:
            check_tensor("value", call.value, [FP8], q, shape_in(layout, sequences, head_dim, kv_heads, v.shape[3]))
            if v.shape[3] < keys or v.shape[3] % V_PADDING != 0:
                padded = round_up(keys, arithmetic.key_block)
                raise ValueError(f"value has {v.shape[3]} positions; for {keys} keys it must be padded to {padded}")
        else:
            check_tensor("value", call.value, [torch.float16], q, call.key.shape)
        check_tensor("output", call.output, HALVES, q, call.query.shape)

        q_scales = self._query_groups(call).scales(queries, 64 if arithmetic.wgmma else 128)
        k_scales = key_groups(arithmetic.key_block, call.qk_quant_gran == PER_THREAD).scales(keys, arithmetic.key_block)
        check_tensor("query_scale", call.query_scale, [torch.float32], q, (sequences, heads, q_scales))
        check_tensor("key_scale", call.key_scale, [torch.float32], q, (sequences, kv_heads, k_scales))
        for name in self.extras:
            dtype = torch.float32 if arithmetic.fp8 else call.output.dtype
            check_tensor(name, getattr(call, name), [dtype], q, (sequences, kv_heads, head_dim))
        return call, (sequences, heads, queries) if call.return_lse else (0,)


_SCALE, _MEAN = ("value_scale",), ("value_mean",)
_FP16_FLUSHED = Arithmetic("fp16", "fp16_flushed")
ATTENTION_OPS = (
    AttentionOp("f16_accum_f32_attn", Arithmetic("fp16", "fp32")),
    AttentionOp("f16_accum_f16_attn", Arithmetic("fp16", "fp16")),
    AttentionOp("f16_accum_f16_attn_inst_buf", _FP16_FLUSHED),
    AttentionOp("f16_accum_f16_fuse_v_mean_attn", Arithmetic("fp16", "fp16"), _MEAN),
    AttentionOp("f8_accum_f32_attn", Arithmetic("fp8", "fp32")),
    AttentionOp("f8_accum_f32_fuse_v_scale_attn", Arithmetic("fp8", "fp32"), _SCALE),
    AttentionOp("f8_accum_f32_fuse_v_scale_fuse_v_mean_attn", Arithmetic("fp8", "fp32"), _SCALE + _MEAN),
    AttentionOp("f8_accum_f32_attn_inst_buf", Arithmetic("fp8", "fp32_flushed")),
    AttentionOp("f8_accum_f32_fuse_v_scale_attn_inst_buf", Arithmetic("fp8", "fp32_flushed"), _SCALE),
    AttentionOp("f8_accum_f16_attn_inst_buf", Arithmetic("fp8", "fp16_flushed")),
    AttentionOp("f8_accum_f16_fuse_v_scale_attn_inst_buf", Arithmetic("fp8", "fp16_flushed"), _SCALE),
    AttentionOp("f8_accum_f32_attn_inst_buf_sm90", Arithmetic("fp8", "fp32_flushed", wgmma=True)),
    AttentionOp("f8_accum_f32_fuse_v_scale_attn_inst_buf_sm90", Arithmetic("fp8", "fp32_flushed", wgmma=True), _SCALE),
)

for _op in ATTENTION_OPS:
    _op.define()
