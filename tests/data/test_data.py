import gzip
import json
import lzma
import os
import pickle
import time
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from conftest import prose, public_dataset, some_names, spawn, write
from pyarrow import parquet

from mingpt.config import DataConfig, load_config
from mingpt.data import BOUNDARY, CharDataset, cache
from mingpt.data.batches import batch_indices
from mingpt.data.corpus import prepare
from mingpt.data.splits import content_hash
from mingpt.errors import UserError

PAIRS = [("2+2", "4"), ('say, "hi"', "hi\nthere"), ("안녕", "hello"), ("a;b", "c")]
PAIRS_CSV = 'prompt,response\n2+2,4\n"say, ""hi""","hi\nthere"\n안녕,hello\na;b,c\n'
PAIR_ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
PAIRS_JSONL = "".join(json.dumps({"prompt": p, "response": r}) + "\n" for p, r in PAIRS)


def corpus_of(name, content, **fields):
    return prepare(DataConfig(source=str(write(name, content)), **fields))


def texts(corpus):
    return [corpus.tokenizer.decode(corpus.ids[side]) for side in ("train", "val")]


def examples(corpus, side, block_size=64):
    decode = corpus.tokenizer.decode
    return [(decode(x), decode(y[y >= 0])) for x, y in corpus.dataset(side, block_size)]


def test_char_dataset_shifts_by_one():
    dataset = CharDataset("hello", block_size=3)
    decode = dataset.tokenizer.decode
    assert [(decode(x), decode(y)) for x, y in dataset] == [("hel", "ell"), ("ell", "llo")]
    assert dataset.vocab_size == 4
    with pytest.raises(UserError, match="at least 6"):
        CharDataset("hello", block_size=5)


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_text_splits_by_characters_and_equals_tokenising_whole(tokenizer):
    text = prose(150_000) + " 안녕🙂"
    corpus, cut = corpus_of("t.txt", text, tokenizer=tokenizer), int(0.9 * len(text))
    assert corpus.ids["train"].tolist() == corpus.tokenizer.encode(text[:cut])
    assert corpus.ids["val"].tolist() == corpus.tokenizer.encode(text[cut:])


def test_a_vocabulary_is_learned_from_the_training_split_alone():
    corpus = corpus_of("t.txt", "ab " * 900 + "xy " * 100, tokenizer="bpe")
    assert b" ab" in corpus.tokenizer.token_bytes and b"xy" not in corpus.tokenizer.token_bytes


def test_validation_windows_score_every_token_but_the_first():
    corpus = corpus_of("t.txt", prose())
    assert "".join(y for _, y in examples(corpus, "val", 17)) == texts(corpus)[1][1:]


@pytest.mark.parametrize("name, size", [("tinyshakespeare", 65), ("names", 27)])
def test_public_vocabularies(name, size):
    public_dataset(name)
    config = DataConfig(source=name, format="lines" if name == "names" else "text")
    assert prepare(config).tokenizer.vocab_size == size


def test_lines_keep_repeats_on_one_side():
    corpus = corpus_of("n.txt", "\n".join(some_names()), format="lines")
    train, val = ([y.removesuffix(BOUNDARY) for _, y in examples(corpus, s)] for s in corpus.ids)
    assert sorted(train + val) == sorted(some_names())
    assert val and not set(train) & set(val)
    assert examples(corpus, "val")[0] == (BOUNDARY + val[0], val[0] + BOUNDARY)


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_neither_side_is_empty(fraction):
    corpus = corpus_of("n.txt", "a\nb\na", format="lines", val_fraction=fraction)
    assert sorted(len(index) for index in corpus.index.values()) == [1, 2]


def test_val_source_is_used_as_given():
    corpus = corpus_of("a.txt", "abab", val_source=str(write("b.txt", "xyab")))
    assert texts(corpus) == ["abab", "xyab"]


def test_pairs_score_the_response_and_one_end_token():
    content = PAIRS_JSONL + json.dumps({"prompt": f"x{BOUNDARY}y", "response": 7})
    corpus = corpus_of("p.jsonl", content, format="pairs", template="Q: {prompt} {{A}}: {response}")
    expected = [(f"Q: {p} {{A}}: {r}", r + BOUNDARY) for p, r in [*PAIRS, (f"x{BOUNDARY}y", "7")]]
    assert sorted(examples(corpus, "train") + examples(corpus, "val")) == sorted(expected)


