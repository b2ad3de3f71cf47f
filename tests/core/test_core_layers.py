"""Imports point only one way: integrations, backends, core, numerics. Reporting reads the core."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BACKENDS = ("_torch", "_gluon")
MAY_IMPORT = {
    "_numerics": (),
    "_core": ("_numerics",),
    "_reporting": ("_core", "_numerics"),
    "_torch": ("_core", "_numerics"),
    "_gluon": ("_core", "_numerics"),
}
FRAMEWORKS = {"torch": "_torch", "mxnet": "_gluon"}


def imports(folder):
    """(file, dotted name, module) for each import, also inside functions."""
    files = sorted(folder.rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                for alias in node.names:
                    module = getattr(node, "module", None)
                    yield file.name, [*(module.split(".") if module else ()), *alias.name.split(".")], module


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    wrong = [
        (file, ".".join(name))
        for file, name, _ in imports(ROOT / "gradwatch" / layer)
        if (name[0] == "gradwatch" and name[1:] and name[1] not in (layer, *MAY_IMPORT[layer]))
        or FRAMEWORKS.get(name[0], layer) != layer
    ]
    assert not wrong


def test_integrations_import_nothing_from_inside_a_backend():
    insides = tuple(f"gradwatch.{backend}." for backend in BACKENDS)
    found = imports(ROOT / "integrations")
    assert not [(file, name) for file, name, module in found if (module or ".".join(name)).startswith(insides)]
