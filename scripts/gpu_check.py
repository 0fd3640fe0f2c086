"""Check and time the CUDA path beside nanoGPT, in under 8 minutes and with no network.

    MINGPT_DATA_DIR=data python -m scripts.gpu_check --nanogpt PATH

MINGPT_DATA_DIR must hold tinyshakespeare.txt. `--rehearse` runs the same code on a CPU, tiny.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

from mingpt.download import DATASETS, fetch
from scripts.bench.harness import GPT2, Harness

TARGET_LOSS = 1.4697
SECONDS_PER_TRAINING = 110


def time_to_loss(command: list[str], folder: Path, pattern: str, target: float) -> str:
    """From the process's start to the first validation loss that it prints at or below `target`."""
    started, best = time.perf_counter(), float("inf")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-u", *command], cwd=folder, text=True, **pipes) as job:  # type: ignore[call-overload]
        deadline = threading.Timer(SECONDS_PER_TRAINING, job.kill)
        deadline.start()
        line = ""
        for line in job.stdout:
            if found := re.search(pattern, line):
                best = min(best, float(found[1]))
            if best <= target:
                break
        deadline.cancel()
        job.kill()
    seconds = time.perf_counter() - started
    if best <= target:
        return f"{best} after {seconds:.1f} s"
    return f"not reached: at best {best} in {seconds:.1f} s. Its last line: {line.strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanogpt", type=Path, required=True, help="a checkout")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    corpus = fetch(DATASETS["tinyshakespeare"])
    shape, batch, target = GPT2 | {"dropout": 0.0, "bias": False}, [16, 1024], TARGET_LOSS
    ours, theirs = ["trainer.device=cuda"], []
    if options.rehearse:
        shape, batch, target = shape | {"n_layer": 1}, [1, 16], 5.0
        ours, theirs = ["trainer.device=cpu"], ["--device=cpu", "--compile=False", "--eval_iters=1"]
    elif not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device here.")
    else:
        print(torch.cuda.get_device_name(), flush=True)
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"])

    with tempfile.TemporaryDirectory() as scratch:
        harness = Harness(Path(scratch), {"nanogpt": options.nanogpt})
        overrides, speeds = [*ours, f"trainer.compile={not options.rehearse}"], {}
        for who in ("nanogpt", "ours"):
            job = {"shape": shape, "batch": batch, "repeats": 3, "overrides": overrides}
            speeds[who] = batch[0] * batch[1] / harness.measure("step", who, **job)["seconds"]
            print(f"GPT-2 124M, {who}: {speeds[who]:,.0f} tokens/s", flush=True)
        print(f"ratio: {speeds['ours'] / speeds['nanogpt']:.2f}")

        harness.give_nanogpt(corpus)
        train = ["-m", "mingpt", "train", "shakespeare_best", f"data.source={corpus}"]
        commands = {
            "nanogpt": ["train.py", "config/train_shakespeare_char.py", *theirs],
            "ours": [*train, "trainer.eval_tokens=200000", *ours],  # the whole split
        }
        for who, command in commands.items():
            result = time_to_loss(
                command, harness.folder_of(who), r"val (?:loss )?([0-9.]+)", target
            )
            print(f"Shakespeare to {target}, {who}: {result}", flush=True)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
