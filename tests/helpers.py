"""Tokenizers, texts and outside models that several test files share."""

import json

import transformers
from conftest import prose, randomise, write
from hypothesis import strategies as st

from mingpt.data import BOUNDARY, BPETokenizer

BITS = [
    *" \n\t\r,.'s1a。_",
    "the",
    "'ll",
    "\n\n",
    "  ",
    "안녕",
    "🙂",
    "\x1c",
    "\xa0",
    "²",
    BOUNDARY,
]
TEXTS = st.text() | st.lists(st.sampled_from(BITS), max_size=60).map("".join)
LEARNED = BPETokenizer.learn([prose(), *(a + b for a in BITS for b in BITS * 2)], 600)


def their_gpt2(folder, save_options=None, padding=0, tokenizer=LEARNED, **settings):
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=tokenizer.vocab_size + padding, **shape | settings)
    model = randomise(transformers.GPT2LMHeadModel(config)).eval()
    model.save_pretrained(folder, **save_options or {})
    write(
        f"{folder}/vocab.json", json.dumps({token: i for i, token in enumerate(tokenizer.tokens)})
    )
    write(f"{folder}/merges.txt", "#version: 0.2\n" + "\n".join(tokenizer.merges) + "\n")
    return model
