"""A run's name means its best trained weights, and its folder is complete and truthful."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import assert_same_weights, prose, spawn, write
from run_helpers import WITH_FAULTS, contents, last_weights, untimed_metrics

import mingpt
from mingpt.errors import Interrupted
from mingpt.evaluation import evaluate
from mingpt.storage.runs import Run

RUN = Path("runs/tiny/1")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
RARELY = ["trainer.max_iters=1000", "trainer.eval_interval=250", *WITH_FAULTS]
SLOW_MODEL = """
import os, signal, time
from mingpt.model import GPT

class Slow(GPT):
    '''From a given pass in eval mode on, it sends SIGTERM and takes its time.'''

    passes = 0

    def forward(self, x, y=None):
        if y is None and os.environ.get("SAMPLING") == "fails":
            raise TypeError("needs targets")
        if y is None and os.environ.get("SAMPLING") == "is interrupted":
            signal.raise_signal(signal.SIGTERM)
        self.passes += not self.training
        if not self.training and self.passes >= int(os.environ.get("FROM_PASS", 10**9)):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.6)
        return super().forward(x, y)
"""


def interrupted(monkeypatch, step, *overrides):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("FAULT", f"ctrl-c@{step}")
        mingpt.train("tiny.yaml", [*WITH_FAULTS, *overrides])


def loss_of(command, *words):
    return command("eval", *words, "--json").json()["loss"]


def first_loss():
    return json.loads((RUN / "metrics.jsonl").read_text("utf-8").splitlines()[0])["val_loss"]


def test_an_interrupted_first_run_gives_its_trained_weights_and_says_which(command, monkeypatch):
    interrupted(monkeypatch, 60, *RARELY)
    assert loss_of(command) < first_loss() - 0.3
    for words in ("sample", "eval", "trace", "explain --prompt=the", "export runs/tiny out"):
        assert f"{RUN / 'last.safetensors'}: step 60" in command(*words.split()).err
    assert "step 60" in command("train", "tiny.yaml", f"model.init_from={RUN}").err


@pytest.mark.slow
@posix_only
def test_a_killed_first_run_gives_trained_weights(command):
    spawn("train", "tiny.yaml", *RARELY, env=os.environ | {"FAULT": "kill@240"}).communicate()
    assert loss_of(command) < first_loss()


def test_a_run_that_has_trained_nothing_says_so(command):
    write("early.py", "from mingpt.trainer import Callback\n")
    with open("early.py", "a", encoding="utf-8") as file:
        file.write("class Early(Callback):\n    def on_before_step(self, trainer): 1 / 0\n")
    with pytest.raises(ZeroDivisionError):
        mingpt.train("tiny.yaml", ["callbacks=[{path: 'early.py:Early'}]"])
    command("sample", RUN).refused("no trained weights yet", "mingpt resume")


@pytest.mark.slow
@pytest.mark.parametrize(
    "from_pass, words",
    [
        (5, ["trainer.eval_tokens=16", "trainer.eval_interval=100"]),  # in the closing evaluation
        (50, ["trainer.eval_interval=10"]),  # in the evaluation of step 10
    ],
)
def test_a_signal_ends_an_evaluation_and_nothing_is_lost(monkeypatch, from_pass, words):
    write("slow.py", SLOW_MODEL)
    words = [*words, "model.class.path=slow.py:Slow", "trainer.micro_batch_size=1"]
    words += ["trainer.batch_size=1", "trainer.sample_interval=0", "trainer.inspect_interval=0"]
    words += ["trainer.checkpoint_interval=100"]
    unbroken = mingpt.train("tiny.yaml", [*words, "out_dir=unbroken"])
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="Saved at step [12]0"):
        patch.setenv("FROM_PASS", str(from_pass + 10 * (from_pass > 5)))
        mingpt.train("tiny.yaml", words)
    paused = (RUN / "metrics.jsonl").read_text("utf-8")
    assert "val_loss_full" not in paused and ('"step": 10' in paused) == (from_pass == 5)
    resumed = mingpt.resume()
    assert_same_weights(last_weights(resumed), last_weights(unbroken))
    assert untimed_metrics(resumed) == untimed_metrics(unbroken)
    assert resumed.summary()["status"] == "finished"


@pytest.mark.parametrize("trouble, exit_code", [("fails", 0), ("is interrupted", 143)])
def test_the_closing_sample_cannot_lose_the_run(command, monkeypatch, trouble, exit_code):
    write("slow.py", SLOW_MODEL)
    monkeypatch.setenv("SAMPLING", trouble)
    words = ["model.class.path=slow.py:Slow", "trainer.inspect_interval=0"]
    result = command("train", "tiny.yaml", *words, "sample.max_new_tokens=1e5")
    assert result.code == exit_code and ("needs targets" in result.err) == (trouble == "fails")
    assert "step 20" in command("eval", RUN / "last.safetensors", "--config", RUN).err


def test_closing_work_stays_in_proportion_to_the_training(command, monkeypatch):
    monkeypatch.setattr("mingpt.callbacks.samples.MIN_SECONDS", 0)
    write("text.txt", prose(600_000))
    words = ["trainer.eval_tokens=64", "sample.max_new_tokens=1e9"]
    result = command("train", "tiny.yaml", *words, "--json")
    assert result.json()["val_loss_full"] is None
    assert "`mingpt eval` scores it" in result.err and "cut short" in result.err


@pytest.mark.parametrize("steps", [20, 1000], ids=["finished", "unfinished"])
def test_a_run_without_its_last_is_not_wiped(command, monkeypatch, steps):
    monkeypatch.setenv("FAULT", "ctrl-c@25")
    words = [f"trainer.max_iters={steps}", "trainer.checkpoint_interval=10", *WITH_FAULTS]
    command("train", "tiny.yaml", *words)
    os.remove(RUN / "last.safetensors")
    before = contents(RUN)
    command("resume", RUN, "trainer.max_iters=2000").refused("model.init_from=runs/tiny/1")
    assert contents(RUN) == before
    assert command("runs", "--json").json()[0]["best_val_loss"] == pytest.approx(loss_of(command))


@pytest.mark.parametrize("damage", ["\n", '{"step": 7, "train_l\n', '{"step": 7, "tr', "[1]\r\n"])
def test_a_broken_line_of_metrics_costs_no_other(damage):
    run = mingpt.train("tiny.yaml")
    before = run.metrics()
    lines = (RUN / "metrics.jsonl").read_text("utf-8").splitlines(keepends=True)
    write(RUN / "metrics.jsonl", "\ufeff" + "".join([*lines[:2], damage, *lines[2:]]))
    assert mingpt.resume(run, ["trainer.max_iters=25"]).metrics()[:-1] == before


def test_figures_describe_the_files_after_best_is_deleted(command):
    run = mingpt.train("tiny.yaml", ["trainer.max_iters=60"])
    good = run.summary()["best_val_loss"]
    os.remove(RUN / "best.safetensors")
    mingpt.resume(run, ["trainer.max_iters=70", "optimizer.learning_rate=5"])
    assert run.summary()["val_loss"] > good
    assert run.summary()["best_val_loss"] == good == pytest.approx(loss_of(command))


def test_a_refused_resume_changes_nothing(command):
    run = mingpt.train("tiny.yaml")
    write(RUN / ".last.safetensors.1.partial", "left by a crash")
    write("picky.py", "from mingpt.trainer import Callback\nfrom mingpt.errors import UserError\n")
    with open("picky.py", "a", encoding="utf-8") as file:
        file.write("class Picky(Callback):\n    def on_start(self, t): raise UserError('no')\n")
    for word in ("model.n_layer=3", "sample.prompt=é", "callbacks=[{path: 'picky.py:Picky'}]"):
        before = contents(RUN)
        assert command("resume", run, "trainer.max_iters=30", word).code == 2
        assert contents(RUN) == before
    write(RUN / "best.safetensors", (RUN / "best.safetensors").read_bytes()[:-9])
    before = contents(RUN)
    command("resume", run, "trainer.max_iters=30").refused("best.safetensors is damaged")
    command("sample", run).refused("best.safetensors is damaged")
    assert contents(RUN) == before


def test_changes_to_a_finished_run_are_saved(command):
    run = mingpt.train("tiny.yaml")
    loss = loss_of(command)
    os.rename("text.txt", "moved.txt")
    assert "Changed" in command("resume", run, "data.source=moved.txt", "sample.prompt=king").err
    assert loss_of(command) == loss and command("sample").out.startswith("king")
    assert "Changed" not in command("resume", run).err
    assert command("resume", run, "trainer.max_iters=25", "--json").json()["step"] == 25


def test_the_folder_records_what_changed_at_which_step(monkeypatch):
    interrupted(monkeypatch, 7)
    mingpt.resume(RUN, ["optimizer.learning_rate=0.001"])
    config = RUN / "config.yaml"
    write(config, config.read_text("utf-8").replace("max_iters: 20", "max_iters: 25"))
    mingpt.resume(RUN)
    assert json.loads((RUN / "run.json").read_bytes())["changes"] == [
        {"step": 7, "key": "optimizer.learning_rate", "old": 0.005, "new": 0.001},
        {"step": 20, "key": "trainer.max_iters", "old": 20, "new": 25},
    ]
    assert "# From step 7 on, optimizer.learning_rate: 0.005 -> 0.001" in config.read_text("utf-8")


def test_another_batch_size_goes_on_with_the_pass(monkeypatch):
    spy = """
