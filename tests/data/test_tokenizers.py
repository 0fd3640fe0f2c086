from contextlib import suppress

import pytest
from helpers import LEARNED, TEXTS
from hypothesis import given
from hypothesis import strategies as st

from mingpt.data import BOUNDARY, BPETokenizer, CharTokenizer, Tokenizer
from mingpt.data.tokenizers import MAX_WORD_BYTES, safe_chunks
from mingpt.errors import UserError


@given(TEXTS)
def test_round_trips(text):
    for tokenizer in (CharTokenizer.learn([text]), LEARNED):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@given(TEXTS, st.integers(2, 30), st.integers(1, 9))
def test_chunks_give_the_ids_of_the_whole(text, size, piece):
    chunks = list(safe_chunks((text[i : i + piece] for i in range(0, len(text), piece)), size))
    assert [token for chunk in chunks for token in LEARNED.encode(chunk)] == LEARNED.encode(text)


@given(st.text(st.characters(categories=["Cs", "Ll"]), max_size=5))
def test_half_a_surrogate_pair_gives_ids_or_our_error(text):
    for tokenizer in (CharTokenizer("ab"), LEARNED):
        with suppress(UserError):
            assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_million_spaces():
    text = " " * 1_200_000 + "a"
    assert LEARNED.decode(LEARNED.encode(text)) == text


def test_the_boundary_is_one_token_wherever_it_is_spelled():
    for tokenizer in (LEARNED, CharTokenizer("ab", has_boundary=True)):
        assert tokenizer.encode(f"a{BOUNDARY}b")[1:-1] == [tokenizer.boundary]
        assert Tokenizer.from_dict(tokenizer.to_dict()).token_bytes == tokenizer.token_bytes
    assert LEARNED.vocab_size <= 600


def test_a_lookalike_that_the_model_has_is_named():
    with pytest.raises(UserError, match="In place of \"'\" it has '’'"):
        CharTokenizer("didn’t").encode("didn't")


def test_added_characters_change_no_id_and_are_stored():
    grown = CharTokenizer("bd", has_boundary=True).extended("abc")
    assert grown.encode(f"bd{BOUNDARY}ac") == [0, 1, 2, 3, 4]
    assert Tokenizer.from_dict(grown.to_dict()).token_bytes == grown.token_bytes


def test_normalising_leaves_a_boundary_whole():
    tokenizer = CharTokenizer("é\u0338", has_boundary=True, nfc=True)
    assert tokenizer.encode(f"e\u0301{BOUNDARY}\u0338") == [0, 2, 1]


def test_byte_pairs_are_learned_from_short_words_where_there_are_no_spaces():
    learned = BPETokenizer.learn(["ACGT" * 50_000], 400)
    assert max(map(len, learned.token_bytes)) == MAX_WORD_BYTES


def test_unknown_characters_are_named():
    with pytest.raises(UserError, match="'7', 'é'"):
        CharTokenizer("acf ").encode("café 7")
