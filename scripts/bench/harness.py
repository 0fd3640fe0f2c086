"""Running contenders as whole processes, in a scratch folder that starts with an empty cache."""

import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORKER = Path(__file__).absolute().with_name("worker.py")
GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024, "vocab_size": 50257}


def show(work: str, figure: str, ratio: str = "") -> None:
    print(f"| {work} | {figure} | {ratio} |", flush=True)


@dataclass
class Harness:
    scratch: Path
    checkouts: dict[str, Path | None]
    is_level: bool = False  # without what only some processors have: bfloat16 and AVX-512

    def clear_cache(self) -> None:
        """A timed run learns its tokenizer and tokenises its text itself."""
        shutil.rmtree(self.scratch / "cache", ignore_errors=True)

    def folder_of(self, who: str) -> Path:
        """A copy of a peer's checkout, which is free to write in."""
        if who not in self.checkouts:
            return self.scratch
        checkout = self.checkouts[who]
        if checkout is None:
            raise SystemExit(f"This row needs --{who} PATH, a checkout. --only chooses rows.")
        if not (self.scratch / who).exists():
            shutil.copytree(
                checkout, self.scratch / who, ignore=shutil.ignore_patterns(".*", "out*")
            )
        return self.scratch / who

    def _place(self, who: str) -> dict[str, Any]:
        environment = os.environ | {"MINGPT_CACHE_DIR": str(self.scratch / "cache")}
        if data := os.environ.get("MINGPT_DATA_DIR"):
            environment["MINGPT_DATA_DIR"] = os.path.abspath(data)
        if self.is_level:
            environment["ONEDNN_MAX_CPU_ISA"] = "AVX2"
        return {"cwd": self.folder_of(who), "env": environment, "text": True}

    def watch(
        self, who: str, words: list[str], is_goal: Callable[[str], bool], limit: float = 110
    ) -> float:
        """The seconds from start to the first line of output that `is_goal`, or else infinity."""
        started = time.perf_counter()
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([sys.executable, "-u", *words], **pipes, **self._place(who)) as job:
            deadline = threading.Timer(limit, job.kill)
            deadline.start()
            is_reached = any(map(is_goal, job.stdout or ()))
            deadline.cancel()
            job.kill()
            return time.perf_counter() - started if is_reached else math.inf

    def python(self, who: str, *words: object) -> tuple[float, str]:
        """The seconds from start to exit, and stdout."""
        command = [sys.executable, *map(str, words)]
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, **self._place(who))
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
        return time.perf_counter() - started, done.stdout

    def mingpt(self, *words: object, who: str = "ours") -> tuple[float, Any]:
        """`python -m` finds the package in the working folder, so `who` can be a checkout."""
        level = ["trainer.precision=float32"] * (self.is_level and words[0] in ("train", "new"))
        seconds, output = self.python(who, "-m", "mingpt", *words, *level, "--json")
        return seconds, json.loads(output)

    def measure(self, job: str, who: str, **arguments: Any) -> dict[str, float]:
        content = json.dumps({"who": who, **arguments}, default=str)
        return json.loads(self.python(who, WORKER, job, content)[1].splitlines()[-1])

    def give_nanogpt(self, corpus: Path) -> None:
        shutil.copyfile(corpus, self.folder_of("nanogpt") / "data/shakespeare_char/input.txt")
        self.python("nanogpt", "data/shakespeare_char/prepare.py")
