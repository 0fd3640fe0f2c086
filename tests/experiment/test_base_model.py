"""What `init_from` and an export carry over besides the weights."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import ROOT, write

import mingpt
from mingpt.config import Component, load_config
from mingpt.data import BOUNDARY
from mingpt.experiment.base_model import adopt_base_model
from mingpt.storage import checkpoint

INPUTS = ROOT / "tests" / "data" / "inputs"
PAIRS = [
    f"data.source={INPUTS / 'instructions.json'}",
    "data.format=pairs",
    "data.template=Do: {instruction}\nWith: {input}\n= ",
    "sample.temperature=0",
    "sample.stop=END",
]


def train(*words):
    return mingpt.train("tiny.yaml", ["trainer.max_iters=2", *words])


def adopted(base, source, *words):
    words = [f"model.init_from={base}", f"data.source={INPUTS / source}", *words]
    return adopt_base_model(load_config(None, words))


@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_a_character_vocabulary_grows_and_old_tokens_keep_their_rows(command, arch):
    first = train(f"data.source={INPUTS / 'first.txt'}", f"model.arch={arch}")
    old = checkpoint.read(first.model_file())
    config, start = adopted(first, "second.txt")
    size = old.tokenizer.vocab_size
    assert start.tokenizer.token_bytes == [*old.tokenizer.token_bytes, b"!"]
    assert config.model.vocab_size == len(start.weights["wte.weight"]) == size + 1
    assert all(torch.equal(start.weights[n][: len(w)], w) for n, w in old.weights.items())

    second = train(f"model.init_from={first}", f"data.source={INPUTS / 'second.txt'}")
    assert mingpt.resume(second, ["trainer.max_iters=3"]).summary()["step"] == 3
    assert mingpt.train(second.config_file).summary()["step"] == 3
    assert command("export", second, "out").code == 0
    assert mingpt.load("out").prompt_ids("night!") == mingpt.load(second).prompt_ids("night!")


def test_a_text_model_gains_a_boundary_to_learn_conversations(trained):
    words = [f"data.source={INPUTS / 'chat.jsonl'}", "data.format=chat"]
    lm = mingpt.load(train(f"model.init_from={trained}", *words))
    assert lm.tokenizer.decode(lm.prompt_ids("the")) == f"user:\nthe{BOUNDARY}assistant:\n"
    assert lm.tokenizer.encode("the king") == mingpt.load(trained).tokenizer.encode("the king")


@pytest.mark.parametrize("is_exported", [False, True])
def test_the_template_and_sampling_defaults_are_inherited_unless_written(command, is_exported):
    run = base = train(*PAIRS)
    if is_exported:
        command("export", run, base := "out")
        assert mingpt.load(base).prompt_ids("a") == mingpt.load(run).prompt_ids("a")
        assert mingpt.load(base).config.sample == mingpt.load(run).config.sample
    again = train(f"model.init_from={base}", PAIRS[0])
    assert again.metrics()[0]["val_loss"] == pytest.approx(run.summary()["best_val_loss"])

    config, _ = adopted(base, "qa.csv")
    assert (config.data.format, config.data.template) == ("pairs", "Do: {prompt}\n= ")
    assert (config.sample.temperature, config.sample.stop) == (0, ["END"])
    config, _ = adopted(base, "qa.csv", "data.template={prompt}?", "sample.temperature=0.8")
    assert (config.data.template, config.sample.temperature) == ("{prompt}?", 0.8)
    config, _ = adopted(base, "first.txt")
    assert (config.data.format, config.data.template, config.sample.stop) == ("text", None, [])


def test_a_chat_model_goes_on_with_other_conversations_and_with_pairs():
    words = ["data.format=chat", "data.chat_template=<{role}>{content}", "data.system_prompt=Hi"]
    base = train(f"data.source={INPUTS / 'chat.jsonl'}", *words)
    for source in ("sharegpt.json", "instructions.json"):
        data = adopted(base, source)[0].data
        assert (data.format, data.turn_heading("user"), data.system_prompt) == (
            "chat",
            "<user>",
            "Hi",
        )


@pytest.mark.parametrize("key", ["class", "block_class", "attention_class"])
def test_a_checkpoints_own_code_is_neither_adopted_nor_exported(command, trained, key):
    saved, field = checkpoint.read(trained.model_file()), "class_" if key == "class" else key
    config = saved.config.with_values("model", **{field: Component(path="theirs.py:Theirs")})
    checkpoint.save(replace(saved, config=config), Path("own.safetensors"))
    command("train", "tiny.yaml", "model.init_from=own.safetensors").refused(
        f"model.{key} is missing"
    )
    config, _ = adopted("own.safetensors", "first.txt", f"model.{key}.path=mine.py:Mine")
    assert getattr(config.model, field).path.endswith("mine.py:Mine")
    command("export", "own.safetensors", "out").refused("cannot be exported", "Theirs")


def test_an_export_cannot_name_files_or_classes(command):
    command("export", train(*PAIRS), "out")
    settings = json.loads(Path("out/config.json").read_bytes())
    settings["mingpt"]["data"] |= {"source": "text.txt", "dataset": {"path": "theirs.py:Theirs"}}
    write("out/config.json", json.dumps(settings))
    data = mingpt.load("out").config.data
    assert (data.format, data.source, data.dataset) == ("pairs", None, None)
