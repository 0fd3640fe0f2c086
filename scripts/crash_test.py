"""Break runs at random moments, resume them, and compare the result with an unbroken run.

    python -m scripts.crash_test --kills 100 --full-disks 20 --races 10

A full disk is imitated by a file size limit (Linux). For a real one, give --small-disk a folder on
a file system of a few megabytes that may be filled.
"""

import argparse
import logging
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mingpt.config import load_config
from mingpt.storage import checkpoint
from mingpt.storage.runs import Run

SETTINGS = """model.n_layer=1 model.n_embd=32 model.block_size=16 model.dropout=0.1
trainer.batch_size=4 trainer.log_interval=3 trainer.eval_interval=10
trainer.eval_tokens=256 trainer.snapshots=2 trainer.device=cpu sample.max_new_tokens=5"""

Process = subprocess.Popen[str]


def launch(run: Run, steps: int) -> Process:
    begin = ["train", *SETTINGS.split(), f"trainer.max_iters={steps}", f"out_dir={run}"]
    # Saving at every step puts most moments inside a save. The default interval puts few there.
    begin.append(f"trainer.checkpoint_interval={random.choice([1, 250])}")
    words = ["resume", str(run)] if run.exists() else begin
    command = [sys.executable, "-m", "mingpt", *words]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_a_random_moment(process: Process) -> None:
    """Up to half a second after it has taken the folder and begun to write."""
    assert process.stderr
    any(line.startswith(("Resuming", "run ")) for line in process.stderr)
    time.sleep(random.uniform(0, 0.5))


def expect_end(process: Process, *exit_codes: int) -> str:
    messages = process.communicate(timeout=600)[1]
    assert process.returncode in exit_codes and "Traceback" not in messages, messages
    return messages


def kill(run: Run, steps: int) -> bool:
    process = launch(run, steps)
    wait_for_a_random_moment(process)
    logged = run.metrics()
    process.kill()
    process.communicate()
    check_after_kill(run, logged)
    return process.returncode != 0


def check_after_kill(run: Run, logged: list[dict[str, Any]]) -> None:
    """`sample` must give trained weights, and what was logged up to them must still be there."""
    command = [sys.executable, "-m", "mingpt", "sample", str(run)]
    sample = subprocess.run(command, capture_output=True, text=True)
    metrics = run.metrics()
    if not any(line["step"] > 1 for line in metrics) and sample.returncode == 2:
        return  # it was killed before its first step was saved
    assert sample.returncode == 0 and sample.stdout, sample.stderr
    step = int(re.findall(r"Opened .*: step (\d+)", sample.stderr)[0])
    assert step > 0, sample.stderr
    last = run.saved("last")
    assert last
    kept = {line["step"]: line for line in metrics}
    for line in logged:
        assert line["step"] > last.step or line.items() <= kept[line["step"]].items()
    interval = load_config(run.config_file).trainer.log_interval
    assert kept.keys() >= set(range(0, last.step + 1, interval)), "a logged step is missing"


def fill_disk(run: Run, steps: int, small_disk: Path | None) -> bool:
    process = launch(run, steps)
    wait_for_a_random_moment(process)
    if small_disk:
        ballast = small_disk / "ballast"
        with ballast.open("wb", buffering=0) as file:
            while process.poll() is None:
                with suppress(OSError):
                    file.write(bytes(2**16))
        ballast.unlink()
    else:
        limit = int(2 ** random.uniform(6, 17))
        with suppress(psutil.NoSuchProcess):
            psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (limit, limit))
    expect_end(process, 0, 1)
    return process.returncode == 1


def race(run: Run, steps: int) -> bool:
    """Two processes start on one folder. One must be turned away; the other is then killed."""
    rivals = [launch(run, steps), launch(run, steps)]
    while all(rival.poll() is None for rival in rivals):
        time.sleep(0.01)
    first, second = sorted(rivals, key=lambda rival: rival.poll() is None)
    second.kill()
    second.communicate()
    messages = expect_end(first, 0, 2)
    assert first.returncode == 0 or "resume" in messages, messages
    return first.returncode == 2


def record_of(run: Run) -> dict[str, Any]:
    """All that must be the same, however often the run was broken."""
    record: dict[str, Any] = {"status": run.notes()["status"]}
    record["metrics"] = [line | {"tokens_per_second": 0} for line in run.metrics()]
    for path in run.folder.glob("*.safetensors"):
        saved = checkpoint.read(path, for_resuming=True)
        tensors = dict(saved.weights)
        state = checkpoint.pack(saved.trainer_state, "trainer", tensors)
        bits = {name: t.reshape(-1).view(torch.uint8).tolist() for name, t in tensors.items()}
        record[path.name] = saved.step, state, bits
    for side in (".", "val"):
        events = EventAccumulator(str(run.folder / side)).Reload()
        record[f"curve {side}"] = [(point.step, point.value) for point in events.Scalars("loss")]
    hidden = {path.name for path in run.folder.rglob(".*")}
    return record | {"stray files": hidden - {".lock"}}


def survive(
    fault: Callable[[Run, int], bool], count: int, steps: int, expected: Any, root: Path
) -> None:
    """Runs follow one another until `count` faults have struck. Each must end as `expected`."""
    while count > 0:
        with tempfile.TemporaryDirectory(dir=root) as folder:
            run = Run(Path(folder))
            while count > 0 and run.notes().get("status") != "finished":
                count -= fault(run, steps)
            expect_end(launch(run, steps), 0)
            found = record_of(run)
            differences = [key for key in expected | found if expected.get(key) != found.get(key)]
            assert not differences, f"the resumed run differs in {differences}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 100, "full-disks": 20, "races": 10, "steps": 400}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it reports each resume
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = Run(Path(scratch, "unbroken"))
        expect_end(launch(unbroken, options.steps), 0)
        expected = record_of(unbroken)
        assert not expected["stray files"]
        disk = options.small_disk
        trials: dict[str, tuple[Callable[[Run, int], bool], int, Path]] = {
            "kills": (kill, options.kills, Path(scratch)),
            "full disks": (
                partial(fill_disk, small_disk=disk),
                options.full_disks,
                disk or Path(scratch),
            ),
            "races": (race, options.races, Path(scratch)),
        }
        for name, (fault, count, root) in trials.items():
            survive(fault, count, options.steps, expected, root)
            print(f"{count} {name}: the same bits and logs as an unbroken run", flush=True)


if __name__ == "__main__":
    main()
