"""The worked examples and users' own classes."""

import random
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, public_dataset, write
from torch.testing import assert_close

import mingpt
from mingpt.config import load_config
from mingpt.model import GPT
from mingpt.trainer import Trainer
from projects.microgpt import microgpt

OWN_MODEL = """
from pathlib import Path
from torch import nn
from torch.nn import functional as F

Path(__file__).with_name("imported").touch()

class Bigram(nn.Module):
    def __init__(self, config, width):
        super().__init__()
        self.table = nn.Embedding(config.vocab_size, width)
        self.head = nn.Linear(width, config.vocab_size)

    def forward(self, x, y=None):
        logits = self.head(self.table(x))
        return logits, None if y is None else F.cross_entropy(logits.mT, y, ignore_index=-1)
"""


def test_microgpt_equals_the_tensor_model():
    scalars, ids = microgpt.GPT(27, random.Random(0)), [26, 4, 12, 12, 0, 26]

    def as_tensors(field):
        return {
            f"{name}.weight": torch.tensor([[getattr(w, field) for w in row] for row in matrix])
            for name, matrix in scalars.weights.items()
        }

    config = load_config("names_microgpt", ["model.vocab_size=27", "trainer.device=cpu"])
    tensors = GPT(config.model)
    tensors.load_state_dict(as_tensors("number"))
    trainer = Trainer(tensors, [(ids[:-1], ids[1:])], config)
    trainer.train_step()

    loss = scalars.loss(ids)
    loss.backward()
    assert len(scalars.parameters) == 4192
    assert loss.number == pytest.approx(trainer.loss.item(), abs=1e-5)
    grads = {name: parameter.grad for name, parameter in tensors.named_parameters()}
    assert_close(as_tensors("grad"), grads, atol=1e-5, rtol=0)
    microgpt.Adam(scalars.parameters).step(rate=0.01)
    assert_close(as_tensors("number"), dict(tensors.state_dict()), atol=1e-5, rtol=0)


def test_microgpt_has_no_recursion_limit():
    start = value = microgpt.Value(1.0)
    for _ in range(50_000):
        value = value + start
    value.backward()
    assert start.grad == 50_001


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, prompt, answer",
    [
        ("adder", "58+67", "125"),
        ("sort", "3 9 0 3 7 1", " 0 1 3 3 7 9"),
        ("dates", "4 May 1987", "1987-05-04"),
    ],
)
def test_projects_learn_their_tasks(name, prompt, answer):
    run = mingpt.train(ROOT / "projects" / name)
    assert mingpt.load(run).generate(prompt) == answer
    assert name == "dates" or run.metrics()[-1]["accuracy"] >= 0.99


@pytest.mark.slow
def test_a_run_with_its_own_dataset_and_callback_resumes_and_samples(command):
    shutil.copytree(ROOT / "projects/sort", "my project")
    run = mingpt.train("my project", ["trainer.max_iters=3"])
    assert "best_accuracy" in mingpt.resume(run, ["trainer.max_iters=6"]).metrics()[-1]
    command("resume", run, "data.dataset.args.values=9", "trainer.max_iters=9").refused("tokenizer")
    command("train", "my project", "model.block_size=5").refused("block_size (5)", "[11]")
    command("eval", run).refused("--config")
    assert command("eval", run, "--config", run, "--json").json()["tokens"] == 6000
    shutil.rmtree("my project")
    assert len(command("sample", run, "--json").json()[0]["ids"]) == 6


def test_a_model_class_runs_only_when_a_config_names_it(command):
    write("own.py", OWN_MODEL)
    write(
        "own.yaml", "extends: tiny.yaml\nmodel: {class: {path: 'own.py:Bigram', args: {width: 4}}}"
    )
    run = mingpt.train("own.yaml")
    assert mingpt.resume(run, ["trainer.max_iters=25"]).summary()["step"] == 25
    Path("imported").unlink()
    write("own.py", OWN_MODEL + "# edited, so that it would be imported anew\n")
    command("sample", run).refused("Bigram", "--config")
    assert not Path("imported").exists()
    for words in (["sample"], ["trace"], ["explain", "--prompt=the"], ["eval"]):
        assert command(words[0], run, *words[1:], "--config", "own.yaml").code == 0
    assert "skip  cached" in command("check", "own.yaml").out
    command("train", "own.yaml", "model.class.args.depth=1").refused("depth")
    command("train", "own.yaml", "model.class.path=own.py:Bigrm").refused("Did you mean 'Bigram'?")


def test_the_chat_projects_table_is_what_its_script_writes():
    shutil.copy(ROOT / "projects/chat/make_faq.py", ".")
    runpy.run_path("make_faq.py")
    assert Path("faq.csv").read_bytes() == (ROOT / "projects/chat/faq.csv").read_bytes()


