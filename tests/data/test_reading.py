"""Rows, templates, folders, encodings and limits."""

import csv
import json
import signal
import time
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import ROOT, prose, some_names, spawn, write
from hypothesis import given
from hypothesis import strategies as st

import mingpt
from mingpt.config import Config, DataConfig
from mingpt.data import BOUNDARY, prompts
from mingpt.data.corpus import prepare
from mingpt.data.readers import TABLE_READERS, json_rows, text
from mingpt.errors import UserError

INPUTS = ROOT / "tests" / "data" / "inputs"


def corpus_of(source, **fields):
    return prepare(DataConfig(source=source if isinstance(source, list) else str(source), **fields))


def sides(corpus):
    """Each side's documents or examples."""
    texts = (corpus.tokenizer.decode(corpus.ids[side]) for side in ("train", "val"))
    return [[part for part in text.split(BOUNDARY) if part] for text in texts]


def everything(source, **fields):
    return sorted(sum(sides(corpus_of(source, **fields)), []))


def column(path, name):
    batches = TABLE_READERS[Path(path).suffix](Path(path), DataConfig())
    return [value for rows in batches for value in rows.values(name)]


def test_no_part_of_a_prompt_is_dropped_silently(capsys):
    source = INPUTS / "instructions.json"
    fields = {"format": "pairs", "prompt_field": "instruction", "response_field": "output"}
    pairs = everything(source, **fields)
    assert (
        "Write this word in capitals.\nkettle\nKETTLE" in pairs
        and "Name a colour.\nGreen." in pairs
    )
    assert everything(source, format="pairs", template="{instruction}\n{input}\n") == pairs
    assert not capsys.readouterr().err
    corpus_of(source, **fields, template="{prompt} ")
    assert "leaves out the field 'input'" in capsys.readouterr().err
    with pytest.raises(UserError, match="no 'inptu'.* Did you mean 'input'.* data.template"):
        corpus_of(source, **fields, template="{prompt} {inptu}")


@pytest.mark.parametrize(
    "template, framed",
    [
        ("Context: {context}\nQ: {question}\nA: {response}", "Q: {x}\nA: "),
        ('{"q": "{prompt}"} {{a}}', '{"q": "{x}"} {a}'),
        ("{English text} = ", "{x} = "),
    ],
)
def test_a_prompt_fills_the_templates_main_field(template, framed):
    config = Config(data=DataConfig(format="pairs", template=template))
    assert prompts.framed("{x}", config, None) == framed


def test_the_template_has_no_say_in_the_split():
    rows = "".join(f"q{n},t{n % 3},i{n % 2},a{n}\n" for n in range(200))
    source = write("p.csv", "prompt,topic,input,response\n" + rows)
    held_out = [
        [
            pair.rpartition("a")[2]
            for pair in sides(corpus_of(source, format="pairs", template=t))[1]
        ]
        for t in (None, "Q: {prompt}\nA: ", "{topic} {input} {prompt}")
    ]
    assert held_out[0] == held_out[1] == held_out[2] and 10 <= len(held_out[0]) <= 30


def test_missing_values_skip_their_row_also_when_the_cache_answers(capsys):
    rows = ['{"text": "a"}', '{"text": NaN}', '{"text": " "}', "null", '{"text": "\\ud83d"}']
    for name in ("first.jsonl", "copy.jsonl"):
        corpus = corpus_of(write(name, "\n".join([*rows, *['{"text": "b"}'] * 3])))
        assert (corpus.examples, corpus.skipped) == (4, 4)
        assert f"Skipped 4 rows. The first is {name}:2: 'text' is empty." in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("t.tsv", 'id\ttext\n1\t"Quiet" it was\n2\t"b"\n', ['"Quiet" it was', '"b"']),
        ("t.tsv", 'id\ttext\n1\t"open\n2\tb\n3\tshut"\n', ['"open', "b", 'shut"']),
        ("t.tsv", 'id\ttext\n1\t"say ""a""\nand b"\n', ['say "a"\nand b']),
        ("t.csv", 'text\nwell, yes\n"a, b"\nc;d\n', ["well, yes", "a, b", "c;d"]),
        ("t.csv", ",text\n0,a\n1,b\n", ["a", "b"]),
    ],
)
def test_quotes_and_commas_that_are_text_stay_text(name, content, expected):
    assert column(write(name, content), "text") == expected


