"""The C++ table of exported kernels."""

from typing import Any

_DECLARATIONS = """\
void _mlir_{name}_cuda_init(void**);
void _mlir_{name}_cuda_load_to_device(void**);
void {symbol}(void**, int32_t);
"""
_ROW = """\
  attention::add_kernel(
      {{"{name}", _mlir_{name}_cuda_init, _mlir_{name}_cuda_load_to_device, {symbol}, {integers}, {floats},
       "{parameters}"}});
"""
_SOURCE = """\
#include "launcher/kernel_table.h"

extern "C" {{
{declarations}}}

[[maybe_unused]] static const bool added = [] {{
{rows}  return true;
}}();
"""


def table_source(rows: list[dict[str, Any]]) -> str:
    declarations = "".join(_DECLARATIONS.format(**row) for row in rows)
    return _SOURCE.format(declarations=declarations, rows="".join(_ROW.format(**row) for row in rows))
