"""The docs' commands and Python snippets, run in order at a tiny size, and their links."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, prose, public_dataset, some_names, write
from helpers import their_gpt2
from their_models import their_model
from werkzeug.serving import BaseWSGIServer

from mingpt.config import parser
from mingpt.data import BPETokenizer

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("projects/*/*.md")])
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
SHRINK = ["max_iters=2", "batch_size=2", "eval_tokens=64", "compile=false", "device=cpu"]


def as_mingpt_words(line):
    """What a line asks of mingpt, also through make or torchrun, or None if it is another tool."""
    words = shlex.split(line, comments=True) or [""]
    if words[0] == "make" and words[1] in ("train", "resume", "sample"):
        given = dict(word.split("=", 1) for word in words[2:])
        prompt = ["--prompt", given.pop("PROMPT")] if "PROMPT" in given else []
        extra = shlex.split(given.pop("ARGS", ""))
        return [words[1], *given.values(), *prompt, *extra]
    return words[words.index("mingpt") + 1 :] if words[0] in ("mingpt", "torchrun") else None


def assert_is_printed(block, printed):
    """Each line must be one of the output's, up to spacing, timings and another CPU's rounding."""

    def parsed(line):
        line = re.sub(r"(?<=B) +\d+\.\d\d\b", "", line)  # the milliseconds, after the memory
        parts = re.split(r"(\d+\.\d+)", "".join(f"{word} " for word in line.split()))
        return parts[::2], [float(number) for number in parts[1::2]]

    lines = [parsed(line) for line in printed.splitlines()]
    for line in filter(str.strip, block.splitlines()):
        words, numbers = parsed(line)
        assert (words, pytest.approx(numbers, rel=0.01, abs=0.002)) in lines, line


@pytest.fixture
def reader(monkeypatch):
    """A checkout with the files that the docs imagine, where every run takes two steps."""
    public_dataset("tinyshakespeare")
    for folder in ("configs", "projects"):
        shutil.copytree(ROOT / folder, folder)
    for name in ("my.txt", "other.txt", "fineweb-edu/part.txt"):
        write(name, prose(12_000))
    write("pets.txt", "\n".join(some_names()))
    write("faq.csv", "question,answer\nWho?,The king.\nWhy?,To sleep.\n")
    tokenizer = BPETokenizer.learn([prose(), " Mary John" * 100], 400)
    # A folder of that name comes before the hub.
    their_gpt2("gpt2", tokenizer=tokenizer, n_positions=256, n_layer=10, n_head=12, n_embd=24)
    monkeypatch.setattr(BaseWSGIServer, "serve_forever", lambda server: None)
    their_model("HuggingFaceTB/SmolLM2-135M-Instruct", "llama")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Who?\n"))
    monkeypatch.setattr(BPETokenizer, "gpt2", lambda: tokenizer)

    def shrunk(overrides, read=parser.read_overrides):
        tiny = [f"trainer.{setting}" for setting in SHRINK] + ["sample.max_new_tokens=4"]
        big_data = ["data.source=fineweb-edu", "model.size=gpt-nano", "model.block_size=16"]
        overrides = [word for word in overrides if not word.startswith("trainer.minutes=")]
        return read([*overrides, *tiny, *(big_data if "fineweb" in str(overrides) else [])])

    monkeypatch.setattr(parser, "read_overrides", shrunk)


@pytest.mark.slow
@every_page
def test_commands_and_snippets_run(page, command, reader):
    names, printed = {}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if file := re.match(r"# (\S+\.(py|yaml))\n", block):
            write(file[1], block)
        elif language == "python":
            exec(block, names)
        elif language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                if words := as_mingpt_words(line):
                    result = command(*words)
                    assert result.code == 0, f"{line}\n{result.out}{result.err}"
                    printed += result.out + result.err
        else:
            assert language == "text", "a YAML block starts with a comment that names its file"
            # These two show what a model prints after a whole run. The tour has a test of its own.
            if page not in (ROOT / "README.md", ROOT / "docs/tour.md"):
                assert_is_printed(block, printed)


@pytest.mark.slow
def test_the_tour_shows_what_its_commands_print(command, capsys):
    public_dataset("names")
    printed, shown = "", []
    tour = (ROOT / "docs/tour.md").read_text("utf-8")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", tour, re.DOTALL):
        if language == "sh":
            for words in map(as_mingpt_words, block.splitlines()):
                device = "trainer.device=cpu" if words[0] == "train" else "--device=cpu"
                printed += command(*words, device).out
        elif language == "python":
            exec(block, {})
            printed += capsys.readouterr().out
        else:
            shown.append(block)
    assert len(shown) == 10
    assert_is_printed("".join(shown), printed)


@every_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix" or not shutil.which("make"), reason="needs make")
def test_make_hands_on_paths_and_prompts_as_they_are():
    prompt = 'the $HOME `id` $(shell touch oops) "it\'s";'
    write("my text.txt", prose() + prompt)
    write("my $config.yaml", "extends: tiny.yaml\ndata: {source: my text.txt}")
    make = ["make", "-sf", ROOT / "Makefile", f"BIN={Path(sys.executable).parent}", "READY="]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "ARGS"))}
    for words in (["train", "CONFIG=my $config.yaml", "name=it's"], ["sample", f"PROMPT={prompt}"]):
        done = subprocess.run([*make, *words], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(prompt) and not Path("oops").exists()
    assert os.listdir("runs") == ["it's"]