@pytest.mark.parametrize("above", ["Export\n\n", "# Source: a, b\n", "Words,\n", "Export,\n,\n"])
def test_a_title_above_unusual_names_is_passed_over(above):
    assert column(write("t.csv", above + "en,fr\ncat,chat\ndog,chien\n"), "fr") == ["chat", "chien"]
    assert column(write("t.csv", "en,fr\n\ncat,chat\ndog,chien\n"), "fr") == ["chat", "chien"]


def test_the_csv_modules_limit_is_left_as_it_was():
    before = csv.field_size_limit()
    source = write("t.csv", "id,text\n" + f"1,{'a' * (before + 1)}\n" * 3)
    for rows in TABLE_READERS[".csv"](source, DataConfig()):
        assert csv.field_size_limit() == before and len(rows.texts("text")[0]) == before + 1
    with pytest.raises(UserError):
        column(write("t.csv", 'id,text\n1,"open'), "text")
    assert csv.field_size_limit() == before


@pytest.mark.parametrize("layout", ["[{}]", '{{"version": 1, "data": [{}]}}', "{}"])
def test_json_is_read_in_flat_memory(monkeypatch, layout):
    monkeypatch.setattr(text, "MAX_ROW_CHARACTERS", 300_000)
    rows = [json.dumps({"text": f"{n} 안녕 " * 100, "n": n / 7}) for n in range(4000)]
    source = write("big.json", layout.format(("\n" if layout == "{}" else ", ").join(rows)))
    tracemalloc.start()
    numbers = [n for rows in json_rows.read_json(source, DataConfig()) for n in rows.values("n")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert numbers == [n / 7 for n in range(4000)] and peak < 0.6 * source.stat().st_size


def test_squad_as_it_is_published():
    questions = [
        {"question": q, "answers": [{"text": "Ann"}] * (q != "When?")}
        for q in ("Who?", "Which?", "When?")
    ]
    article = {"title": "T", "paragraphs": [{"context": "Ann ran.", "qas": questions}]}
    source = write("squad.json", json.dumps({"version": "2.0", "data": [article]}))
    assert everything(source, format="pairs") == ["Ann ran.\nWhich?\nAnn", "Ann ran.\nWho?\nAnn"]


@pytest.mark.parametrize(
    "name, before, after",
    [("t.txt", "a\nb\n", "\n"), ("t.csv", "text\nb\n", "\n"), ("t.jsonl", '"a"\n"b"\n"', '"\n')],
)
def test_a_row_past_the_limit_is_refused(name, before, after):
    source = write(name, before + "x" * (text.MAX_ROW_CHARACTERS + 1) + after)
    with pytest.raises(UserError, match=f"{name}:3: .* at most 10,000,000 characters"):
        corpus_of(source, format="lines")


def test_a_bad_byte_is_named_by_its_line():
    with pytest.raises(UserError, match="stray_byte.txt:2: the byte 0x92") as error:
        corpus_of(INPUTS / "stray_byte.txt")
    assert "line 2" in str(error.value) and "cp1252" not in str(error.value)
    with pytest.raises(UserError, match="late.txt:100001: the byte 0xe9.*data.encoding"):
        corpus_of(write("late.txt", b"a line\r\n" * 100_000 + b"caf\xe9 "))


def test_a_byte_order_mark_wins_over_the_configs_encoding():
    assert everything(INPUTS / "notepad.txt", encoding="latin-1")[-1].startswith("주전자 옆에")


@given(st.text("ae \u0301\u0323\u110c\u1165\u11ab"), st.integers(1, 5))
def test_pieces_are_normalised_as_the_whole_would_be(content, size):
    pieces = [content[start : start + size] for start in range(0, len(content), size)]
    assert "".join(text.pieces_in_nfc(pieces)) == unicodedata.normalize("NFC", content)


def test_files_that_are_not_text_are_passed_over_unless_they_are_named(capsys):
    for name, content in {"a.pdf": b"%PDF", "Thumbs.db": b"\xd0\0", "w.bin": b"ab"}.items():
        write(f"docs/{name}", content)
    write("docs/notes", prose().encode("utf-16"))
    write("docs/settings.json", '{"width": 3, "tags": ["a"]}')
    assert corpus_of("docs").examples == 1
    notes = capsys.readouterr().err
    assert "not text: Thumbs.db, a.pdf, w.bin" in notes and "text: settings.json" in notes
    with pytest.raises(UserError, match="a.pdf is not a text file. Save it as plain text"):
        corpus_of(["docs/notes", "docs/a.pdf"])


def test_each_of_a_few_documents_gives_its_tail():
    documents = [*(prose(400, seed) for seed in range(9)), "\n".join(some_names())]
    for number, document in enumerate(documents):
        write(f"plays/{number}.txt", document)
    train, val = sides(corpus_of("plays"))
    assert [head + tail for head, tail in zip(train, val, strict=True)] == documents
    assert [len(head) for head in train] == [int(0.9 * len(document)) for document in documents]


def test_many_documents_are_held_out_whole_and_evenly():
    source = write("d.json", json.dumps([f"{n} {prose(150, n)}" for n in range(1000)]))
    train, val = ([int(d.split()[0]) for d in side] for side in sides(corpus_of(source)))
    assert sorted(train + val) == list(range(1000))
    assert set(np.bincount(np.array(val) // 100)) <= {9, 10, 11}
    assert len({number % 10 for number in val}) == 10


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.9])
def test_two_short_documents_leave_neither_side_empty(fraction):
    source = write("d.json", '["one two", "three"]')
    assert sides(corpus_of(source, val_fraction=fraction)) == [["one two"], ["three"]]


def test_listed_sources_count_once_and_validation_files_are_not_trained_on():
    for name in ("old/a", "old/val", "new"):
        write(f"{name}.txt", name)
    corpus = corpus_of(["new.txt", "old", "old/a.txt"], val_source="old/val.txt")
    assert sides(corpus) == [["new", "old/a"], ["old/val"]]


@pytest.mark.slow
@pytest.mark.skipif(not psutil.POSIX, reason="sends SIGINT")
def test_ctrl_c_ends_the_learning_of_a_vocabulary(project, monkeypatch):
    monkeypatch.setenv("MINGPT_CACHE_DIR", str(project / "cache"))
    write(
        "dna.txt",
        np.random.default_rng(0).choice(np.frombuffer(b"ACGT", "u1"), 4 * 10**6).tobytes(),
    )
    words = ["data.source=dna.txt", "data.tokenizer=bpe", "data.vocab_size=50000"]
    process = spawn("prepare", "tiny.yaml", *words)
    while process.poll() is None and not list(project.glob("cache/tokenizers/*.partial")):
        time.sleep(0.01)
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    messages = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in messages
    assert [path for path in project.glob("cache/*/*") if path.is_dir()] == []


def test_a_file_to_score_may_have_the_usual_names_for_its_fields(command):
    rows = "".join(f"{n},{n + 1}\n" for n in range(20))
    keys = ["data.format=pairs", "data.prompt_field=x", "data.response_field=y"]
    source = write("own.csv", "x,y\n" + rows)
    run = mingpt.train("tiny.yaml", [f"data.source={source}", "trainer.max_iters=2", *keys])
    own, usual = (
        command("eval", run, "--data", path, "--json").json()["loss"]
        for path in (source, write("usual.csv", "question,answer\n" + rows))
    )
    assert own == usual
    command("eval", run, "--data", write("other.csv", "u,v\n" + rows)).refused("no 'y'")
