"""Imports point one way, and the light commands leave torch alone."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from conftest import ROOT

import mingpt

PACKAGE = ROOT / "mingpt"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# From the top down, as in the table of docs/architecture.md.
ORDER = re.findall(
    r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
)


def imported_by(module):
    """Also what it imports inside functions, and for type checking only."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_docs_list_every_folder():
    assert sorted(ORDER) == sorted({m.split(".")[1] for m in MODULES if "." in m} - {"__main__"})


def test_imports_point_down():
    for module in MODULES.keys() - {"mingpt", "mingpt.__main__"}:
        for name in imported_by(module):
            assert not name.startswith("transformers"), module
            if name.startswith("mingpt."):
                own, other = (ORDER.index(m.split(".")[1]) for m in (module, name))
                assert own <= other, f"{module} imports {name}"


def test_no_imports_go_in_a_circle():
    graph = {module: set(imported_by(module)) & MODULES.keys() for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    "words, exit_code",
    [("--help", 0), ("runs", 0), ("train tiny.yaml seed=x", 2), ("sweep tiny.yaml sed=1,2", 2)],
)
def test_light_commands_do_not_import_torch(words, exit_code):
    command = [sys.executable, "-X", "importtime", "-m", "mingpt", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == exit_code
    assert "mingpt.cli" in done.stderr and "torch" not in done.stderr


@pytest.mark.slow
def test_sampling_a_hybrid_does_not_import_torchs_compiler():
    run = mingpt.train("tiny.yaml", ["model.arch=hybrid", "trainer.max_iters=2"])
    command = [sys.executable, "-X", "importtime", "-m", "mingpt", "sample", run]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "torch._dynamo" not in done.stderr
