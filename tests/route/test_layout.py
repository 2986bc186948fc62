"""The package's folders import in one direction, and torch's private names stand in one file."""

import ast
import graphlib

import pytest

from builder.manifest import ROOT

PACKAGE = ROOT / "torch-ext" / "attention"
# Each folder may import those of a lower rank.
RANKS = {"_ops": 0, "runtime": 1, "exact": 2, "sage": 3, "mla": 3, "rotation": 3}
RANKS |= {"topk": 4, "dispatch": 5, "api": 6, "integrations": 7}
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = module[: -node.level] + tuple(node.module.split(".") if node.module else ())
            for alias in node.names:
                yield source if source in MODULES or source == ("_ops",) else (*source, alias.name)


@pytest.mark.parametrize("module", [x for x in MODULES if len(x) > 1], ids="/".join)
def test_imports_go_only_downward(module):
    for source in imports_of(module):
        assert source[0] == module[0] or RANKS[source[0]] < RANKS[module[0]], source


def test_no_modules_import_one_another():
    order = list(graphlib.TopologicalSorter({x: imports_of(x) for x in MODULES}).static_order())
    assert order[-1] == ("__init__",)


def private_torch_names(tree):
    """Yields the underscored parts of any import from torch, and of any attribute of what that binds."""
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
                if path[0] == "torch":
                    bound.add(alias.asname or alias.name.partition(".")[0])
                    yield from (part for part in path if part.startswith("_"))
    for node in ast.walk(tree):
        is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
        if is_private and ast.unparse(node).partition(".")[0] in bound:
            yield node.attr


def test_torch_s_private_names_stand_in_one_file():
    found = [module for module, path in MODULES.items() if any(private_torch_names(ast.parse(path.read_text())))]
    assert found == [("runtime", "torch_private")]
