"""`trainer.minutes` and `new --minutes`. How well the time is kept is the benchmark's to say."""

import os
import threading
from pathlib import Path

import pytest
import torch
from conftest import assert_same_weights, prose, random_gpt, write
from run_helpers import WITH_FAULTS, last_weights

import mingpt
from mingpt.config import load_config
from mingpt.errors import Interrupted, UserError
from mingpt.experiment import recipe, sizing, time_budget
from mingpt.hardware import neighbours
from mingpt.hardware.allocation import size_of
from mingpt.support import quota
from mingpt.trainer import Trainer


@pytest.fixture
def second_per_step(monkeypatch):
    monkeypatch.setattr(time_budget, "seconds_per_step", lambda trainer, seconds: 1.0)


def test_the_length_is_measured_recorded_and_repeats(second_per_step, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("FAULT", "ctrl-c@7")
        mingpt.train("tiny.yaml", ["trainer.minutes=1", *WITH_FAULTS])
    monkeypatch.setattr(time_budget, "seconds_per_step", None)  # nothing is measured again
    run = mingpt.resume()
    settings = load_config(run.config_file).trainer
    assert settings.minutes == 1 and 40 < settings.max_iters == run.summary()["step"] < 60
    plain = mingpt.train("tiny.yaml", [f"trainer.max_iters={settings.max_iters}"])
    for other in (mingpt.train(run.config_file), plain):
        assert_same_weights(last_weights(other), last_weights(run))


@pytest.mark.slow
def test_a_real_trial_leaves_the_weights_alone():
    run = mingpt.train("tiny.yaml", ["trainer.minutes=0.02", "model.dropout=0.1"])
    assert_same_weights(last_weights(mingpt.train(run.config_file)), last_weights(run))


def test_minutes_and_steps_replace_each_other_and_are_never_ignored(command):
    write("timed.yaml", "extends: tiny.yaml\ntrainer: {minutes: 5}")
    assert load_config("timed.yaml").trainer.is_length_open
    assert load_config("timed.yaml", ["trainer.max_iters=3"]).trainer.minutes is None
    command("train", "tiny.yaml", "trainer.minutes=1", "trainer.max_iters=3").refused("no effect")
    command("resume", mingpt.train("tiny.yaml"), "trainer.minutes=1").refused("trainer.max_iters")
    with pytest.raises(UserError, match="max_iters"):
        Trainer(random_gpt(), [([0], [0])], {"trainer": {"minutes": 1}})


def test_a_sweep_knows_its_timed_points(second_per_step, command):
    assert "Already in" not in command("sweep", "tiny.yaml", "trainer.minutes=0.2").err
    assert "Already in" in command("sweep", "tiny.yaml", "trainer.minutes=0.2").err


@pytest.mark.slow
def test_more_time_or_a_faster_machine_buys_a_larger_model(command, monkeypatch):
    write("large.txt", prose(600_000))

    def config(name, minutes, speed):
        monkeypatch.setattr(sizing, "flops_per_second", lambda shape, settings: speed)
        assert command("new", name, "--data=large.txt", f"--minutes={minutes}").code == 0
        return load_config(f"projects/{name}")

    short, long, fast = config("a", 0.2, 1e11), config("b", 2, 1e11), config("c", 0.2, 1.3e12)
    assert (short.trainer.minutes, short.model.arch, short.data.tokenizer) == (0.2, "hybrid", "bpe")
    assert size_of(short.model) < size_of(long.model) == size_of(fast.model)
    assert short.optimizer.weight_decay < long.optimizer.weight_decay
    assert "FLOP/s" in Path("projects/a/config.yaml").read_text("utf-8")


def test_little_text_takes_less_time_is_regularised_and_exports(command):
    result = command("new", "small", "--data=text.txt", "--minutes=10")
    config = load_config("projects/small")
    assert "needs less time than 10 min" in result.err and config.trainer.minutes is None
    assert config.model.dropout > 0 and config.trainer.token_noise > 0
    run = mingpt.train("projects/small", ["trainer.max_iters=2"])
    assert command("export", run, "out").code == 0
    command("new", "none", "--data=text.txt", "--minutes=0").refused("trainer.minutes")


@pytest.mark.parametrize("exponent", range(9, 20))
def test_the_rule_gives_a_sound_model_at_any_compute(exponent):
    shape = recipe.shape_for(10.0**exponent, recipe.vocabulary_for(10.0**exponent, 10**10))
    assert shape.width // shape.heads in (64, 96, 128) and shape.step_tokens >= 4 * shape.context
    if exponent >= 12:
        assert 2 < 10.0**exponent / (6 * shape.parameters**2) < 10  # tokens for each parameter


@pytest.mark.parametrize(
    "files, threads",
    [
        ({"cpu.max": "150000 100000\n"}, "2"),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "3"),
        ({"cpu.max": "max 100000\n"}, None),
    ],
)
def test_the_command_keeps_to_a_containers_quota(monkeypatch, files, threads):
    monkeypatch.setattr(quota, "CGROUP", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    for name, content in files.items():
        write(name, content)
    quota.fit_threads_to_quota()
    assert os.environ["OMP_NUM_THREADS"] == "1"  # as the tests have set it
    monkeypatch.delenv("OMP_NUM_THREADS")
    quota.fit_threads_to_quota()
    assert os.environ.get("OMP_NUM_THREADS") == threads


def test_a_busy_neighbour_changes_no_bit_and_leaves_no_thread(monkeypatch):
    words = ["model.n_embd=128", "model.n_layer=1", "trainer.batch_size=32", "trainer.max_iters=9"]
    monkeypatch.setattr(neighbours, "SECONDS_BETWEEN_LOOKS", 0.002)
    torch.set_num_threads(2)
    try:
        threads, weights = threading.active_count(), []
        for limit in (float("inf"), -1):  # never busy, and always
            monkeypatch.setattr(neighbours, "BUSY_ABOVE", limit)
            monkeypatch.setattr(neighbours, "QUIET_BELOW", limit)
            weights.append(last_weights(mingpt.train("tiny.yaml", words)))
        assert (torch.get_num_threads(), threading.active_count()) == (2, threads)
    finally:
        torch.set_num_threads(1)
    assert_same_weights(*weights)
