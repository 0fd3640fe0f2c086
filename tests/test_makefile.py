"""How `make` sets up .venv. The Pythons are shell scripts that log what they are asked to do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, write

MAKE = shutil.which("make")
pytestmark = pytest.mark.skipif(os.name != "posix" or not MAKE, reason="needs make")
# As with the real venv module, an environment keeps its first Python unless it is cleared.
PYTHON = """#!/bin/sh
case "$*" in
-c*) exec {real} -ISc "import sys; sys.version_info = (3, {minor}); $2" ;;
"-m venv --clear .venv") rm -r .venv; exec "$0" -m venv .venv ;;
"-m venv .venv") mkdir -p .venv/bin; touch .venv/pyvenv.cfg .venv/bin/activate
    [ -e .venv/bin/python ] || cp "$0" .venv/bin/python ;;
"-m pip install"*) echo "3.{minor} $5" >> installs; [ {minor} -ge 11 ] && [ "$5" != typo ] ;;
esac
"""


@pytest.fixture(autouse=True)
def checkout():
    write("pyproject.toml", "")
    Path("bin").mkdir()
    for tool in ("cat", "cp", "echo", "mkdir", "rm", "touch"):
        Path("bin", tool).symlink_to(shutil.which(tool))


def add_python(path, minor):
    write(path, PYTHON.format(real=sys.executable, minor=minor)).chmod(0o755)


def make(*words):
    command, environment = [MAKE, "-sf", ROOT / "Makefile", *words], {"PATH": Path("bin").resolve()}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def installed_by(*words):
    log = write("installs", "")
    done = make("setup", *words)
    assert done.returncode == 0, done.stderr
    return log.read_text("utf-8").strip()


def test_an_old_python_is_refused_and_a_newer_one_is_found():
    add_python("bin/python3", 9)
    done = make("setup")
    assert done.returncode and "3.11 or later" in done.stderr and "PYTHON=" in done.stderr
    assert not Path(".venv").exists()
    add_python("bin/python3.12", 12)
    assert installed_by().startswith("3.12 torch==")
    assert "3.11 or later" in make("setup", "PYTHON=python3").stderr
    assert installed_by() == ""


def test_an_environment_left_by_an_old_python_is_replaced():
    add_python(".venv/bin/python", 9)
    write(".venv/pyvenv.cfg", "")
    add_python("elsewhere/python", 13)
    assert installed_by("PYTHON=elsewhere/python").startswith("3.13 ")


def test_another_python_or_torch_is_installed_once_and_then_kept():
    add_python("bin/python3", 11)
    add_python("elsewhere/python", 13)
    assert installed_by().startswith("3.11 torch==")
    assert installed_by("TORCH=torch>=2.11") == "3.11 torch>=2.11"
    assert installed_by("PYTHON=elsewhere/python") == "3.13 torch>=2.11"
    assert installed_by("PYTHON=elsewhere/python", "TORCH=torch>=2.11") == installed_by() == ""
    os.utime(".venv/.installed", (0, 0))  # pyproject.toml has changed since
    assert installed_by() == "3.13 torch>=2.11"


def test_a_failed_install_is_not_taken_for_a_finished_one():
    add_python("bin/python3", 11)
    first = installed_by()
    assert make("setup", "TORCH=typo").returncode
    assert installed_by() == first


def test_tensorboard_links_to_curves_without_smoothing():
    write("bin/tensorboard", '#!/bin/sh\necho "$@"').chmod(0o755)
    link, arguments = make("tensorboard", "BIN=bin", "READY=", "PORT=7000").stdout.splitlines()
    assert link.endswith("http://localhost:7000/?smoothing=0") and "--port 7000" in arguments
