"""Time mingpt and its peers in turn, score all with one evaluator, and print the ratios."""

import argparse
import platform
import random
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch

from mingpt.data.download import DATASETS, fetch
from mingpt.hardware import processor
from scripts.bench.commands import time_commands, time_inspection
from scripts.bench.dial import Dial
from scripts.bench.harness import GPT2, Harness, show

NANOGPT_CPU_RECIPE = """config/train_shakespeare_char.py --device=cpu --compile=False
--eval_iters=20 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128
--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"""
MAKEMORE_STEPS = 4001  # it saves at multiples of 500
NANOCHAT_TRIES = [(1, 0.5), (2, 0.5), (2, 0.15), (3, 0.5)]  # its depth, and a factor on its rates
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
GPT_MINI = {"n_layer": 6, "n_head": 6, "n_embd": 192, "block_size": 128, "vocab_size": 65}
ROWS = (
    "fast",
    "char",
    "best",
    "names",
    "busy",
    "steps",
    "decoding",
    "smollm",
    "prepare",
    "start",
    "inspection",
)
TEXT_ROWS = ("dial", "nanochat", "commands")  # these need texts of your own


class Bench:
    def __init__(self, harness: Harness, corpus: Path | None, seeds: int) -> None:
        self.harness, self.seeds = harness, seeds
        self.corpus = corpus.absolute() if corpus else fetch(DATASETS["tinyshakespeare"])
        text = self.corpus.read_text("utf-8")
        self.held_out = self._write("held_out.txt", text[int(0.9 * len(text)) :])

    def _write(self, name: str, text: str) -> Path:
        (self.harness.scratch / name).write_text(text, "utf-8")
        return self.harness.scratch / name

    def _loss(self, who: str, model: object, corpus: Path, held_out: Path) -> float:
        """Bits per byte for a text, and nats per character for a list, as each is published."""
        files, is_list = (
            {"path": model, "corpus": corpus, "held_out": held_out},
            held_out != self.held_out,
        )
        result = self.harness.measure("score", who, **files, is_list=is_list)
        return result["loss" if is_list else "bits_per_byte"]

    @cached_property
    def n(self) -> float:
        """N, the whole-process time of the CPU recipe in nanoGPT's README."""
        self.harness.give_nanogpt(self.corpus)
        seconds = self.harness.python("nanogpt", "train.py", *NANOGPT_CPU_RECIPE.split())[0]
        loss = self._loss("nanogpt", "out-shakespeare-char/ckpt.pt", self.corpus, self.held_out)
        show("nanoGPT's CPU recipe", f"{loss:.4f} in {seconds:.1f} s", "1 N")
        return seconds

    def _train(self, name: str, *overrides: str, held_out: Path | None = None) -> None:
        n, times, losses = self.n, [], []
        data = [] if held_out else [f"data.source={self.corpus}"]
        for seed in range(1, self.seeds + 1):
            self.harness.clear_cache()
            seconds, result = self.harness.mingpt("train", name, *data, *overrides, f"seed={seed}")
            times.append(seconds)
            losses.append(self._loss("ours", result["run"], self.corpus, held_out or self.held_out))
        seconds, label = median(times), " ".join([name, *(() if held_out else overrides)])
        figure = f"{median(losses):.4f} ({min(losses):.4f} to {max(losses):.4f}) in {seconds:.1f} s"
        show(
            f"`{label}`",
            figure,
            f"N/{n / seconds:.1f}" if 2 * seconds < n else f"{seconds / n:.2f} N",
        )

    def fast(self) -> None:
        self._train("shakespeare_fast")

    def char(self) -> None:
        self._train("shakespeare_char")

    def best(self) -> None:
        self._train("shakespeare_best")

    def names(self) -> None:
        """On makemore's own split, in which some held-out names also stand in training."""
        path = fetch(DATASETS["names"])
        names = path.read_text("utf-8").split()
        order = torch.randperm(len(names), generator=torch.Generator().manual_seed(3407)).tolist()
        train = self._write("names_train.txt", "\n".join(names[i] for i in order[:-1000]))
        val = self._write("names_val.txt", "\n".join(names[i] for i in order[-1000:]))
        self._train("names", f"data.source={train}", f"data.val_source={val}", held_out=val)
        words = ["makemore.py", "-i", path, "-o", "out", "--max-steps", MAKEMORE_STEPS]
        seconds = self.harness.python("makemore", *words)[0]
        figure = f"{self._loss('makemore', 'out/model.pt', path, val):.4f} in {seconds:.1f} s"
        show("makemore, 4,000 steps", figure, f"{seconds / self.n:.2f} N")

    def busy(self) -> None:
        """Training beside one process that never rests, against a quiet machine."""
        words = ["train", "shakespeare_char", f"data.source={self.corpus}", "trainer.max_iters=400"]
        for who in ("release", "ours") if self.harness.checkouts["release"] else ("ours",):
            quiet = median(self.harness.mingpt(*words, who=who)[0] for _ in range(self.seeds))
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                try:
                    busy = self.harness.mingpt(*words, who=who)[0]
                finally:
                    neighbour.kill()
            figure = f"{quiet:.1f} s quiet, {busy:.1f} s busy"
            show(f"400 steps of `shakespeare_char`: {who}", figure, f"{busy / quiet:.2f}x")

    def steps(self) -> None:
        float32, lora = "trainer.precision=float32", ["model.init_from=gpt2", "model.lora.rank=8"]
        both = {"float32": [float32], "default precision": []}
        with_lora = both | {f"LoRA, {name}": [*words, *lora] for name, words in both.items()}
        untied = {name: [*words, "model.tie_head=false"] for name, words in both.items()}
        self._steps(
            "gpt-mini", GPT_MINI | {"dropout": 0.1}, [64, 128], ["nanogpt", "mingpt"], untied
        )
        self._steps("GPT-2", GPT2 | {"dropout": 0.0}, [4, 256], ["nanogpt"], with_lora)

    def _steps(
        self,
        model: str,
        shape: dict[str, Any],
        batch: list[int],
        peers: list[str],
        variants: dict[str, list[str]],
    ) -> None:
        contenders: list[tuple[str, str, list[str]]] = [
            (who, f"{who} checkout", []) for who in peers
        ]
        contenders += [("ours", f"ours, {name}", words) for name, words in variants.items()]
        baseline = 0.0
        for who, label, words in contenders:
            job = {"shape": shape, "batch": batch, "repeats": 5, "overrides": words}
            result = self.harness.measure("step", who, **job)
            baseline = baseline or result["seconds"]
            figure = f"{result['seconds']:.2f} s, {result['memory'] / 1e9:.1f} GB"
            work = f"a step of {model} at {batch[0]}x{batch[1]}: {label}"
            show(work, figure, f"{baseline / result['seconds']:.2f}x")

    def _decoding(self, name: str) -> None:
        measure = self.harness.measure
        for rows in (1, 8):
            work = f"{name.partition('/')[2]} decoding, batch {rows}"
            theirs = measure("decode", "transformers", name=name, rows=rows)["tokens_per_second"]
            show(f"{work}: transformers", f"{theirs:.0f} tokens/s", "1x")
            for precision in ("float32", "float16", "int8"):
                result = measure("decode", "ours", name=name, rows=rows, precision=precision)
                ours, memory = result["tokens_per_second"], result["memory"] / 1e9
                figure = f"{ours:.0f} tokens/s, {memory:.2f} GB"
                show(f"{work}: ours, {precision}", figure, f"{ours / theirs:.2f}x")
        passage = self._write("passage.txt", self.held_out.read_text("utf-8")[:20_000])
        for precision in ("float32", "float16", "int8"):
            words = ["--data", passage, "--block-size=256", f"--precision={precision}"]
            loss = self.harness.mingpt("eval", name, *words)[1]["loss"]
            show(f"its loss on 20,000 held-out characters, {precision}", f"{loss:.4f}")

    def smollm(self) -> None:
        for is_chat in (False, True):
            work = f"a LoRA step of SmolLM2-135M at 4x256, on {'chats' if is_chat else 'text'}"
            job = {"name": SMOLLM, "is_chat": is_chat}
            results = {w: self.harness.measure("lora_step", w, **job) for w in ("peft", "ours")}
            for who, result in results.items():
                figure = f"{result['seconds']:.2f} s, {result['memory'] / 1e9:.1f} GB"
                ratio = results["peft"]["seconds"] / result["seconds"]
                show(f"{work}: {who}", figure, f"{ratio:.2f}x")
        self._decoding(SMOLLM)

    def decoding(self) -> None:
        self._decoding("openai-community/gpt2")
        measure = self.harness.measure
        theirs, ours = (
            measure("write_far", who, shape=GPT_MINI)["seconds"] for who in ("nanogpt", "ours")
        )
        figure = f"{ours:.2f} s, and nanoGPT {theirs:.2f} s"
        show("1,000 characters from gpt-mini", figure, f"{theirs / ours:.1f}x")

    def prepare(self) -> None:
        lines = self.corpus.read_text("utf-8").splitlines(keepends=True)
        small, large = (self.harness.scratch / name for name in ("100MB.txt", "1GB.txt"))
        for path, size in ((small, 10**8), (large, 10**9)):
            with path.open("w", encoding="utf-8") as file:
                while file.tell() < size:
                    file.write("".join(random.choices(lines, k=10_000)))
        bare = self.harness.measure("tokenise", "tiktoken", path=large)["seconds"]
        show("bare tiktoken on 1 GB", f"{bare:.1f} s", "1x")
        for tokenizer in ("gpt2", "char"):
            few, many = (
                self.harness.measure("tokenise", "ours", path=p, tokenizer=tokenizer)
                for p in (small, large)
            )
            growth = many["memory"] / few["memory"]
            figure = f"{many['seconds']:.1f} s, {growth:.2f}x the memory of 100 MB"
            ratio = f"{bare / many['seconds']:.2f}x" if tokenizer == "gpt2" else ""
            show(f"preparing 1 GB, {tokenizer}", figure, ratio)
        for name, path in {"1 MB": self.corpus, "1 GB": large}.items():
            words = ["train", "shakespeare_fast", f"data.source={path}", "trainer.max_iters=1e6"]
            command = ["-m", "mingpt", *words]
            times = [
                self.harness.watch("ours", command, lambda line: " 0/" in line) for _ in range(3)
            ]
            show(f"from `train` to step 0 on {name}, prepared", f"{median(times):.2f} s")

    def inspection(self) -> None:
        time_inspection(self.harness)

    def start(self) -> None:
        for words in ("--help", "runs"):
            times = [self.harness.python("ours", "-m", "mingpt", words)[0] for _ in range(5)]
            show(f"`mingpt {words}`", f"{median(times):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers = {"nanogpt": "nanoGPT", "mingpt": "minGPT", "makemore": "makemore"}
    peers |= {"nanochat": "nanochat", "release": "mingpt 0.1.0"}
    for option, name in peers.items():
        parser.add_argument(f"--{option}", type=Path, help=f"a checkout of {name}")
    parser.add_argument("--only", nargs="+", choices=ROWS + TEXT_ROWS, default=ROWS)
    parser.add_argument("--level", action="store_true", help="train in float32, on AVX2")
    parser.add_argument(
        "--texts", nargs="+", type=Path, default=[], help="for dial, nanochat and commands"
    )
    parser.add_argument("--minutes", type=float, default=0.5, help="M, for dial and nanochat")
    parser.add_argument("--corpus", type=Path, help="another text than Tiny Shakespeare")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    name = processor.CPU.get("cpu_name", platform.processor())
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| work | figure | against the peer |\n| --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {option: getattr(options, option) for option in peers}
        harness = Harness(Path(scratch), checkouts, options.level)
        bench = Bench(harness, options.corpus, options.seeds)
        for row in (row for row in options.only if row in ROWS):
            getattr(bench, row)()
        for text in options.texts:
            if "commands" in options.only:
                time_commands(harness, text)
            dial = Dial(harness, text, options.minutes, options.seeds)
            if {"dial", "nanochat"} & {*options.only}:
                dial.ours()
            if "dial" in options.only:
                dial.release(multiple=2)
            if "nanochat" in options.only:
                for depth, rate_scale in NANOCHAT_TRIES:
                    dial.nanochat(1.5, depth, rate_scale)


main()
