"""Running contenders as whole processes, in a scratch folder that starts with an empty cache."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORKER = Path(__file__).absolute().with_name("worker.py")
GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024, "vocab_size": 50257}


@dataclass
class Harness:
    scratch: Path
    checkouts: dict[str, Path | None]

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

    def python(self, who: str, *words: object) -> tuple[float, str]:
        """The seconds from start to exit, and stdout."""
        folder = self.folder_of(who)
        environment = os.environ | {"MINGPT_CACHE_DIR": str(self.scratch / "cache")}
        if data := os.environ.get("MINGPT_DATA_DIR"):
            environment["MINGPT_DATA_DIR"] = os.path.abspath(data)
        command = [sys.executable, *map(str, words)]
        started = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
        return time.perf_counter() - started, done.stdout

    def mingpt(self, *words: object) -> tuple[float, Any]:
        seconds, output = self.python("ours", "-m", "mingpt", *words, "--json")
        return seconds, json.loads(output)

    def measure(self, job: str, who: str, **arguments: Any) -> dict[str, float]:
        content = json.dumps({"who": who, **arguments}, default=str)
        return json.loads(self.python(who, WORKER, job, content)[1].splitlines()[-1])

    def give_nanogpt(self, corpus: Path) -> None:
        shutil.copyfile(corpus, self.folder_of("nanogpt") / "data/shakespeare_char/input.txt")
        self.python("nanogpt", "data/shakespeare_char/prepare.py")
