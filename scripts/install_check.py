"""Install a built wheel, and then a git URL, into a new environment, and use each from elsewhere.

The environment gets no development extra, so an undeclared dependency fails here too.
"""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
SHORT = ["trainer.max_iters=10", "sample.max_new_tokens=20"]


def check(scratch: Path) -> None:
    programs = scratch / "venv" / ("Scripts" if os.name == "nt" else "bin")
    environment = os.environ | {"MINGPT_CACHE_DIR": str(scratch / "cache")}

    def run(*words: str | Path) -> None:
        done = subprocess.run(words, cwd=scratch, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{words} failed:\n{done.stdout}{done.stderr}")

    pip = (programs / "python", "-m", "pip")
    run(sys.executable, "-m", "venv", "venv")
    run(*pip, "wheel", "--no-deps", ROOT)
    torch = f"torch=={version('torch').partition('+')[0]}"
    # Without the public data at hand, the shipped config learns the built-in text.
    data = [] if "MINGPT_DATA_DIR" in os.environ else ["data.source=python-reference"]
    for source in (next(scratch.glob("*.whl")).name, f"git+{ROOT.as_uri()}"):
        run(*pip, "install", torch, source)
        run(programs / "mingpt", "train", *SHORT, "trainer.inspect_interval=10")
        run(programs / "mingpt", "train", "shakespeare_char", *SHORT, *data)
        run(programs / "mingpt", "sample", "--prompt", "ROMEO:")
        run(programs / "mingpt", "explain", "--prompt", "ROMEO:")
        # With the newest libraries that we allow, which the development extra may hold back.
        run(programs / "mingpt", "train", "shakespeare_bpe", *SHORT, *data, "model.arch=llama")
        run(programs / "mingpt", "export", "runs/shakespeare_bpe", "model.gguf")
        run(programs / "mingpt", "sample", "model.gguf")
        (scratch / "model.gguf").unlink()
        run(programs / "mingpt", "runs", "--plot", "curves.png")
        run(*pip, "uninstall", "--yes", "mingpt")
        print(f"{source}: the commands work", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check(Path(folder))
