"""Imports point one way, and the light commands leave torch alone."""

import ast
import subprocess
import sys

import pytest
from conftest import ROOT

# From the bottom up, as in docs/architecture.md. A module may import from its own layer or below.
LAYERS = [
    "errors support config",
    "layers model optim data hardware storage",
    "trainer sampling scoring hub inference",
    "evaluation callbacks inspection",
    "experiment",
    "cli __init__ __main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    for path in (ROOT / "mingpt").rglob("*.py"):
        own = HEIGHT[path.relative_to(ROOT / "mingpt").parts[0].removesuffix(".py")]
        for name in imported_by(path):
            assert not name.startswith("transformers"), path
            if name.startswith("mingpt."):
                assert HEIGHT[name.split(".")[1]] <= own, f"{path} imports {name}"


@pytest.mark.parametrize(
    "words, exit_code",
    [("--help", 0), ("runs", 0), ("train tiny.yaml seed=x", 2), ("sweep tiny.yaml sed=1,2", 2)],
)
def test_light_commands_do_not_import_torch(words, exit_code):
    command = [sys.executable, "-X", "importtime", "-m", "mingpt", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == exit_code
    assert "mingpt.cli" in done.stderr and "torch" not in done.stderr
