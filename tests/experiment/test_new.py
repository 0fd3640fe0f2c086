import json
from pathlib import Path

import pytest
from conftest import prose, some_names, write

import mingpt
from mingpt.config import load_config


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("내 이름.txt", "\n".join(some_names()), ("lines", "char")),
        ("play.txt", prose(), ("text", "char")),
        ("large.txt", prose(500_000), ("text", "bpe")),
        (
            "p.csv",
            "Prompt;Response\n" + "".join(f"{i};{i + 1}\n" for i in range(50)),
            ("pairs", "char"),
        ),
        ("d.jsonl", (json.dumps({"text": prose()}) + "\n") * 2, ("text", "char")),
    ],
    ids=["list", "text", "large", "pairs", "documents"],
)
def test_new_fits_a_config_that_trains(command, name, content, expected):
    write(f"my data/{name}", content)
    result = command("new", "my project", "--data", f"my data/{name}", "--arch", "llama")
    config = load_config("projects/my project")
    assert (config.data.format, config.data.tokenizer) == expected and config.model.arch == "llama"
    assert (
        "passes over the data" in result.out and "'projects/my project/config.yaml'" in result.err
    )
    run = mingpt.train("projects/my project", ["trainer.max_iters=5", "sample.max_new_tokens=5"])
    assert run.folder == Path("runs/my project/1")
    assert run.summary()["val_loss"] < run.metrics()[0]["val_loss"]
    command("new", "my project", "--data", "text.txt").refused("exists already")


def test_new_takes_the_keys_that_it_cannot_know(command):
    write("faq.csv", "question,answer\ncafé?,yes\ntea?,no\n".encode("latin-1"))
    words = ["new", "faq", "--data", "faq.csv", "data.encoding=latin-1", "seed=3"]
    command(*words).refused("data.prompt_field")
    assert command(*words, "data.prompt_field=question", "--data.response_field=answer").code == 0
    assert mingpt.train("projects/faq", ["trainer.max_iters=2"]).summary()["step"] == 2


def test_new_refuses_what_cannot_train(command):
    command("new", "../up", "--data", "text.txt").refused("one folder")
    command("new", "p", "--data", write("empty.txt", "")).refused("empty.txt")
    command("new", "p", "--data", write("k.txt", "안녕".encode("cp949"))).refused("encoding")
    assert not Path("projects").exists()
