"""`mingpt trace --show`, and how the tree folds."""

import math

import pytest
import torch
from torch.testing import assert_close

import mingpt
from mingpt.config import load_config
from mingpt.experiment.building import assemble
from mingpt.trainer import Trainer

WEIGHT = "h.1.mlp.c_fc.weight"
KEYS = ["trainer.grad_norm_clip=0.05", "optimizer.learning_rate=0.01"]


def update_of(command, *keys, weight=WEIGHT):
    words = ["trace", "tiny.yaml", *KEYS, *keys, "--step=3", "--show", f"{weight}[2,5]", "--json"]
    update = command(*words).json()["update"]
    return {key: values[0] for key, values in update.items()}


@pytest.mark.parametrize("name, weight", [("adamw", WEIGHT), ("muon", "wpe.weight")])
def test_adamw_can_be_checked_with_a_calculator(command, name, weight):
    u = update_of(command, f"optimizer.name={name}", weight=weight)
    lr, decay = 0.01 * 3 / 5, 0.1 * (weight == WEIGHT)
    g = u["gradient"] * u["clip factor"]
    m = 0.9 * u["first moment before"] + 0.1 * g
    v = 0.95 * u["second moment before"] + 0.05 * g * g
    step = lr * m / (1 - 0.9**3) / (math.sqrt(v / (1 - 0.95**3)) + 1e-8)
    expected = {"first moment": m, "second moment": v, "step": step, "clipped gradient": g}
    expected["weight decay"] = lr * decay * u["weight before"]
    expected["weight after"] = u["weight before"] - step - expected["weight decay"]
    assert {key: u[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert u["clip factor"] < 1 and u["first moment before"]


@pytest.mark.parametrize(
    "key",
    [
        "seed=1",
        "optimizer.name=lion",
        "optimizer.name=muon",
        "optimizer.class.path=torch.optim:RMSprop",
    ],
)
def test_the_update_is_that_of_the_real_run(command, key):
    u = update_of(command, key)
    experiment = assemble(load_config("tiny.yaml", [*KEYS, key, "model.attention=explicit"]))
    trainer = Trainer(experiment.model, experiment.data.train, experiment.config)
    for _ in range(3):
        trainer.train_step()
    weight = trainer.model.get_parameter(WEIGHT)
    assert u["weight after"] == pytest.approx(weight[2, 5].item(), rel=1e-3)
    assert u["clip factor"] == pytest.approx(0.05 / trainer.grad_norm.item(), rel=1e-3)
    change = u["change"] if "change" in u else -u["step"] - u["weight decay"]
    assert u["weight before"] + change == pytest.approx(u["weight after"])


@pytest.mark.slow
def test_every_row_can_be_shown(trained, command):
    words, trace = (
        ["trace", trained, "--text=the"],
        mingpt.load(trained).trace("the", backward=True),
    )
    rows = [row for row in command(*words, "--json").json() if "dtype" in row]
    for row in (row for row in rows if "h.1" not in row["name"] and ".bias" not in row["name"]):
        shown = command(*words, "--show", row["name"], "--json").json()
        assert shown["shape"] == row["shape"]
        if row["name"] in trace.grads and "scores" not in row["name"]:
            picks = torch.meshgrid(*map(torch.tensor, shown["indices"] or [[]]), indexing="ij")
            picks = picks if shown["indices"] else ()
            assert_close(torch.tensor(shown["values"]), trace[row["name"]][picks])
            assert_close(torch.tensor(shown["gradient"]), trace.grads[row["name"]][picks])


def test_a_text_is_traced_without_dropout(command):
    run = mingpt.train("tiny.yaml", ["model.dropout=0.5", "trainer.max_iters=2"])
    shown = command("trace", run, "--text=the", "--show=loss", "--json").json()
    assert shown["values"] == pytest.approx(float(mingpt.load(run).trace("the")["loss"]))


def test_the_axes_are_labelled_and_an_index_chooses(trained, command):
    def show(name):
        return command("trace", trained, "--text=a k", "--show", name)

    lines = [" ".join(line.split()) for line in show("h.0.attn.weights[0,1]").out.splitlines()]
    assert lines[2:5] == ["values, B = 0, H = 1", "query \\ key 0 a 1 ␣ 2 k", "0 a 1 0 0"]
    out = show("h.0.mlp.c_fc[0,-1,60:]").out
    assert "T \\ 4C" in out and "2 k" in out and " 63\n" in out
    assert "24 of 192 numbers" in show("h.0.mlp.c_fc").out
    assert "AdamW at t = 1" in show("lm_head.weight").out  # it is tied, so it has no row
    show("h.0.atn.q").refused("Did you mean 'h.0.attn.q'")
    show("x[0,3]").refused("outside", "[1, 3]")
    show("x[0,0,0]").refused("too long")
    show("x[a]").refused("numbers and ranges")


def test_only_like_blocks_are_folded(command):
    keys = ["model.arch=hybrid", "model.layer_pattern=caac", "model.n_layer=5"]
    lines = command("trace", "tiny.yaml", *keys).out.splitlines()
    blocks = [
        (line.split()[0], line.partition("like ")[2][:3]) for line in lines if line[:2] == "h."
    ]
    assert blocks == [("h.0", ""), ("h.1", ""), ("h.2", "h.1"), ("h.3-4", "h.0")]


def test_the_kernels_of_a_lora_step_are_named(trained, command):
    keys = [f"model.init_from={trained}", "model.lora.rank=2"]
    assert "fused LoRA" in command("trace", "tiny.yaml", *keys, "--json").json()[-1]["note"]
    assert "no gradient" in command("trace", "tiny.yaml", *keys, "--show", "wte.weight").out
