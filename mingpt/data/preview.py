"""One example as the model will see it, for `mingpt new` to show."""

from itertools import groupby

import numpy as np

from mingpt.data.corpus import Corpus

TOKENS_OF_RUNNING_TEXT = 100
MAX_RUNS = 8
MAX_RUN_CHARACTERS = 400


def first_example(corpus: Corpus) -> list[tuple[str, bool]]:
    """The first training example, in runs of text that are trained on or not."""
    start, first_target, end = 0, 0, TOKENS_OF_RUNNING_TEXT
    if corpus.index:
        start, first_target, end = corpus.index["train"][0]
    ids = corpus.ids["train"][start:end]
    is_target = np.arange(len(ids)) >= first_target - start
    if corpus.is_target:
        is_target &= corpus.is_target["train"][start:end] > 0
    runs = groupby(zip(ids.tolist(), is_target.tolist(), strict=True), key=lambda pair: pair[1])
    return [(corpus.tokenizer.decode(t for t, _ in run), is_trained) for is_trained, run in runs]


def marked(runs: list[tuple[str, bool]]) -> str:
    """The trained runs stand in ⟦ ⟧. Long ones lose their middle."""
    shown, half = "", MAX_RUN_CHARACTERS // 2
    for text, is_trained in runs[:MAX_RUNS]:
        text = text if len(text) <= MAX_RUN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
        shown += f"⟦{text}⟧" if is_trained else text
    return shown + (" …" if len(runs) > MAX_RUNS else "")
