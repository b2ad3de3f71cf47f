"""The package as users get it, and the code in its manual."""

import ast
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import gradwatch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/*.md")) if page.name != "gluon.md")]


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def test_importing_it_imports_no_framework():
    code = "import sys, gradwatch; print(*{'torch', 'mxnet', 'lightning', 'wandb', 'mlflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_dependencies_are_what_it_imports():
    imported = set()
    for file in ROOT.glob("gradwatch/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                imported.update(module.partition(".")[0] for module in modules)
    optional = {"torch", "mxnet", "apprise"}
    required = imported - {"gradwatch", *sys.stdlib_module_names, *optional}
    listed = re.search(r"^dependencies = \[(.*?)]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    declared = set(re.findall(r'"([\w-]+)', listed))
    installed = packages_distributions()
    assert {module for module, names in installed.items() if declared & set(map(str.lower, names))} >= required
    assert declared <= {name.lower() for module in required for name in installed[module]}


def test_a_string_is_no_boolean():
    with pytest.raises(TypeError, match="repro_bundles"):
        gradwatch.watch(None, None, repro_bundles="false")


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="not dict"):
        gradwatch.check({}, print, None)


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "runs", "tests", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def test_the_readme_runs_from_the_root_of_a_clone(source):
    code = code_in(ROOT / "README.md") + "\nimport gradwatch; print(gradwatch.__file__)"
    done = subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True, check=True)
    assert str(source) in done.stdout and "coverage 100%, 0 alerts" in done.stderr


def test_the_readme_runs_from_a_wheel_built_from_a_git_url(tmp_path, source):
    installed = tmp_path / "installed"
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm all"):
        subprocess.run(["git", *command.split()], cwd=source, check=True)
    source = f"git+{source.as_uri()}"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", installed, source], check=True
    )
    assert (installed / "gradwatch/py.typed").exists() and (
        installed / "gradwatch/_torch/localize/repro.py.txt"
    ).exists()
    code = code_in(ROOT / "README.md") + "\nimport gradwatch.integrations as package; print(package.__file__)"
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert str(installed) in done.stdout and "coverage 100%, 0 alerts" in done.stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if code_in(page)], ids=lambda page: page.name)
def test_the_manuals_code_runs(page, capsys, monkeypatch):
    """Each page goes on from the README's model and data."""
    monkeypatch.setenv("GRADWATCH_NOTIFY", "json://127.0.0.1")  # nothing is sent without an alert
    namespace = {"__name__": "manual"}
    exec(code_in(ROOT / "README.md").partition("trainer = ")[0] + code_in(page), namespace)
    assert not re.search(r" [1-9]\d* alerts?,", capsys.readouterr().err)


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, ROOT / "docs/gluon.md", ROOT / "CONTRIBUTING.md"]:
        for target in re.findall(r"]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
