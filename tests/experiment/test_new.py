import json
import os
import textwrap
from pathlib import Path

import pyarrow
import pytest
from conftest import ROOT, prose, some_names, write
from pyarrow import parquet

import mingpt
from mingpt.config import load_config
from mingpt.data import BOUNDARY

INPUTS = ROOT / "tests" / "data" / "inputs"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("내 이름.txt", "\n".join(some_names()), ("lines", "char")),
        ("play.txt", prose(), ("text", "bpe")),
        ("large.txt", prose(500_000), ("text", "bpe")),
        (
            "p.csv",
            "Prompt;Response\n" + "".join(f"{i};{i + 1}\n" for i in range(50)),
            ("pairs", "bpe"),
        ),
        ("d.jsonl", (json.dumps({"text": prose()}) + "\n") * 2, ("text", "bpe")),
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
    write("faq.csv", "riddle,answer\ncafé?,yes\ntea?,no\n".encode("latin-1"))
    words = ["new", "faq", "--data", "faq.csv", "seed=3"]
    command(*words).refused("faq.csv:2", "data.encoding")
    words.append("data.encoding=latin-1")
    command(*words, "data.prompt_field=ridle").refused("data.prompt_field", "mean 'riddle'?")
    assert command(*words, "data.prompt_field=answer", "--data.response_field=riddle").code == 0
    assert load_config("projects/faq").data.prompt_field == "answer"
    assert mingpt.train("projects/faq", ["trainer.max_iters=2"]).summary()["step"] == 2


def test_new_refuses_what_cannot_train(command):
    command("new", "../up", "--data", "text.txt").refused("one folder")
    command("new", "p", "--data", write("empty.txt", "")).refused("empty.txt")
    command("new", "p", "--data", write("k.txt", "안녕".encode("cp949"))).refused("encoding")
    assert not Path("projects").exists()


def new(command, data, *words):
    """The config that `new` writes, what it prints as JSON, and what `prepare` then counts."""
    printed = command("new", "x", "--data", data, *words, "--json").json()
    return load_config("projects/x"), printed, command("prepare", "projects/x", "--json").json()


SAMPLES = [
    ("blank_cell.csv", "pairs", 6, 1),
    ("book", "text", 2, 0),
    ("chat.jsonl", "chat", 6, 0),
    ("curly.txt", "text", 1, 0),
    ("decomposed.txt", "text", 1, 0),
    ("first.txt", "text", 1, 0),
    ("instructions.json", "pairs", 7, 0),
    ("lines.json", "text", 30, 0),
    ("notepad.txt", "text", 1, 0),
    ("null.jsonl", "text", 6, 1),
    ("one_column.csv", "text", 30, 0),
    ("posts.tsv", "text", 6, 0),
    ("qa.csv", "pairs", 6, 0),
    ("second.txt", "text", 1, 0),
    ("sharegpt.json", "chat", 6, 0),
    ("strings.json", "text", 30, 0),
    ("titles.txt", "lines", 30, 0),
]


@pytest.mark.parametrize("name, data_format, examples, skipped", SAMPLES)
def test_sample_files_need_no_setting(command, name, data_format, examples, skipped):
    config, _, counts = new(command, INPUTS / name)
    assert config.data.format == data_format
    assert (counts["examples"], counts["skipped"]) == (examples, skipped)


@pytest.mark.slow
@pytest.mark.parametrize("name", [sample[0] for sample in SAMPLES])
def test_sample_files_train_and_sample(command, name):
    new(command, INPUTS / name)
    run = mingpt.train("projects/x")
    assert run.summary()["best_val_loss"] < run.metrics()[0]["val_loss"] - 1
    assert command("sample", run, "--seed=0").out.strip()


def test_prompts_need_not_be_typed_as_the_data_was(command):
    new(command, INPUTS / "curly.txt", "trainer.max_iters=1")
    assert command("sample", mingpt.train("projects/x"), "--prompt", "didn't").out[:6] == "didn't"
    by_character = mingpt.train("projects/x", ["data.tokenizer=char"])
    command("sample", by_character, "--prompt", "didn't").refused("it has '’'")
    words = [f"data.source={INPUTS / 'decomposed.txt'}", "trainer.max_iters=1"]
    lm = mingpt.load(mingpt.train("tiny.yaml", words))
    decomposed = "\u110c\u116e\u110c\u1165\u11ab\u110c\u1161"
    assert (
        lm.prompt_ids("주전자") == lm.prompt_ids(decomposed) and len(lm.prompt_ids("주전자")) == 3
    )


def said(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize(
    "row, example",
    [
        ({"instruction": "Do #", "input": "this", "output": "Done"}, "Do #\nthis\n⟦Done$⟧"),
        ({"instruction": "Do #", "context": "Here", "response": "OK"}, "Here\nDo #\n⟦OK$⟧"),
        ({"id": "#", "question": "Q#", "answer": 4}, "Q#\n⟦4$⟧"),
        ({"context": "C", "question": "Q#", "answers": {"text": ["a", "b"]}}, "C\nQ#\n⟦a$⟧"),
        ({"question": "Q#", "A": "yes", "B": "no", "answer": "B"}, "Q#\nyes\nno\n⟦B$⟧"),
        ({"log": [{"speaker": "bot", "text": "A#"}]}, "assistant:\n⟦A#$⟧"),
        ({"prompt": "P#", "chosen": "good", "rejected": "bad"}, "P#\n⟦good$⟧"),
        ({"translation": {"en": "cat #", "fr": "chat #"}}, "cat #\n⟦chat #$⟧"),
        (
            {"prompt": [said("user", "U#")], "completion": [said("assistant", "A")]},
            "user:\nU#$assistant:\n⟦A$⟧",
        ),
        (
            {"system": "S", "conversations": [{"from": "gpt", "value": "A#"}]},
            "system:\nS$assistant:\n⟦A#$⟧",
        ),
    ],
)
def test_the_usual_layouts_are_recognised(command, suffix, row, example):
    rows = [json.loads(json.dumps(row).replace("#", letter)) for letter in "vwxyz"]
    if suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), "d.parquet")
    else:
        write(
            f"d{suffix}",
            json.dumps(rows) if suffix == ".json" else "\n".join(map(json.dumps, rows)),
        )
    shown = new(command, f"d{suffix}")[1]["example"].replace(BOUNDARY, "$")
    assert shown in [example.replace("#", letter) for letter in "vwxyz"]


