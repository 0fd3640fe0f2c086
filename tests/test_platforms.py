"""Other systems and other builds of torch, imitated as closely as this one allows."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer.core
from conftest import write

# Such a build lacks these entry points of torch._C, and with them the modules that they create.
WITHOUT_DISTRIBUTED = """
import sys

class Hide:
    def find_spec(self, name, path, target=None):
        for entry in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
            if hasattr(sys.modules.get("torch._C"), entry):
                delattr(sys.modules["torch._C"], entry)

sys.meta_path.insert(0, Hide())
import torch
assert not torch.distributed.is_available() and "torch._C._distributed_c10d" not in sys.modules

from mingpt.cli import main
main()
"""


@pytest.mark.slow
def test_a_torch_without_distributed_trains_on_one_process():
    def train(**variables):
        command = [sys.executable, "-c", WITHOUT_DISTRIBUTED, "train", "tiny.yaml"]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    done = train()
    assert done.returncode == 0 and Path("runs/tiny/1/last.safetensors").exists(), done.stderr
    done = train(WORLD_SIZE="2", RANK="0")
    assert done.returncode == 2 and "without torch.distributed" in done.stderr, done.stderr


def test_windows_hands_on_prompts_and_globs_as_they_are(command, monkeypatch):
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    for part in ("a", "b"):
        write(f"parts/{part}.txt", Path("text.txt").read_text("utf-8") + "*")
    assert command("train", "tiny.yaml", "data.source=parts", "trainer.max_iters=1").code == 0
    assert command("sample", "--prompt", "*").out.startswith("*")
    assert command("eval", "--data", "parts/*.txt").code == 0
