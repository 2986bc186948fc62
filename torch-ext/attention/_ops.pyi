# The builder writes `_ops.py` into each variant.
from typing import Any

ops: Any

def add_op_namespace_prefix(op_name: str) -> str: ...
