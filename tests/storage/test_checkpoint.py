import json
import os
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, write
from hypothesis import given
from hypothesis import strategies as st
from run_helpers import last_weights
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import mingpt
from mingpt.errors import RunFailed, UserError
from mingpt.storage import checkpoint

FORMAT_1 = ROOT / "tests" / "format_1"


@pytest.fixture
def content(trained):
    return trained.checkpoint("last").read_bytes()


def test_each_kind_of_damage_is_named(command, content):
    flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    for expected, damaged in {
        "truncated": content[:-100],
        "checksum": flipped,
        "format version 3": content.replace(b'format\\": 2', b'format\\": 3'),
        "not a safetensors file": b"",
    }.items():
        command("sample", write("x.safetensors", damaged)).refused("x.safetensors", expected)
    save_file({"a": torch.zeros(1)}, "other.safetensors")
    command("sample", "other.safetensors").refused("not a mingpt checkpoint")


@given(st.data())
def test_any_changed_byte_is_refused(content, data):
    header_end = 8 + int.from_bytes(content[:8], "little")
    place = data.draw(st.integers(0, header_end) | st.integers(0, len(content) - 1))
    byte = data.draw(st.integers(0, 255).filter(lambda b: b != content[place] and b > 32))
    damaged = write("x.safetensors", content[:place] + bytes([byte]) + content[place + 1 :])
    with pytest.raises(UserError):
        checkpoint.read(damaged, for_resuming=True)


def test_a_callbacks_state_comes_back_with_its_types(trained):
    saved = checkpoint.read(trained.checkpoint("best"))
    weight = saved.weights["wte.weight"]
    state = {1: (2.5, None), "1": {"tensor": "x"}, "s": {3}, "w": weight, "a": np.arange(3)}
    state |= {"empty": np.array([]), "column": torch.ones(1, 3)[:, 0]}
    checkpoint.save(checkpoint.Checkpoint(**vars(saved) | {"trainer_state": state}), Path("x"))
    back = checkpoint.read(Path("x"), for_resuming=True).trainer_state
    assert torch.equal(back.pop("w"), weight) and back.pop("a").tolist() == [0, 1, 2]
    assert (back.pop("empty").shape, back.pop("column").tolist()) == ((0,), [1])
    assert back == {1: (2.5, None), "1": {"tensor": "x"}, "s": {3}}
    with pytest.raises(UserError, match="Cannot save the deque at state/x"):
        checkpoint.pack({"x": deque()}, "state", {})


def test_a_full_disk_leaves_the_earlier_checkpoint(trained, content):
    resource = pytest.importorskip("resource")
    path, limits = write("run/last.safetensors", content), resource.getrlimit(resource.RLIMIT_FSIZE)
    newer = checkpoint.read(trained.checkpoint("best"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(RunFailed, match="Could not save"):
            checkpoint.save(newer, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == content and os.listdir("run") == ["last.safetensors"]


def test_checkpoints_are_as_readable_as_any_other_file(trained):
    assert trained.checkpoint("last").stat().st_mode == write("plain", "").stat().st_mode


def test_a_stored_run_of_format_1_loads_samples_the_same_and_resumes():
    """These files stand for what users have stored. Never write them again."""
    shutil.copytree(FORMAT_1, "stored")
    expected = json.loads(Path("stored/expected.json").read_text("utf-8"))
    lm = mingpt.load("stored/run")
    assert lm.generate("the ", max_new_tokens=40, temperature=0) == expected["greedy"]
    assert lm.generate("the ", max_new_tokens=40, seed=1) == expected["seed 1"]
    run = mingpt.resume("stored/run", ["data.source=stored/text.txt", "trainer.max_iters=110"])
    assert [line["step"] for line in run.metrics()] == [0, 50, 100, 110]
    assert run.summary()["val_loss"] == pytest.approx(expected["val_loss at 110"], abs=1e-3)


@pytest.mark.parametrize("name", ["paused_adamw", "paused_muon"])
def test_an_unfinished_run_of_format_1_resumes_to_the_weights_that_it_would_have_had(name):
    """Release 0.1.0 paused these at step 17, with `best` at step 0, and also finished them."""
    shutil.copytree(FORMAT_1, "stored")
    expected = load_file(f"stored/{name}.expected")
    logits = mingpt.load(f"stored/{name}").model(torch.arange(16)[None])[0]
    assert_close(logits, expected.pop("logits at step 17"), atol=1e-5, rtol=0)
    run = mingpt.resume(f"stored/{name}", ["data.source=stored/text.txt"])
    assert_close(last_weights(run), expected, atol=1e-4, rtol=0)
    assert [change["key"] for change in run.changes()] == ["data.source"]
    assert run.summary()["best_step"] == 30
