"""Writes the C++ table of exported kernels: `python -m builder.table OUTPUT ROW.json...`."""

import json
import sys
from pathlib import Path

_DECLARATIONS = """\
void _mlir_{name}_cuda_init(void**);
void _mlir_{name}_cuda_load_to_device(void**);
void {symbol}(void**, int32_t);
"""
_ROW = """\
  attention::add_kernel(
      {{"{name}", _mlir_{name}_cuda_init, _mlir_{name}_cuda_load_to_device, {symbol}, {integers}, {floats}}});
"""
_SOURCE = """\
#include "launcher/kernel_table.h"

extern "C" {{
{declarations}}}

[[maybe_unused]] static const bool added = [] {{
{rows}  return true;
}}();
"""


def write_table(output: Path, row_files: list[Path]) -> None:
    rows = [json.loads(path.read_text()) for path in row_files]
    declarations = "".join(_DECLARATIONS.format(**row) for row in rows)
    output.write_text(_SOURCE.format(declarations=declarations, rows="".join(_ROW.format(**row) for row in rows)))


if __name__ == "__main__":
    write_table(Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