def test_long_examples_are_read_in_windows_that_keep_half_the_context(command):
    rows = "prompt,response\nabcdefghij,XY\nabcdefghij,KLMNOPQRST\na,Z\n"
    corpus = corpus_of("p.csv", rows, format="pairs", template="{prompt}")
    assert sorted(examples(corpus, "train", 7) + examples(corpus, "val", 7)) == [
        ("KLMNOPQ", "OPQR"),
        ("NOPQRST", "ST" + BOUNDARY),
        ("aZ", "Z" + BOUNDARY),
        ("fghijXY", "XY" + BOUNDARY),
        ("ghijKLM", "KLMN"),
    ]
    assert corpus.longest_response == 10
    result = command(
        "train", "tiny.yaml", "data.source=p.csv", "data.format=pairs", "model.block_size=7"
    )
    assert "2 of 3 examples are longer than the block_size of 7" in result.err


@pytest.mark.parametrize("block_size", [1, 2, 7, 128, 250, 251])
def test_every_token_of_long_lines_is_a_target_once(block_size):
    lines = [prose(80, seed).replace("\n", "")[:249] + "." for seed in range(6)]
    corpus = corpus_of("long.txt", "\n".join(lines), format="lines")
    for side in corpus.ids:
        dataset = corpus.dataset(side, block_size)
        _, y, lengths = dataset.batch(np.arange(len(dataset)))
        assert sorted(y[y >= 0].tolist()) == sorted(corpus.ids[side][1:].tolist())
        assert (y >= 0).sum() == 251 * len(dataset.index) and lengths.max() <= block_size
        assert dataset.share_too_long() == (block_size < 251)


def test_list_items_that_end_in_a_boundary_are_known_without_it():
    plain = corpus_of("plain.txt", "\n".join(some_names()), format="lines")
    ended = corpus_of("ended.txt", f"{BOUNDARY}\n".join([*some_names(), ""]), format="lines")
    assert texts(ended) == texts(plain) and content_hash(some_names()[0]) in ended.known_items


@pytest.mark.parametrize("data_format", ["text", "lines"])
@pytest.mark.parametrize(
    "resave, encoding",
    [
        (lambda text: "\ufeff" + text, "utf-8"),
        (lambda text: text.replace("\n", "\r\n"), "utf-8"),
        (lambda text: text.replace("\n", "\r"), "utf-8"),
        (lambda text: "\ufeff" + text, "utf-16-le"),
        (str, "utf-16"),
        (lambda text: unicodedata.normalize("NFD", text), "utf-8"),
        (str, "cp949"),
    ],
)
def test_text_as_users_save_it(data_format, resave, encoding):
    text = "\n".join([*some_names(), "안녕"]) + "\n"
    saved = corpus_of(
        "saved.txt", resave(text).encode(encoding), format=data_format, encoding=encoding
    )
    assert texts(saved) == texts(corpus_of("clean.txt", text, format=data_format))


def test_a_list_with_blank_lines_padding_and_no_final_newline():
    messy = corpus_of("messy.txt", "\n\n al \n\t\nemma\t\n\n  bo", format="lines")
    assert texts(messy) == texts(corpus_of("clean.txt", "al\nemma\nbo\n", format="lines"))


