"""Runs as users meet them: folders, resuming, interruptions and failures."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, assert_same_weights, prose, public_dataset, spawn, write
from run_helpers import WITH_FAULTS, curve, last_weights, untimed_metrics

import mingpt
from mingpt.errors import Interrupted
from mingpt.storage import checkpoint
from mingpt.storage.runs import Run

WIDE = ["model.n_embd=128", "model.n_layer=1", "model.block_size=64", "trainer.max_iters=12"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.mark.parametrize(
    "fault, overrides",
    [
        ("ctrl-c@20", []),
        ("ctrl-c@13", ["model.arch=modern", "optimizer.name=muon", "trainer.precision=bfloat16"]),
        ("crash@27", ["optimizer.name=lion", "data.source=names.txt", "data.format=lines"]),
        # These are large enough for the fast kernels: oneDNN, bfloat16 and the chunked loss.
        ("ctrl-c@5", [*WIDE, "trainer.precision=float32"]),
        ("ctrl-c@5", [*WIDE, "model.arch=modern", "optimizer.name=muon", "model.n_embd=160"]),
        pytest.param(
            "crash@9",
            [*WIDE, "model.n_embd=16", "data.source=many.txt", "trainer.batch_size=16"],
            marks=pytest.mark.slow,
        ),
        ("crash@3", ["data.tokenizer=bpe", "trainer.micro_batch_size=3"]),
    ],
)
def test_a_resumed_run_has_the_bits_and_logs_of_an_unbroken_one(monkeypatch, fault, overrides):
    write("many.txt", "".join(map(chr, range(0x4E00, 0x4E00 + 5000))))
    overrides = ["trainer.max_iters=40", *overrides, *WITH_FAULTS, "model.dropout=0.2"]
    overrides.append("trainer.checkpoint_interval=8")
    unbroken = mingpt.train("tiny.yaml", overrides)
    with monkeypatch.context() as patch, pytest.raises((Interrupted, ZeroDivisionError)):
        patch.setenv("FAULT", fault)
        mingpt.train("tiny.yaml", overrides)
    resumed = mingpt.resume()
    assert resumed != unbroken
    assert_same_weights(last_weights(resumed), last_weights(unbroken))
    assert untimed_metrics(resumed) == untimed_metrics(unbroken)
    for side in (".", "val"):
        assert curve(resumed.folder / side) == curve(unbroken.folder / side)
    assert curve(resumed.folder, "lr") == curve(unbroken.folder, "lr")


def test_watching_a_run_never_changes_it():
    def weights(interval):
        keys = [f"trainer.{kind}_interval={interval}" for kind in ("sample", "inspect")]
        keys += [f"trainer.eval_interval={interval or 1000}", "model.dropout=0.2"]
        return last_weights(mingpt.train("tiny.yaml", keys))

    assert_same_weights(weights(5), weights(0))


def test_the_last_step_is_evaluated_and_saved(command):
    words = ["trainer.max_iters=7", "--trainer.eval_interval=100", "trainer.snapshots=2"]
    result = command("train", "tiny.yaml", *words, "trainer.eval_tokens=64", "--json")
    run = Run(Path(result.json()["run"]))
    assert run.folder == Path("runs/tiny/1") and "float32" in result.err
    first, middle, final = run.metrics()
    assert first.keys() == {"step", "train_loss", "val_loss"} and middle["step"] == 5
    assert final["step"] == checkpoint.read(run.checkpoint("last")).step == 7
    assert final["val_loss_full"] == pytest.approx(
        command("eval", "--json").json()["loss"], abs=1e-6
    )
    names = {path.stem for path in run.folder.glob("*.safetensors")}
    assert names == {"best", "last", "step-4", "step-7"}


def test_best_is_the_lowest_validation_loss():
    write("other.txt", "zzzz qqqq " * 50)
    run = mingpt.train("tiny.yaml", ["data.val_source=other.txt", "trainer.max_iters=60"])
    lowest = min((m["val_loss"], m["step"]) for m in run.metrics()[1:] if "val_loss" in m)
    best = checkpoint.read(run.checkpoint("best"))
    assert (best.val_loss, best.step) == lowest and best.step < 60


def test_a_runs_config_trains_the_same_run_into_a_new_folder():
    first = mingpt.train("tiny.yaml", ["out_dir=first", "model.arch=llama"])
    second = mingpt.train(first.config_file)
    assert second.folder == Path("runs/tiny/1")
    assert_same_weights(last_weights(first), last_weights(second))


@pytest.mark.slow
def test_no_command_overwrites_a_run_or_a_project(command):
    rivals = [spawn("train", "tiny.yaml", "--json") for _ in range(2)]
    folders = {Path(json.loads(rival.communicate()[0])["run"]).name for rival in rivals}
    assert folders == {"1", "2"}
    command("train", "tiny.yaml", "out_dir=runs/tiny/1").refused("mingpt resume runs/tiny/1")
    write("mine/config.yaml", "seed: 1")
    command("train", "tiny.yaml", "out_dir=mine").refused("not an empty folder")
    command("resume", "mine").refused("no run in")
    assert os.listdir("mine") == ["config.yaml"]
    with Run(Path("runs/tiny/1")).locked():
        command("resume", "runs/tiny/1").refused("Another process")


def test_resume_refuses_another_model_or_data_and_announces_the_rest(command):
    run = mingpt.train("tiny.yaml")
    assert "ended at step 20" in command("resume").err
    command("resume", run, "model.n_embd=32").refused("model.n_embd: 16 -> 32")
    command("resume", run, "optimizer.name=lion").refused("optimizer.name")
    command("resume", run, "trainer.eval_tokens=9").refused("trainer.eval_tokens")
    command("resume", run, "trainer.max_iters=9").refused("at step 20")
    for changed in (prose(seed=1), prose() + "é"):
        write("text.txt", changed)
        command("resume", run, "trainer.max_iters=30").refused("text.txt", "has changed")
        command("eval", run).refused("has changed")
    write("moved.txt", prose().replace("\n", "\r\n"))
    result = command("resume", run, "trainer.max_iters=30", "data.source=moved.txt", "--json")
    assert result.json()["step"] == 30 and "trainer.max_iters: 20 -> 30" in result.err


def test_a_moved_checkpoint_samples_without_its_data(command):
    run = mingpt.train("list.yaml", ["data.tokenizer=bpe"])
    before = command("sample", run, "--seed=1")
    shutil.move(run.checkpoint("best"), "model.safetensors")
    shutil.rmtree("runs")
    os.remove("names.txt")
    assert before.out and command("sample", "model.safetensors", "--seed=1").out == before.out


@pytest.mark.parametrize("step, named", [(12, 13), (16, 16), (20, 20)])
def test_nan_stops_the_run_and_the_checkpoints_stay_finite(command, monkeypatch, step, named):
    monkeypatch.setenv("FAULT", f"nan@{step}")
    result = command("train", "tiny.yaml", "trainer.checkpoint_interval=8", *WITH_FAULTS)
    assert result.code == 1 and f"at step {named}." in result.err
    files = list(Path("runs/tiny/1").glob("*.safetensors"))
    assert len(files) == 2
    assert all(w.isfinite().all() for file in files for w in checkpoint.read(file).weights.values())
    assert command("runs", "--json").json()[0]["status"] == "diverged"


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_resume_command(number):
    process = spawn("train", "tiny.yaml", "trainer.max_iters=1e6", "out_dir=my run")
    next(line for line in process.stderr if " 10/" in line)
    process.send_signal(number)
    messages = process.communicate(timeout=60)[1]
    step = checkpoint.read(Path("my run/last.safetensors")).step
    assert process.returncode == 128 + number
    assert f"Saved at step {step}." in messages and "mingpt resume 'my run'" in messages


def test_a_second_ctrl_c_leaves_at_once(command, monkeypatch):
    monkeypatch.setenv("FAULT", "twice@3")
    assert command("train", "tiny.yaml", *WITH_FAULTS).code == 130
    assert checkpoint.read(Path("runs/tiny/1/last.safetensors")).step < 3


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_messages():
    process = spawn("train", "tiny.yaml", "trainer.max_iters=200")
    process.stderr.readline()
    process.stderr.close()
    process.wait(timeout=60)
    process.stdout.close()
    assert checkpoint.read(Path("runs/tiny/1/last.safetensors")).step == 200


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_what_cannot_work_is_refused_before_any_work(command, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    for words, expected in {
        "trainer.device=cuda": "no device 'cuda",
        "trainer.compile=true": "C++ compiler",
        "model.n_embd=65536 model.n_layer=1000": "of memory",
        "trainer.batch_size=1e6 model.block_size=4096": "micro_batch_size",
        "sample.prompt=é": "'é'",
    }.items():
        result = command("train", "tiny.yaml", *words.split())
        result.refused(expected)
        assert len(result.err.splitlines()) == 1
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_compiled_run_saves_the_same_keys_and_learns_the_same():
    words = ["model.n_layer=1", "model.arch=modern", "trainer.max_iters=5"]
    plain, compiled = (mingpt.train("tiny.yaml", [*words, f"trainer.compile={f}"]) for f in "ny")
    torch.testing.assert_close(last_weights(compiled), last_weights(plain), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_kills_full_disks_and_races():
    words = [
        "-m",
        "scripts.crash_test",
        "--kills",
        "5",
        "--full-disks",
        "3",
        "--races",
        "2",
        "--steps",
        "300",
    ]
    done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the same bits") == 3


@pytest.mark.slow
def test_names_microgpt_reproduces_its_figures():
    public_dataset("names")
    metrics = mingpt.train("names_microgpt", ["trainer.device=cpu"]).metrics()
    assert metrics[0]["val_loss"] == pytest.approx(3.30, abs=0.05)
    assert metrics[-1]["val_loss"] == pytest.approx(2.37, abs=0.03)
