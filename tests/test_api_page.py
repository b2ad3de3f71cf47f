"""docs/api.md has a section for each public name, and for no other."""

import ast
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import gradwatch

ROOT = Path(__file__).parents[1]
SECTIONS = dict(re.findall(r"^### `(\S+)`\n(.*?)(?=^#|\Z)", (ROOT / "docs/api.md").read_text(), re.S | re.M))


def exported_by(file):
    """Read from the source, since no environment has every integration's framework."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    raise AssertionError(f"{file} has no __all__")


def test_the_sections_are_the_public_names():
    modules = {"gradwatch": ROOT / "gradwatch/__init__.py", "gradwatch.testing": ROOT / "gradwatch/testing.py"}
    modules |= {f"gradwatch.integrations.{file.stem}": file for file in ROOT.glob("integrations/[!_]*.py")}
    assert set(SECTIONS) == {f"{module}.{name}" for module, file in modules.items() for name in exported_by(file)}


def test_each_field_of_a_result_is_described():
    results = [name for name in gradwatch.__all__ if is_dataclass(getattr(gradwatch, name))]
    assert "Alert" in results
    for name in results:
        for field in fields(getattr(gradwatch, name)):
            assert f"`{field.name}`" in SECTIONS[f"gradwatch.{name}"], f"{name}.{field.name}"