from mingpt.trainer import Callback

class Spy(Callback):
    def on_start(self, trainer):
        trainer.model.register_forward_pre_hook(self.note)

    def note(self, model, arguments):
        if model.training:
            with open("seen.txt", "a") as file:
                file.writelines(f"{row}\\n" for row in arguments[0].tolist())
"""
    write("spy.py", spy)
    write("items.txt", "\n".join(map(str, range(100, 500))))
    words = ["data.source=items.txt", "trainer.batch_size=8", "callbacks=[{path: 'spy.py:Spy'}]"]
    run = mingpt.train("list.yaml", words)
    mingpt.resume(run, ["trainer.batch_size=4", "trainer.max_iters=40"])
    mingpt.resume(run, ["trainer.batch_size=16", "trainer.max_iters=45"])
    seen = Path("seen.txt").read_text("utf-8").splitlines()
    assert len(set(seen)) == len(seen) == 160 + 80 + 80


def test_an_early_divergence_resumes_from_the_start_at_a_lower_rate(command):
    assert command("train", "tiny.yaml", "optimizer.learning_rate=1e20").code == 1
    resumed = mingpt.resume(RUN, ["optimizer.learning_rate=0.01"])
    sound = mingpt.train("tiny.yaml", ["optimizer.learning_rate=0.01"])
    assert_same_weights(last_weights(resumed), last_weights(sound))


def test_a_project_means_its_newest_run_whatever_it_is_called(command):
    def opened(project):
        return command("sample", project).err.split()[1].removesuffix(":")

    write("projects/x/config.yaml", "extends: ../../tiny.yaml\n")
    mingpt.train("projects/x")
    write("projects/x/config.yaml", "extends: ../../tiny.yaml\nname: better\n")
    mingpt.train("projects/x")
    mingpt.train("tiny.yaml", ["name=x"])  # the same name, but another config
    assert Path(opened("projects/x")) == Path("runs/better/1/best.safetensors")
    os.rename("projects/x", "projects/y")
    write("projects/y/config.yaml", "extends: ../../tiny.yaml\n# edited\n")
    assert Path(opened("projects/y")) == Path("runs/better/1/best.safetensors")
    shutil.copytree("projects/y", "projects/z")
    write("projects/z/config.yaml", "extends: ../../list.yaml\n")
    command("sample", "projects/z").refused("no run")


def test_warm_up_shrinks_to_fit_a_short_run(command):
    result = command("train", "tiny.yaml", "optimizer.warmup_iters=300", "trainer.max_iters=40")
    rates = [line["lr"] for line in mingpt.resume().metrics()[1:]]
    assert "warm-up is shortened from 300 steps to 8" in result.err
    assert max(rates) == pytest.approx(0.005, rel=0.01) and rates[-1] < 0.001


def test_a_rate_for_a_role_that_is_not_trained_is_refused(command):
    command("train", "tiny.yaml", "optimizer.lr_scale.head=0.1").refused("tied", "tie_head=false")
    assert not Path("runs").exists()


def test_the_users_process_is_left_as_it_was():
    def state():
        draws = torch.rand(1).item(), np.random.rand(), random.random()
        return draws, torch.get_float32_matmul_precision(), torch.get_num_threads()

    def reseed():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    write("slow.py", SLOW_MODEL)
    reseed()
    expected = state()
    reseed()
    run = mingpt.train("tiny.yaml", ["model.class.path=slow.py:Slow", "model.dropout=0.1"])
    mingpt.resume(run, ["trainer.max_iters=22"])
    lm = mingpt.load(run, config=run.config_file)
    lm.generate(), evaluate(lm)
    assert state() == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    "event, saved", [("on_before_step", 19), ("on_step_end", 20), ("on_record", 20)]
)
def test_an_error_in_a_callback_loses_no_finished_step(monkeypatch, event, saved):
    code = f"""