def test_labelled_text_is_read_as_documents(command):
    rows = "".join(f"{n % 2},user{n},This is post number {n}.\n" for n in range(20))
    config, printed, _ = new(command, write("posts.csv", "target,user,text\n" + rows))
    assert (config.data.format, config.data.text_field) == ("text", "text")
    assert "not 'target', 'user'" in printed["doubts"][0]


def test_a_folder_with_a_file_for_each_conversation(command):
    for number, answer in enumerate(["a", "b", "c", ""]):
        write(f"chats/{number}.json", json.dumps([said("user", "q"), said("assistant", answer)]))
    config, _, counts = new(command, "chats")
    assert (config.data.format, counts["examples"], counts["skipped"]) == ("chat", 3, 1)


def test_a_second_reading_is_named_with_its_key(command):
    rows = "".join(f"It is {n} already.\tIl est déjà {n}.\n" for n in range(20))
    config, printed, counts = new(command, write("fr.tsv", rows))
    assert (config.data.header, config.data.prompt_field, counts["examples"]) == (False, "1", 20)
    assert "data.prompt_field" in printed["doubts"][0] and "data.header" in printed["doubts"][1]


@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(["the night is long and the road is cold\nand nobody knows my name"] * 9),
        textwrap.fill(prose().replace("sleeps.", "sleeps"), 70),
        "def add(a, b)\n    total = a + b\n    return total\n" * 9,
    ],
    ids=["verse", "wrapped", "code"],
)
def test_lines_that_belong_together_are_no_list(command, text):
    assert new(command, write("t.txt", text))[0].data.format == "text"


def test_a_folder_of_mixed_files_and_several_sources(command):
    for name in ("chat.jsonl", "sharegpt.json", "qa.csv", "book/cover.png"):
        write(f"all/{name}", (INPUTS / name).read_bytes())
    write("all/README.md", prose())
    config, _, counts = new(command, "all", "--data", INPUTS / "instructions.json")
    assert (config.data.format, counts["examples"]) == ("chat", 6 + 6 + 6 + 7)
    notes = command("prepare", "projects/x").err
    assert "not text: cover.png" in notes and "data.format=chat: README.md" in notes


@pytest.mark.parametrize(
    "given, expected",
    [
        ("model.size=gpt-mini", {"model.n_layer": 6, "model.n_head": 6, "model.n_embd": 192}),
        ("model.size=gpt2", {"model.block_size": 1024}),
        ("model.n_head=8", {"model.n_embd": 64}),
        ("model.position=none", {}),
        ("data.vocab_size=300", {"data.tokenizer": "bpe"}),
        ("optimizer.momentum=0.8", {"optimizer.name": "muon"}),
        ("optimizer.name=lion", {"optimizer.learning_rate": None}),
        ("optimizer.schedule=constant", {}),
        ("optimizer.warmup_iters=500", {"trainer.max_iters": 1000}),
        ("trainer.max_iters=10", {"optimizer.warmup_iters": 2}),
        ("sample.prompt=a: #b\x85", {}),
    ],
)
def test_given_keys_are_honoured(command, given, expected):
    values, (key, _, value) = new(command, "text.txt", given)[0].flat(), given.partition("=")
    assert str(values[key]) == value and {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    "given",
    [
        "data.source=names.txt",
        "model.vocab_size=500",
        "data.text_field=body",
        "data.header=false",
        "data.vocab_size=300 data.tokenizer=char",
        "model.rope_base=50 model.arch=gpt2",
        "optimizer.warmup_iters=30 trainer.max_iters=40",
    ],
)
def test_given_keys_that_cannot_be_honoured_are_refused(command, given):
    named = "--data" if "source" in given else given.partition("=")[0]
    command("new", "x", "--data", "text.txt", *given.split()).refused(named)
    assert not Path("projects").exists()


@pytest.mark.parametrize("pattern", ["{}.txt", "wiki.{}-00001.txt", "{}/a.txt"])
def test_a_published_split_is_kept(command, pattern):
    names = {part: f"set/{pattern.format(part)}" for part in ("train", "valid", "test")}
    for seed, name in enumerate(names.values()):
        write(name, prose(seed=seed))
    assert command("new", "p", "--data=set").code == 0
    data = load_config("projects/p").data
    assert [data.source, data.val_source] == [os.path.abspath(names[n]) for n in ("train", "valid")]


def test_a_programs_tests_are_no_split(command):
    for seed, name in enumerate(["train.py", "model.py", "data.py", "test_model.py"]):
        write(f"code/{name}", prose(seed=seed))
    assert "test_model.py is trained on" in command("new", "p", "--data=code").err
    assert load_config("projects/p").data.val_source is None
