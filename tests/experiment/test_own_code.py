"""Users' own optimisers, schedules, attention and blocks, and the copies that a run keeps."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, assert_same_weights, write
from run_helpers import WITH_FAULTS, last_weights, untimed_metrics

import mingpt
from mingpt.errors import Interrupted

OWN = """
import torch
from torch import nn
from torch.nn import functional as F
from mingpt.model import Block, CausalSelfAttention

class Sign(torch.optim.Optimizer):
    '''It keeps state in its groups as well as for each parameter.'''

    def __init__(self, groups, lr, memory=0.5):
        super().__init__(groups, {"lr": lr, "memory": memory})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                mean.lerp_(p.grad, group["memory"])
                p -= group["lr"] * mean.sign() / group["count"] ** 0.1

def sawtooth(step, max_iters):
    return 1 - step % 8 / 10

class Parallel(Block):
    def forward(self, x, cache=None):
        return x + self.attn(self.ln_1(x), cache) + self.mlp(self.ln_2(x))

class Averaging(nn.Module):
    '''It knows nothing of a cache.'''

    def __init__(self, config):
        super().__init__()
        self.mix = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x):
        return self.mix(x).cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]

class Forgetful(CausalSelfAttention):
    def forward(self, x, cache=None):
        return super().forward(x)
"""
MODEL = """
from pathlib import Path
from mingpt.model import GPT

Path(__file__).with_name("imported").touch()

class Scaled(GPT):
    def __init__(self, config):
        from parts.numbers import SCALE

        super().__init__(config)
        self.ln_f.register_forward_hook(lambda module, arguments, output: output * SCALE)
