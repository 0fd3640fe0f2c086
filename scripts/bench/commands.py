"""Each command and its Python twin, on a usual input and on one that is ten times as large."""

import csv
import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

from scripts.bench.harness import Harness, show

TWINS = Path(__file__).absolute().with_name("twins.py")
CHARACTERS, PAIRS, RUNS = 500_000, 300, 50  # at the usual size
SHORT_RUN = ["trainer.max_iters=40", "model.block_size=256", "model.n_layer=2", "model.n_embd=128"]


def time_commands(harness: Harness, text: Path) -> None:
    figures: dict[str, list[float]] = defaultdict(list)
    for scale in (1, 10):
        for work, seconds in _at_scale(harness, text.read_text("utf-8"), scale).items():
            figures[work].append(seconds)
    for work, (usual, large) in figures.items():
        show(work, f"{usual:.2f} s", f"{large:.2f} s at ten times the size")


def _at_scale(harness: Harness, text: str, scale: int) -> dict[str, float]:
    seconds: dict[str, float] = {}

    def command(label: str, *words: object) -> None:
        name, _, remark = label.partition(", ")
        seconds[f"`mingpt {name}` {remark}".strip()] = harness.mingpt(*words)[0]

    text, name, faq = text[: CHARACTERS * scale], f"text{scale}", f"faq{scale}"
    (harness.scratch / f"{name}.txt").write_text(text, "utf-8")
    lines = list(dict.fromkeys(line for line in text.splitlines() if len(line.split()) > 5))
    with (harness.scratch / f"{faq}.csv").open("w", encoding="utf-8", newline="") as file:
        pairs = ([line, line.split()[0]] for line in lines[: PAIRS * scale])
        csv.writer(file).writerows([["question", "answer"], *pairs])

    project, prompt = f"projects/{name}", " ".join(lines)[: 50 * scale]
    command("new", "new", name, "--data", f"{name}.txt", *SHORT_RUN)
    harness.clear_cache()
    command("prepare", "prepare", project)
    command("check", "check", project)
    command("train, 40 steps", "train", project)
    command("resume, 10 more", "resume", project, "trainer.max_iters=50")
    command("eval", "eval", project)
    command("eval --ablate", "eval", project, "--ablate=1.0")
    command("sample", "sample", project, f"--max-new-tokens={300 * scale}")
    command("trace", "trace", project, f"--text={prompt}")
    command("trace --show", "trace", project, f"--text={prompt}", "--show=wte.weight")
    command("explain", "explain", project, f"--prompt={prompt}")
    command("export", "export", project, f"{name}.gguf")
    command("new --from", "new", faq, "--data", f"{faq}.csv", "--from", project, SHORT_RUN[0])
    harness.mingpt("train", f"projects/{faq}")
    command("eval --answers", "eval", f"projects/{faq}", "--answers")
    command("sweep, 2 runs", "sweep", project, "seed=1,2")

    many = harness.scratch / f"many{scale}"
    for number in range(RUNS * scale):
        _copy_run(harness.scratch / "runs" / name / "2", many / str(number), number)
    command("runs", "runs", many)
    command("runs --plot", "runs", many, "--plot=curves.svg")
    twins = harness.python("ours", TWINS, project, f"projects/{faq}", f"{name}.txt", scale)[1]
    return seconds | json.loads(twins)


def _copy_run(run: Path, target: Path, number: int) -> None:
    """Each three copies are the seeds of another learning rate."""
    shutil.copytree(run, target, copy_function=os.link)
    config = (run / "config.yaml").read_text("utf-8").replace("seed: 1\n", f"seed: {number % 3}\n")
    (target / "config.yaml").unlink()
    config = config.replace("learning_rate: 0.", f"learning_rate: 0.0{number // 3}")
    (target / "config.yaml").write_text(config, "utf-8")


def time_inspection(harness: Harness) -> None:
    """GPT-2, beside `transformers` with hooks."""
    theirs, ours = (json.loads(harness.python("ours", TWINS, who)[1]) for who in ("peer", "ours"))
    for work, seconds in ours.items():
        peer = f"{theirs[work]:.2f} s, {theirs[work] / seconds:.2f}x" if work in theirs else ""
        show(work, f"{seconds:.2f} s", peer)
