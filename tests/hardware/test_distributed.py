"""Real torchrun launches: two ranks on loopback, with gloo."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import assert_same_weights, write
from torch.testing import assert_close

import mingpt
from mingpt.storage import checkpoint
from mingpt.storage.runs import Run, runs_under

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs signals")]
FAULT = """
import math, os, signal
from mingpt.trainer import Callback

class Fault(Callback):
    def on_step_end(self, trainer):
        is_first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
        if trainer.step == 12 and trainer.ranks.index == 1 and is_first_try:
            fault = os.environ["FAULT"]
            if fault == "nan":
                trainer.model.ln_f.weight.data[:] = math.nan
            elif fault == "stop":
                trainer.stop("rank 1 had enough")
            elif fault:
                os.kill(os.getpid(), getattr(signal, fault))
"""
# Lines of unequal length, in shares and micro-batches of unequal size.
SETTINGS = ["trainer.batch_size=7", "trainer.checkpoint_interval=8", "trainer.eval_tokens=100"]
ON_RANKS = [*SETTINGS, "trainer.micro_batch_size=3", "callbacks=[{path: 'fault.py:Fault'}]"]
RUN = Run(Path("runs/list/1"))


def torchrun(*words, fault="", restarts=0):
    write("fault.py", FAULT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node=2 --max-restarts={restarts}"
    launch += f" --master-addr=127.0.0.1 --master-port={port} -m mingpt"
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"FAULT": fault, "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, *launch.split(), *words]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def last_weights(run):
    return checkpoint.read(run.checkpoint("last")).weights


def assert_like_one_process(run):
    alone = mingpt.train("list.yaml", [*SETTINGS, "out_dir=alone"])
    assert_close(last_weights(run), last_weights(alone), atol=1e-4, rtol=0)
    for ours, theirs in zip(run.metrics(), alone.metrics(), strict=True):
        untimed = {"tokens_per_second": 0}
        assert ours | untimed == pytest.approx(theirs | untimed, abs=1e-4)


def test_two_ranks_match_one_process_and_survive_a_killed_worker():
    done = torchrun("train", "list.yaml", *ON_RANKS)
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 1, done.stderr
    assert_like_one_process(RUN)

    done = torchrun("train", "list.yaml", *ON_RANKS, fault="SIGKILL", restarts=1)
    assert done.returncode == 0 and "Resuming runs/list/2" in done.stderr, done.stderr
    unbroken, restarted = runs_under()
    assert_same_weights(last_weights(restarted), last_weights(unbroken))


def test_a_signal_to_one_rank_saves_and_the_run_resumes_on_one_process():
    done = torchrun("train", "list.yaml", *ON_RANKS, fault="SIGTERM", restarts=1)
    assert done.returncode == 0 and "Saved at step 12." in done.stderr, done.stderr
    assert_like_one_process(mingpt.resume())


def test_a_run_from_one_process_resumes_on_two_ranks():
    mingpt.train("list.yaml", [*SETTINGS, "trainer.max_iters=10", "optimizer.decay_iters=20"])
    done = torchrun("resume", "trainer.max_iters=20")
    assert done.returncode == 0, done.stderr
    straight = mingpt.train("list.yaml", SETTINGS)
    assert_close(last_weights(RUN), last_weights(straight), atol=1e-4, rtol=0)


def test_one_ranks_callback_stops_all():
    done = torchrun("train", "list.yaml", *ON_RANKS, fault="stop")
    assert done.returncode == 0 and "rank 1 had enough" in done.stderr, done.stderr
    assert RUN.summary()["step"] == 12 and RUN.summary()["val_loss_full"]


def test_nan_on_one_rank_ends_all():
    done = torchrun("train", "list.yaml", *ON_RANKS, fault="nan")
    assert done.returncode == 1 and "at step 13." in done.stderr, done.stderr
    assert "RuntimeError" not in done.stderr
    assert all(weight.isfinite().all() for weight in last_weights(RUN).values())