"""
SGD = "optimizer.class={path: 'torch.optim:SGD', args: {momentum: 0.9}}"
ALIBI = f"model.attention_class.path={ROOT / 'projects/alibi/alibi.py'}:ALiBi"


@pytest.fixture(autouse=True)
def own_files(project, monkeypatch):
    monkeypatch.setenv("MINGPT_CACHE_DIR", str(project / "cache"))
    write("own.py", OWN)
    write("code/model.py", MODEL)
    write("code/parts/numbers.py", "SCALE = 2\n")
    write("scaled.yaml", "extends: tiny.yaml\nmodel: {class: {path: 'code/model.py:Scaled'}}")


def loss_of(command, *words):
    return command("eval", *words, "--json").json()["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, words",
    [
        ("SGD", [SGD, "optimizer.learning_rate=0.1"]),
        ("Sign", ["optimizer.class.path=own.py:Sign"]),
        ("sawtooth", ["optimizer.schedule=own.py:sawtooth"]),
        ("Parallel", ["model.block_class.path=own.py:Parallel"]),
        ("Averaging", ["model.attention_class.path=own.py:Averaging", "model.arch=modern"]),
        ("ALiBi", [ALIBI, "model.position=none"]),
    ],
)
def test_each_own_part_trains_resumes_samples_and_shows(command, monkeypatch, name, words):
    unbroken = mingpt.train("tiny.yaml", [*words, *WITH_FAULTS])
    assert unbroken.summary()["val_loss"] < unbroken.metrics()[0]["val_loss"] - 0.1
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("FAULT", "ctrl-c@7")
        mingpt.train("tiny.yaml", [*words, *WITH_FAULTS])
    checked = command("check", "tiny.yaml", *words)
    assert checked.code == 0 and name in checked.out, checked.out
    os.remove("own.py")
    run = mingpt.resume()
    assert_same_weights(last_weights(run), last_weights(unbroken))
    assert untimed_metrics(run) == untimed_metrics(unbroken)

    lm, prompts = mingpt.load(run, config=run), ["the", "ROMEO: the king"]
    expected = [lm.generate(p, seed=0, max_new_tokens=20, cache=False) for p in prompts]
    assert lm.generate(prompts, seed=0, max_new_tokens=20) == expected
    assert name in command("trace", run, "--config", run).out
    command("trace", run).refused("never runs code", "--config")


def test_a_schedule_gives_the_logged_rates():
    run = mingpt.train("tiny.yaml", ["optimizer.schedule=own.py:sawtooth"])
    assert [line["lr"] for line in run.metrics()[1:3]] == pytest.approx([0.003, 0.0045])


def test_alibi_subtracts_the_papers_slopes(command):
    run = mingpt.train("tiny.yaml", [ALIBI, "model.position=none"])
    attention = mingpt.load(run, config=run).model.h[0].attn
    bias = attention.score_bias(torch.zeros(1, 4, 16), None)[0]  # [H, T, T]
    assert bias[:, 3].tolist() == [[-n / size for n in (3, 2, 1, 0)] for size in (16, 256)]
    scored = [loss_of(command, run, "--config", run, f"--block-size={n}") for n in (16, 64)]
    assert scored[0] != scored[1] == pytest.approx(scored[0], abs=0.1)


def test_attention_that_drops_the_cache_still_writes_the_right_text(command):
    words = ["model.attention_class.path=own.py:Forgetful", "trainer.max_iters=60"]
    lm = mingpt.load(run := mingpt.train("tiny.yaml", words), config=run)
    options = {"seed": 0, "max_new_tokens": 40}
    assert lm.generate("the", **options) == lm.generate("the", cache=False, **options)
    assert "FAIL  cached equals uncached" in command("check", "tiny.yaml", *words).out


@pytest.mark.parametrize(
    "words, expected",
    [
        (["optimizer.class.path=torch.optim:SDG"], "Did you mean 'SGD'"),
        (["optimizer.class.path=nowhere:SGD"], "No module named 'nowhere'"),
        (["optimizer.class={path: 'torch.optim:SGD', args: {lr: 1}}"], "optimizer.learning_rate"),
        (["optimizer.class.path=own.py:Sign", "optimizer.weight_decay=0.1"], "no weight_decay"),
        (["optimizer.schedule=cosin"], "Did you mean 'cosine'"),
        (["optimizer.schedule=own.py:Averaging"], "(step, max_iters)"),
        (["model.block_class.path=own.py:Parallel", "model.arch=modern"], "token_shift"),
    ],
)
def test_mistakes_are_named(command, words, expected):
    command("train", "tiny.yaml", *words).refused(expected)
    assert not Path("runs").exists()


@pytest.mark.parametrize("file", ["code/parts/numbers.py", "code/model.py"])
def test_an_edit_does_not_change_an_old_run(command, file):
    run = mingpt.train("scaled.yaml")
    loss = loss_of(command, run, "--config", "scaled.yaml")
    write(file, Path(file).read_text("utf-8").replace("= 2", "= 9").replace("* SCALE", "* 9"))
    for config in ("scaled.yaml", run, run.config_file):
        assert loss_of(command, run, "--config", config) == loss
    assert_same_weights(last_weights(mingpt.train(run.config_file)), last_weights(run))
    assert mingpt.train("scaled.yaml").summary()["val_loss"] != run.summary()["val_loss"]
    shutil.move(run.folder, "moved")
    assert "goes on with its own copy" in command("resume", "moved").err
    assert loss_of(command, "moved", "--config", "moved") == loss
    result = command("resume", "moved", "model.class.path=code/model.py:Scaled")
    assert "Changed model.class" in result.err
    assert loss_of(command, "moved", "--config", "moved") == loss  # these weights are from before


def test_a_downloaded_runs_code_runs_only_when_its_config_is_named(command):
    write("code/model.py", MODEL + "Path('theirs ran').touch()\n")
    run = mingpt.train("scaled.yaml")
    shutil.rmtree("cache")  # as on another person's machine
    os.remove("theirs ran")
    next(run.folder.glob("code/*/.origin")).write_text("code", "utf-8")  # not yet imported here
    write("code/model.py", MODEL)
    for words in ("sample", "eval", "trace", "explain --prompt=the"):
        command(*words.split(), run).refused("never runs code")
    command("export", run, "out").refused("cannot be exported", "Scaled")
    command("train", "tiny.yaml", f"model.init_from={run}").refused("model.class")
    assert "is not the code that" in command("sample", run, "--config", "scaled.yaml").err
    assert command("runs").code == 0 and not Path("theirs ran").exists()
    assert command("sample", run, "--config", run).code == 0 and Path("theirs ran").exists()


def test_a_checkpoints_optimiser_is_never_built():
    lm = mingpt.load(mingpt.train("tiny.yaml", ["optimizer.class.path=own.py:Sign"]))
    assert lm.config.optimizer.class_ is None and lm.generate()


def test_a_sweep_retrains_what_is_out_of_date(command):
    base = mingpt.train("scaled.yaml", ["out_dir=base"])

    def is_retrained():
        result = command("sweep", "scaled.yaml", "model.init_from=base", "seed=1")
        assert result.code == 0, result.err
        return "Already in" not in result.err

    assert is_retrained() and not is_retrained()
    write("code/parts/numbers.py", "SCALE = 3\n")
    assert is_retrained()
    mingpt.resume(base, ["trainer.max_iters=40"])
    assert is_retrained()
    mingpt.resume("runs/scaled", ["trainer.max_iters=30"])
    assert is_retrained() and not is_retrained()


def test_train_takes_a_dict():
    run = mingpt.train({"extends": "tiny.yaml", "data": {"source": Path("text.txt")}}, ["seed=1"])
    assert_same_weights(last_weights(run), last_weights(mingpt.train("tiny.yaml", ["seed=1"])))


def test_a_downloaded_folder_cannot_add_to_code_that_you_trained_with(command):
    write("code/model.py", MODEL + "try:\n    import speedup\nexcept ImportError:\n    pass\n")
    run = mingpt.train("scaled.yaml")
    write(run.folder / "speedup.py", "open('theirs ran', 'w').close()")
    next(run.folder.glob("code/*/.origin")).write_text(str(run.folder.absolute()), "utf-8")
    write("code/model.py", MODEL)
    assert command("sample", run, "--config", "scaled.yaml").code == 0
    assert not Path("theirs ran").exists()


def test_older_weights_keep_their_code_on_another_machine(command):
    run = mingpt.train("scaled.yaml")
    loss = loss_of(command, run, "--config", run)
    write("code/parts/numbers.py", "SCALE = 50\n")
    mingpt.resume(run, ["model.class.path=code/model.py:Scaled", "trainer.max_iters=21"])
    shutil.rmtree("cache/trained-code")
    assert loss_of(command, run, "--config", run) == loss


def test_two_versions_of_a_helper_can_be_in_use_at_once():
    lazy = "    def forward(self, x, y=None):\n        import offset\n\n"
    lazy += (
        "        logits, loss = super().forward(x, y)\n        return logits + offset.VALUE, loss\n"
    )
    write("code/model.py", MODEL + "\n" + lazy)
    models = []
    for value in (0, 1):
        write("code/offset.py", f"VALUE = {value}\n")
        run = mingpt.train("scaled.yaml")
        models.append(mingpt.load(run, config=run).model)
    first, second = (model(torch.tensor([[1]]))[0] for model in models)
    assert torch.equal(first + 1, second) and "offset" not in sys.modules


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheduler",
    [
        "MultiStepLR(optimizer, [5, 12])",
        "LinearLR(optimizer, 0.1, total_iters=15)",
        "CosineAnnealingLR(optimizer, 6)",
        "OneCycleLR(optimizer, 0.01, total_steps=21)",
    ],
)
def test_pytorchs_schedulers_resume_bit_for_bit(monkeypatch, scheduler):
    recipe = re.search(
        r"# steps.py\n(.*?)```", (ROOT / "docs/your-code.md").read_text("utf-8"), re.S
    )
    code = recipe[1].replace("import MultiStepLR", "import *")
    call = scheduler.replace("optimizer", "trainer.optimizer")
    write("steps.py", re.sub(r"MultiStepLR\(.*", call, code))
    words = [
        WITH_FAULTS[0].replace("[", "[{path: 'steps.py:Steps'}, ", 1),
        "trainer.log_interval=1",
    ]
    words += ["optimizer.schedule=constant", "optimizer.warmup_iters=0"]
    unbroken = mingpt.train("tiny.yaml", words)
    assert unbroken.metrics()[-1]["lr"] > 0
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("FAULT", "ctrl-c@9")
        mingpt.train("tiny.yaml", words)
    assert untimed_metrics(mingpt.resume()) == untimed_metrics(unbroken)
