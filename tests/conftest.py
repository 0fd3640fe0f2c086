import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from tensorboard.summary.writer import event_file_writer

import mingpt
from mingpt import cli
from mingpt.config import Config, ModelConfig
from mingpt.data import CharTokenizer
from mingpt.data.download import DATASETS
from mingpt.model import GPT

ROOT = Path(__file__).parent.parent
ARCHS = ["gpt2", "microgpt", "llama", "hybrid", "modern"]
TINY = """\
data: {source: text.txt}
model: {n_layer: 2, n_head: 2, n_embd: 16, block_size: 16}
optimizer: {warmup_iters: 5}
trainer: {max_iters: 20, batch_size: 4, eval_interval: 10, log_interval: 5, device: cpu}
sample: {max_new_tokens: 8}
"""

# Two workers share the machine, and each starts processes of its own.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if "MINGPT_DATA_DIR" in os.environ:
    os.environ["MINGPT_DATA_DIR"] = os.path.abspath(os.environ["MINGPT_DATA_DIR"])
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# TensorBoard orders the files of one second by this count, as text, so "10" would come before "9".
event_file_writer._global_uid._value = 10**6


def prose(words=1500, seed=0):
    vocabulary = [
        "the",
        "king",
        "queen",
        "speaks",
        "to",
        "a",
        "fool,",
        "and",
        "sleeps.\n",
        "ROMEO:",
    ]
    return " ".join(random.Random(seed).choices(vocabulary, k=words))


def some_names(count=300):
    generator = random.Random(0)
    syllables = ["al", "em", "ma", "chris", "to", "pher", "li", "na", "jo"]
    return ["".join(generator.choices(syllables, k=generator.randint(1, 4))) for _ in range(count)]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_project(folder):
    write(folder / "text.txt", prose())
    write(folder / "names.txt", "\n".join(some_names()) + "\n")
    write(folder / "tiny.yaml", TINY)
    write(folder / "list.yaml", "extends: tiny.yaml\ndata: {source: names.txt, format: lines}\n")


def randomise(model):
    """Layers that start at zero would hide a broken mask or cache."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3, generator=generator)
    return model


def random_gpt(arch="gpt2", **fields):
    shape = {"n_layer": 2, "n_head": 4, "n_embd": 32, "block_size": 16, "vocab_size": 20}
    return randomise(GPT(ModelConfig(arch=arch, **shape | fields))).eval()


def random_lm(arch="gpt2", **fields):
    tokenizer = CharTokenizer(prose())
    model = random_gpt(arch, vocab_size=tokenizer.vocab_size, **fields)
    return mingpt.LanguageModel(model, tokenizer, Config())


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def spawn(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "mingpt", *words], **pipes | options)


def public_dataset(name):
    path = Path(os.environ.get("MINGPT_DATA_DIR", "nowhere"), DATASETS[name].name)
    if not path.exists():
        pytest.skip(f"needs {path.name} in MINGPT_DATA_DIR")
    return path


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MINGPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Each test works in a folder of its own, with a text, a list and a tiny config for each."""
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, private_cache):
    """A run that tests only read."""
    folder = tmp_path_factory.mktemp("trained")
    write_project(folder)
    return mingpt.train(folder / "tiny.yaml", [f"out_dir={folder / 'run'}", "trainer.max_iters=60"])


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *parts):
        assert self.code == 2, self.err
        assert [part for part in parts if part not in self.err] == [], self.err


@pytest.fixture
def command(capsys, monkeypatch):
    """The real entry point, in this process. An error that would be a traceback fails the test."""

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mingpt", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run
