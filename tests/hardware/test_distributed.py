"""Real torchrun launches: two ranks on loopback, with gloo."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import assert_same_weights, write
from torch.testing import assert_close

import mingpt
from mingpt.storage import checkpoint
from mingpt.storage.catalogue import runs_under
from mingpt.storage.runs import Run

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
# Rank 1 is still preparing its data when the timeout, here cut to 3 s, has passed.
LATE_RANK = """
import datetime, time, torch, torch._dynamo
from mingpt.hardware.ranks import Ranks

ranks = Ranks(torch.device("cpu"))
torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
time.sleep(4 * ranks.index)
ranks.wrap(torch.nn.Linear(1, 1))
"""
# Lines of unequal length, in shares and micro-batches of unequal size.
SETTINGS = ["trainer.batch_size=7", "trainer.checkpoint_interval=8", "trainer.eval_tokens=100"]
ON_RANKS = [*SETTINGS, "trainer.micro_batch_size=3", "callbacks=[{path: 'fault.py:Fault'}]"]
RUN = Run(Path("runs/list/1"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def agent(options, *words, fault=""):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"FAULT": fault, "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            output = process.communicate(timeout=120)
        finally:
            process.terminate()  # unlike SIGKILL, this lets torchrun end its workers
    return subprocess.CompletedProcess(command, process.returncode, *output)


def on_one_machine():
    return f"--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()}"


def torchrun(*words, fault="", restarts=0):
    write("fault.py", FAULT)
    return agent(f"{on_one_machine()} --max-restarts={restarts} -m mingpt", *words, fault=fault)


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


def test_two_agents_survive_a_killed_worker():
    # Rank 1 comes back late, so that rank 0 would surely find its dead address in the store.
    late = "import os, time\nif os.environ['RANK'] == '1' and os.path.isdir('runs'): time.sleep(3)"
    write("fault.py", FAULT)
    write("worker.py", f"{late}\nfrom mingpt.cli import main\nmain()")
    options = (
        f"--nnodes=2 --max-restarts=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{free_port()}"
    )
    words = ["--local-addr=127.0.0.1", "worker.py", "train", "list.yaml", *ON_RANKS]
    with ThreadPoolExecutor() as pool:
        agents = list(pool.map(lambda _: agent(options, *words, fault="SIGKILL"), range(2)))
    output = "".join(done.stderr for done in agents)
    assert [done.returncode for done in agents] == [0, 0], output
    assert "Resuming runs/list/1" in output
    assert_like_one_process(RUN)


def test_ranks_wait_for_one_that_is_still_preparing_its_data():
    done = agent(on_one_machine(), write("late.py", LATE_RANK))
    assert done.returncode == 0, done.stderr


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