import os
from mingpt.trainer import Callback

class Buggy(Callback):
    def {event}(self, trainer):
        assert trainer.step != int(os.environ.get("BUG_AT", -1))
"""
    write("buggy.py", code)
    words = ["callbacks=[{path: 'buggy.py:Buggy'}]"]
    unbroken = mingpt.train("tiny.yaml", [*words, "out_dir=unbroken"])
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setenv("BUG_AT", str(saved))
        mingpt.train("tiny.yaml", words)
    assert Run(RUN).saved("last").step == saved
    assert untimed_metrics(mingpt.resume()) == untimed_metrics(unbroken)
    assert_same_weights(last_weights(RUN), last_weights(unbroken))


def test_a_run_that_is_ended_where_it_paused_is_evaluated(monkeypatch):
    interrupted(monkeypatch, 15)
    run = mingpt.resume(RUN, ["trainer.max_iters=15"])
    assert run.summary()["best_step"] == 15 and {"lr", "val_loss"} < run.metrics()[-1].keys()


def test_a_sample_has_room_for_the_longest_response_and_a_cut_is_noted(command):
    write("p.csv", "prompt,response\n" + "".join(f"{n},{'ab' * 200}\n" for n in range(20)))
    config = {"data": {"source": "p.csv", "format": "pairs"}, "trainer": {"max_iters": 1}}
    config |= {"model": {"size": "gpt-nano"}, "trainer.batch_size": 1, "trainer.sample_interval": 0}
    assert mingpt.load(mingpt.train(config)).options().max_new_tokens == 401
    result = command("sample", "--prompt=1", "--max-new-tokens=1", "--temperature=0")
    assert "1 of 1 were cut at the limit of 1 tokens" in result.err