@pytest.mark.parametrize(
    "name, content",
    [
        ("p.csv", PAIRS_CSV),
        ("p.csv", "sep=,\n" + PAIRS_CSV),
        ("p.CSV", "\ufeff" + PAIRS_CSV.replace("\n", "\r\n")),
        ("p.csv", "\n,\n" + PAIRS_CSV.replace("prompt,response", " Prompt , RESPONSE,") + ",\n\n"),
        (
            "p.csv",
            'id;response;prompt\n1;4;2+2\n2;"hi\nthere";"say, ""hi"""\n3;hello;안녕\n4;c;"a;b"',
        ),
        ("p.tsv", 'prompt\tresponse\n2+2\t4\nsay, "hi"\t"hi\nthere"\n안녕\thello\na;b\tc\n'),
        ("p.jsonl", "\ufeff" + PAIRS_JSONL.replace("\n", "\r\n\r\n").replace("prompt", "Prompt")),
        ("p.csv", "Export of 3 May\n\n" + PAIRS_CSV),
        ("p.csv", "Questions,\n" + PAIRS_CSV.replace("prompt,response", "Q,A")),
        ("p.csv", PAIRS_CSV.encode("utf-16")),
        ("p.csv", PAIRS_CSV.encode("utf-32")),
        ("p.json", PAIRS_JSONL.replace("response", "completion")),
        ("p.jsonl", json.dumps(PAIR_ROWS)),
        ("p.json", json.dumps({"version": 1, "data": PAIR_ROWS})),
        ("p.json", "".join(json.dumps(row, indent=1) for row in PAIR_ROWS)),
        ("p.json", json.dumps({name: [row[name] for row in PAIR_ROWS] for name in PAIR_ROWS[0]})),
        ("p.json", json.dumps({n: dict(enumerate(r[n] for r in PAIR_ROWS)) for n in PAIR_ROWS[0]})),
        pytest.param("p.csv.xz", lzma.compress(PAIRS_CSV.encode()), id="xz"),
        ("p.json", json.dumps([{"prompt": p, "response": r} for p, r in PAIRS], indent=1)),
        pytest.param("p.jsonl.gz", gzip.compress(PAIRS_JSONL.encode()), id="gzip"),
    ],
)
def test_pairs_as_users_save_them(name, content):
    clean = corpus_of("clean.jsonl", PAIRS_JSONL, format="pairs")
    assert texts(corpus_of(name, content, format="pairs")) == texts(clean)


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("p.jsonl", PAIRS_JSONL + "\n{oops\n", "p.jsonl:6: this is not valid JSON"),
        (
            "p.jsonl",
            PAIRS_JSONL + '{"prompt": "a",\n' + PAIRS_JSONL,
            "p.jsonl:5: this is not valid",
        ),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "p.json:3: this is not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}', "p.jsonl: the rows have no 'response'"),
        ("p.jsonl", '{"prompt": "a", "response": null}', "p.jsonl:1: 'response' is empty"),
        ("p.jsonl", '{"prompt": "a", "response": "\\ud800"}', "p.jsonl:1:"),
        ("p.jsonl", "[1]", "p.jsonl: the rows have no 'response'"),
        ("p.csv", PAIRS_CSV + "a,b,c\n", "p.csv:7: the row has 3 cells"),
        ("p.csv", PAIRS_CSV + "a,\n" * 5, "p.csv:7: 'response' is empty"),
        ("p.csv", "prompt,response,Prompt\na,b,c\n", "p.csv:1: two columns are named 'prompt'"),
        ("p.csv", PAIRS_CSV + 'a,"open\nb,c\n', "p.csv:7:"),
        ("p.csv", "riddle,answer\na,b\n", "data.prompt_field"),
        ("p.txt", "a", "pairs come in"),
        ("p.jsonl.gz", b"not gzip", "Cannot read"),
        ("p.parquet", b"not parquet", "Cannot read"),
    ],
)
def test_a_bad_row_is_named_by_its_line(name, content, expected):
    with pytest.raises(UserError) as error:
        corpus_of(name, content, format="pairs")
    assert expected in str(error.value)


@pytest.mark.parametrize(
    "text, encoding",
    [("안녕", "cp949"), ("café", "latin-1"), ("plain", "utf-16-be"), ("plain", "utf-16-le")],
)
def test_another_encoding_names_the_file_and_the_fix(command, text, encoding):
    write("text.txt", (text * 200).encode(encoding))
    command("train", "tiny.yaml").refused("text.txt", "data.encoding")
    assert command("prepare", "tiny.yaml", f"data.encoding={encoding}", "--json").json()[
        "val_tokens"
    ]


def test_short_texts_train_if_they_can(command):
    write("text.txt", "")
    command("train", "tiny.yaml", "model.block_size=64").refused("needs 65", "73 in all")
    assert not Path("runs").exists()
    write("text.txt", prose()[:300])
    assert command("train", "tiny.yaml", "model.block_size=64").code == 0
    assert command("eval", "--json").json()["tokens"] == 29
    command("train", "tiny.yaml", "data.source=txet.txt").refused("Did you mean 'text.txt'?")