@pytest.mark.parametrize("rung", ["bigram", "mlp", "rnn"])
def test_the_commands_work_on_each_rung_of_the_ladder(rung, command):
    config, keys = (
        ROOT / f"projects/ladder/{rung}.yaml",
        ["data.source=names.txt", "model.n_embd=10"],
    )
    assert command("check", config, *keys).code == 0
    run = mingpt.train(config, [*keys, "trainer.max_iters=5", "trainer.batch_size=4"])
    model = [run, "--config", run]
    assert len(command("sample", *model, "--json").json()) == 10
    loss = command("eval", *model, "--json").json()["loss"]
    assert loss == pytest.approx(run.summary()["best_val_loss"])
    rows = command("trace", *model, "--text=emma", "--json").json()
    assert sum(row["parameters"] for row in rows) == run.summary()["parameters"]
    trace = mingpt.load(run, config=run).trace("emma")
    assert trace.names == [row["name"] for row in rows[1 : len(trace) + 1]]
    assert "no attention" in command("explain", *model).err
    command("eval", *model, "--ablate=0.0").refused("no attention")
    command("trace", *model, "--show=h.0.attn.weights").refused("no attention")
    command("export", run, "out").refused("share its run's folder")


def test_one_step_of_a_recurrent_layer_can_be_held_and_changed(command):
    run = mingpt.train(
        ROOT / "projects/ladder/rnn.yaml", ["data.source=names.txt", "trainer.max_iters=2"]
    )
    lm = mingpt.load(run, config=run)
    before = lm.trace("emma")
    with lm.edit({"activation#3": torch.zeros_like}):
        after = lm.trace("emma")
    assert torch.equal(after["activation#2"], before["activation#2"])
    assert after["activation#3"].eq(0).all() and after["from_state#4"].eq(0).all()
    assert "Tanh × 5" in command("trace", run, "--config", run, "--text=emma").out


LSTM = """
from torch import nn
from torch.nn import functional as F

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table, self.lstm = nn.Embedding(config.vocab_size, 8), nn.LSTM(8, 6, batch_first=True)
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, config.vocab_size)

    def forward(self, x, y=None):
        logits = self.head(self.norm(self.lstm(self.table(x))[0].mT).mT)
        return logits, None if y is None else F.cross_entropy(logits.mT, y, ignore_index=-1)
"""


def test_a_model_of_pytorchs_own_layers_is_traced_edited_and_recorded(command):
    write("own.py", LSTM)
    run = mingpt.train("tiny.yaml", ["model.class.path=own.py:Model"])
    rows = command("trace", run, "--config", run, "--text=the", "--values", "--json").json()
    by_name = {row["name"]: row for row in rows}
    assert sum(row["parameters"] for row in rows) == run.summary()["parameters"]
    assert by_name["lstm"]["flops"] == 2 * 3 * 4 * 6 * (8 + 6)
    losses = [entry["loss"] for entry in by_name["logits"]["values"]]
    assert by_name["loss"]["values"] == pytest.approx(sum(losses) / 2)
    assert "FAIL  later tokens" in command("check", run).out  # BatchNorm mixes them in training
    lm = mingpt.history(run, config=run)[0]
    with lm.edit({"lstm": torch.zeros_like}):
        assert lm.logprob("the", " ") == pytest.approx(lm.logprob("a", " "))
    assert lm.trace("the", backward=True).grads["lstm"].shape == (1, 3, 6)


@pytest.mark.slow
def test_the_trained_bigram_reaches_the_loss_of_the_counted_one():
    public_dataset("names")
    counted = runpy.run_path(ROOT / "projects/ladder/counts.py")["loss"]
    trained = mingpt.train(ROOT / "projects/ladder/bigram.yaml").summary()["val_loss"]
    assert trained == pytest.approx(counted, abs=1e-3)


@pytest.mark.slow
def test_copying_needs_the_induction_head_and_no_other_of_its_layer(monkeypatch):
    run = mingpt.train(ROOT / "projects/induction")
    monkeypatch.syspath_prepend(ROOT / "projects/induction")
    monkeypatch.setattr(sys, "argv", ["find_head.py", str(run)])
    found = runpy.run_path(ROOT / "projects/induction/find_head.py")
    lm, head, copying = found["lm"], found["head"], found["copying"]
    assert found["scores"][head] > 0.6 and 100 < found["formed"] < 1000
    for name in ("1.0", "1.1", "1.2", "1.3"):
        with lm.ablate(name):
            assert copying(lm) < 0.1 if name == head else copying(lm) > 0.9
