"""What `new --minutes` buys, beside release 0.1.0's `new` and beside nanochat."""

import json
import os
from pathlib import Path
from statistics import median

from scripts.bench.harness import WORKER, Harness, show

MAX_HELD_OUT = 200_000  # characters


class Dial:
    """Every contender gets the first 90% of a text, and is scored on what follows."""

    def __init__(self, harness: Harness, corpus: Path, minutes: float, seeds: int) -> None:
        self.harness, self.minutes, self.seeds = harness, minutes, range(1, seeds + 1)
        self.name, text = corpus.stem, corpus.read_text("utf-8")
        cut = int(0.9 * len(text))
        known = set(text[:cut])  # a character model can be scored on nothing else
        self.train, self.held_out = (harness.scratch / f"{self.name}.{n}.txt" for n in "ab")
        self.train.write_text(text[:cut], "utf-8")
        held_out = "".join(c for c in text[cut : cut + MAX_HELD_OUT] if c in known)
        self.held_out.write_text(held_out, "utf-8")
        self.project = f"{self.name}-{minutes}"

    def _runs(self, who: str, label: str, *overrides: str) -> None:
        times, scores = [], []
        for seed in self.seeds:
            self.harness.clear_cache()
            words = ["train", f"projects/{self.project}", f"seed={seed}", *overrides]
            seconds, result = self.harness.mingpt(*words, who=who)
            files = {"path": self.harness.folder_of(who) / result["run"], "held_out": self.held_out}
            score = self.harness.measure("score", "ours", **files, corpus="", is_list=False)
            times.append(seconds)
            scores.append(score["bits_per_byte"])
        show(f"{self.name}: {label}", f"{median(scores):.3f} bpb in {median(times):.0f} s")

    def ours(self) -> None:
        self.harness.mingpt("new", self.project, "--data", self.train, "--minutes", self.minutes)
        self._runs("ours", f"`new --minutes {self.minutes}`")

    def release(self, multiple: float) -> None:
        """Its own config, with the number of steps that takes `multiple` times as long."""
        harness, project = self.harness, f"projects/{self.project}"
        if not (harness.folder_of("release") / project).exists():
            harness.mingpt("new", self.project, "--data", self.train, who="release")
        harness.clear_cache()
        fixed = harness.mingpt("train", project, "trainer.max_iters=1", who="release")[0]
        harness.clear_cache()
        longer = harness.mingpt("train", project, "trainer.max_iters=101", who="release")[0]
        steps = int((multiple * 60 * self.minutes - fixed) * 100 / (longer - fixed))
        self._runs("release", f"0.1.0's `new`, for {multiple} M", f"trainer.max_iters={steps}")

    def nanochat(self, multiple: float, depth: int, rate_scale: float) -> None:
        job = {"config": self.harness.scratch / "projects" / self.project, "depth": depth}
        job |= {"held_out": self.held_out, "rate_scale": rate_scale}
        job["seconds"] = multiple * 60 * self.minutes
        self.harness.clear_cache()
        worker = WORKER.with_name("nanochat_worker.py")
        output = self.harness.python("nanochat", worker, json.dumps(job, default=os.fspath))[1]
        score = json.loads(output.splitlines()[-1])["bits_per_byte"]
        label = f"nanochat of depth {depth} at {rate_scale} times its rates, for {multiple} M"
        show(f"{self.name}: {label}", f"{score:.3f} bpb in {job['seconds']:.0f} s")
