"""A run's results as JSON with one line for each row, which a person can read and compare."""

import json
from pathlib import Path
from typing import Any


def save(results: dict[str, Any], path: Path) -> None:
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    path.write_text(_laid_out(rounded, "") + "\n")


def _holds_rows(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_rows, value.values()))
    return isinstance(value, list) and any(isinstance(x, (dict, list)) for x in value)


def _laid_out(value: Any, indent: str) -> str:
    if not _holds_rows(value):
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, dict):
        brackets, items = "{}", [f"{json.dumps(key)}: {_laid_out(x, inner)}" for key, x in value.items()]
    else:
        brackets, items = "[]", [_laid_out(x, inner) for x in value]
    lines = ",\n".join(inner + item for item in items)
    return f"{brackets[0]}\n{lines}\n{indent}{brackets[1]}"
