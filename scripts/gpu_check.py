"""Check and time the CUDA path beside nanoGPT, in under 8 minutes and with no network.

    MINGPT_DATA_DIR=data python -m scripts.gpu_check --nanogpt PATH

MINGPT_DATA_DIR must hold tinyshakespeare.txt. `--rehearse` runs the same code on a CPU, tiny.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from mingpt.data.download import DATASETS, fetch
from scripts.bench.harness import GPT2, Harness

TARGET_LOSS = 1.4697


def time_to_loss(harness: Harness, who: str, command: list[str], target: float) -> str:
    """From the process's start to the first validation loss that it prints at or below `target`."""
    lines, losses = [""], [math.inf]

    def is_goal(line: str) -> bool:
        lines.append(line.strip())
        losses.extend(map(float, re.findall(r"val (?:loss )?([0-9.]+)", line)))
        return losses[-1] <= target

    seconds = harness.watch(who, command, is_goal)
    if seconds < math.inf:
        return f"{losses[-1]} after {seconds:.1f} s"
    return f"not reached in time, at best {min(losses)}. Its last line: {lines[-1]}"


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
        tokens = harness.mingpt("prepare", "shakespeare_best", f"data.source={corpus}")[1]
        characters = 0.1 * corpus.stat().st_size / tokens["val_tokens"]  # in a token
        train = ["-m", "mingpt", "train", "shakespeare_best", f"data.source={corpus}"]
        commands = {
            "nanogpt": ["train.py", "config/train_shakespeare_char.py", *theirs],
            "ours": [*train, "trainer.eval_tokens=200000", *ours],  # the whole split
        }
        for who, command in commands.items():
            # Our loss is per token, and nanoGPT's is per character.
            result = time_to_loss(
                harness, who, command, target * (characters if who == "ours" else 1)
            )
            print(f"Shakespeare to {target}, {who}: {result}", flush=True)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