def test_every_kind_of_source_gives_the_same_documents():
    documents = [prose(50, seed) for seed in range(12)]
    for number, document in enumerate(documents):
        write(f"my [docs]/part/{number:02}.txt", document)
    write("my [docs]/.DS_Store", b"\0\xff")
    rows = "".join(json.dumps({"id": 1, "text": document}) + "\n" for document in documents)
    write("d.jsonl.gz", gzip.compress(rows.encode()))
    parquet.write_table(pyarrow.table({"text": documents}), "d.parquet")
    write("my [docs]/.glob.yaml", "data: {source: '**/*.txt'}")
    configs = [DataConfig(source=name) for name in ("my [docs]", "d.jsonl.gz", "d.parquet")]
    for config in (*configs, load_config("my [docs]/.glob.yaml").data):
        corpus = prepare(config)
        assert texts(corpus) == [BOUNDARY.join(documents[:5] + documents[6:]), documents[5]]
        assert sum((ids == corpus.tokenizer.boundary).sum() for ids in corpus.ids.values()) == 10


def test_the_split_never_cuts_a_boundary_in_two():
    for length in range(1, 16):
        corpus = corpus_of("t.txt", "a" * 15 + BOUNDARY + "b" * length, val_fraction=0.4)
        assert "".join(texts(corpus)) == "a" * 15 + BOUNDARY + "b" * length


@pytest.mark.parametrize("remember_from", [0, 2**24])
def test_the_cache_goes_by_content_and_settings(monkeypatch, remember_from):
    monkeypatch.setattr(cache, "MIN_BYTES_TO_REMEMBER_HASH", remember_from)
    first = corpus_of("a.txt", "abcdefghij" * 9)
    assert corpus_of("b.txt", "abcdefghij" * 9).folder == first.folder
    assert corpus_of("b.txt", "abcdefghij" * 9, val_fraction=0.5).folder != first.folder
    modified = os.stat("a.txt").st_mtime_ns
    time.sleep(0.02)
    write("a.txt", "jihgfedcba" * 9)
    os.utime("a.txt", ns=(modified, modified))
    assert texts(prepare(DataConfig(source="a.txt")))[0].startswith("jih")


@pytest.mark.slow
def test_killed_and_concurrent_prepares_leave_a_whole_cache(project, monkeypatch):
    monkeypatch.setenv("MINGPT_CACHE_DIR", str(project / "cache"))
    text = prose(20_000) * 300
    write("text.txt", text)
    victim = spawn("prepare", "tiny.yaml")
    while victim.poll() is None and not list(project.glob("cache/tokens/*.partial/train.bin")):
        time.sleep(0.002)
    victim.kill()
    victim.communicate()
    rivals = [spawn("prepare", "tiny.yaml", "--json") for _ in range(2)]
    first, second = (json.loads(rival.communicate()[0]) for rival in rivals)
    assert first == second
    assert Path(first["folder"], "train.bin").stat().st_size == 2 * int(0.9 * len(text))
    assert not list(project.glob("cache/*/*.partial"))


def test_nanogpt_files_load_as_they_are(command):
    ids = np.random.default_rng(0).integers(3, size=500).astype(np.uint16)
    write("nano/train.bin", ids[:400].tobytes())
    write("nano/val.bin", ids[400:].tobytes())
    write("nano/meta.pkl", pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("\nab"))}))
    write("nano/prepare.py", "")
    for source in ("nano", "nano/train.bin"):
        corpus = prepare(DataConfig(source=source))
        assert np.array_equal(np.concatenate([corpus.ids["train"], corpus.ids["val"]]), ids)
    assert command("train", "tiny.yaml", "data.source=nano").code == 0
    assert command("eval", "--json").json()["tokens"] == 99
    write("nano/val.bin", np.uint16([1, 3]).tobytes())
    command("prepare", "tiny.yaml", "data.source=nano").refused("val.bin", "below 3")
    write("nano/meta.pkl", pickle.dumps({"itos": Path("x")}))
    command("prepare", "tiny.yaml", "data.source=nano").refused("meta.pkl", "names the code")


@pytest.mark.parametrize("size", [1, 2, 12, 97, 360])
def test_each_pass_visits_every_example_once(size):
    draws = np.concatenate([batch_indices(size, 5, 0, step) for step in range(size)])
    assert all(sorted(epoch) == list(range(size)) for epoch in draws.reshape(5, size))


@pytest.mark.parametrize("seed", range(20))
def test_three_passes_of_windows_leave_no_text_unseen(seed):
    starts = np.sort(batch_indices(1_003_790, 50_000, seed, 0))
    assert np.diff(starts).max() <= 64


def test_batches_need_no_memory_for_a_huge_corpus():
    indices = batch_indices(10**15, 64, 0, 10**9)
    assert len(set(indices // 10**14)) == 10
    assert not np.array_equal(indices, batch_indices(10**15, 64, 1, 10**9))
