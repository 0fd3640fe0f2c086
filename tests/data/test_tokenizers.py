from contextlib import suppress

import pytest
from helpers import LEARNED, TEXTS
from hypothesis import given
from hypothesis import strategies as st

from mingpt.data import BOUNDARY, CharTokenizer, Tokenizer
from mingpt.data.tokenizers import safe_chunks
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


def test_unknown_characters_are_named():
    with pytest.raises(UserError, match="'7', 'é'"):
        CharTokenizer("acf ").encode("café 7")
