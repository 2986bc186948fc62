"""`install_aliases`. Each test has its own process, since the aliases last."""

import pytest

START = "from builder.local import load_build\nlib = load_build()\n"
IMPORTS = """
lib.install_aliases()
lib.install_aliases()
import importlib.metadata, importlib.util
import flash_attn, flash_attn.layers.rotary
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func
from flash_attn_interface import _flash_attn_forward, flash_attn_combine
from flash_mla import flash_mla_sparse_fwd, get_mla_metadata
from sageattention import sageattn, sageattn_varlen
from sageattention.core import sageattn_qk_int8_pv_fp8_cuda
from sageattention.quant import per_warp_int8

assert (flash_attn_varlen_func, sageattn) == (lib.flash_attn_varlen_func, lib.sageattn)
assert flash_attn.layers.rotary.apply_rotary_emb is lib.rotary.apply_rotary_emb
assert flash_attn_combine is lib.flash3.flash_attn_combine
assert flash_mla_sparse_fwd is lib.flash_mla.flash_mla_sparse_fwd
assert unpad_input is lib.bert_padding.unpad_input
assert importlib.util.find_spec("flash_attn") and not importlib.util.find_spec("flash_attn.absent")
assert not any(importlib.metadata.distributions(name="flash-attn"))

import diffusers.models.attention_dispatch, transformers
assert not transformers.utils.is_flash_attn_2_available() and not diffusers.utils.is_sageattention_available()
print("done")
"""


def test_the_usual_imports_work_and_open_no_guard(run_python):
    pytest.importorskip("diffusers")
    assert run_python("-c", START + IMPORTS).strip() == "done"


def test_a_real_package_is_left_alone(run_python, tmp_path):
    (tmp_path / "flash_attn.py").write_text("name = 'real'")
    code = f"import sys; sys.path.append({str(tmp_path)!r}); lib.install_aliases(); import flash_attn, sageattention; "
    assert run_python("-c", START + code + "print(flash_attn.name)").strip() == "real"
