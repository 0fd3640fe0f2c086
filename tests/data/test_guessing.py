"""What a look at the data suggests, and that the data is then read in that way."""

import json

import pytest
from conftest import prose, write

from mingpt.config import DataConfig
from mingpt.data.corpus import prepare
from mingpt.data.guessing import guess_reading, sample_of

PAIRS = [(f"What follows {n}?", f"It is {n + 1}, I think.") for n in range(12)]


def read(name, content, **given):
    """The guessed format, and the examples that it gives."""
    given["source"] = str(write(name, content))
    guess = guess_reading(DataConfig(**given))
    return guess.format, sample_of(DataConfig(**given | guess.keys | {"format": guess.format}))


def table(*rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\r\n" for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        table(("Question", "Answer"), *PAIRS).encode("utf-16"),
        table(("Vorne", "Hinten"), *((q, f'"{a}"') for q, a in PAIRS)),
        table(*PAIRS),
        "\n".join(json.dumps({"prompt": q, "completion": a}) for q, a in PAIRS),
    ],
)
def test_a_table_that_was_saved_as_txt_gives_its_pairs(content):
    assert read("t.txt", content) == ("pairs", [f"{q}\n{a}" for q, a in PAIRS])


@pytest.mark.parametrize("name", ["Text", "Inhalt"])
def test_a_table_that_was_saved_as_txt_gives_its_documents(name):
    content = table(("id", name), *((str(n), a) for n, (_, a) in enumerate(PAIRS)))
    assert read("t.txt", content.encode("utf-16")) == ("text", [a for _, a in PAIRS])


@pytest.mark.parametrize(
    "content, given",
    [
        (table(*PAIRS), {"format": "text"}),
        (table(("id", "text"), *PAIRS), {"format": "text", "version": 1}),
        (table(*(("", answer) for _, answer in PAIRS)), {}),
        (table(*(("ROMEO", answer) for _, answer in PAIRS)), {}),
        (table(*PAIRS, ("It", "has", "tabs.")), {}),
        ("Chapter\tOne\n" + prose(200), {}),
    ],
)
def test_other_text_with_tabs_stays_as_it_is(content, given):
    data_format, pieces = read("t.txt", content, **given)
    assert (data_format, "".join(pieces)) == ("text", content.replace("\r", ""))


@pytest.mark.parametrize(
    "content, first",
    [
        ("apple\npear\nplum\nfig\n", "apple"),
        ("철수\n영희\n민준\n서연\n", "철수"),
        ("cat,Katze\ndog,Hund\ntree,Baum\n", "cat\nKatze"),
        ("good day,bon jour\ngood night,bonne nuit\nmy cat,mon chat\n", "good day\nbon jour"),
        ("Name\nAnna\nBernd\nClara\n", "Anna"),
        ("dinosaur\nAardonyx\nBaryonyx\nCitipati\n", "Aardonyx"),
        (";sort\n0;pear\n1;plum\n2;fig\n", "pear"),
        ("fruit\npear\nplum\nfig\n", "pear"),
        ("en,fr\ncat,chat\ndog,chien\n", "cat\nchat"),
        ('Vorne,"Hinten\n(kurz)"\ncat,chat\ndog,chien\n', "cat\nchat"),
    ],
)
def test_the_first_row_is_data_if_it_is_like_the_others(content, first):
    data_format, examples = read("fruits.csv", content)
    assert (data_format, examples[0]) == ("pairs" if "," in content else "lines", first)


@pytest.mark.parametrize(
    "header, row, given, first",
    [
        ("Answers,Questions", "an {n},qu {n}", {}, "qu 0\nan 0"),
        ("Topic,User Input,Bot Response", "to {n},qu {n},an {n}", {}, "qu 0\nan 0"),
        ("question_title,question_text,answer_text", "to{n},qu {n},an {n}", {}, "qu 0\nan 0"),
        ("source,content,summary", "BBC,long {n},short {n}", {}, "long 0\nshort 0"),
        ("question,A,B,correct", "qu {n},yes,no,B", {}, "qu 0\nyes\nno\nB"),
        ("prompt,question,answer", "pr,qu {n},an", {"prompt_field": "question"}, "qu 0\nan"),
        ("en,fr,by", "cat {n},chat {n},CC-BY 2.0 Attribution: #{n}", {}, "cat 0\nchat 0"),
    ],
)
def test_the_prompt_and_the_response_are_the_right_columns(header, row, given, first):
    content = "\n".join([header, *(row.format(n=n) for n in range(12))])
    data_format, examples = read("t.csv", content, **given)
    assert (data_format, examples[0]) == ("pairs", first)


@pytest.mark.parametrize(
    "messages",
    [
        [{"assistant": "Ho", "Human": "Hi"}],
        [{"role": "user", "message": "Hi"}, {"role": "assistant", "message": "Ho"}],
        [{"speaker": "Customer", "utterance": "Hi"}, {"speaker": "Agent", "utterance": "Ho"}],
    ],
)
def test_other_ways_to_write_a_conversation(messages):
    content = 2 * (json.dumps({"conversation": messages}) + "\n")
    assert read("t.jsonl", content) == ("chat", 2 * ["user:\nHiassistant:\nHo"])


def test_a_folder_from_windows_with_a_file_for_validation():
    write("data/desktop.ini", "[.ShellClassInfo]".encode("utf-16"))
    for name in ("latest.txt", "my_val_data.txt"):
        write(f"data/{name}", prose(100))
    config = DataConfig(source="data")
    assert guess_reading(config).doubts[-1].startswith("my_val_data.txt is trained on")
    assert prepare(config).examples == 2
