"""`mingpt eval --answers`: what the model answers to held-out prompts, beside the right answers."""

from dataclasses import dataclass
from typing import Any

from mingpt.config import Config
from mingpt.data import ExampleDataset, prompts
from mingpt.data.tokenizers import to_nfc
from mingpt.errors import UserError
from mingpt.inference.detokenizer import Sample
from mingpt.inference.language_model import LanguageModel
from mingpt.support.terminal import progress_bar

BATCH_TOKENS = 2**13  # of prompts that are decoded together
SPARE_TOKENS = 8  # an answer may run on for this long, and a quarter, past the longest right one


@dataclass(frozen=True)
class Answer:
    prompt: str
    expected: str
    got: str

    @property
    def is_right(self) -> bool:
        return to_nfc(self.got) == to_nfc(self.expected)


def answer_all(lm: LanguageModel, dataset: Any, config: Config) -> list[Answer]:
    """The likeliest answer for each trained turn, which follows the right earlier ones.

    Reasoning up to </think> does not count, nor white space at either end. `config` says how the
    dataset's prompts are framed.
    """
    if not isinstance(dataset, ExampleDataset) or not config.data.has_responses:
        raise UserError("--answers needs data with right answers: data.format pairs or chat.")
    tokenizer, turns = lm.tokenizer, list(dataset.turns())
    samples = [Sample("", prompt_ids=prompt.tolist()) for prompt, _ in turns]
    # Answers of like length go together, so that a short one does not wait for a long one.
    waiting = sorted(range(len(turns)), key=lambda index: -len(turns[index][1]))
    with progress_bar("Answering", len(turns)) as advance:
        while waiting:
            batch: list[int] = []
            longest = 0
            while waiting and (len(batch) + 1) * longest <= BATCH_TOKENS:
                batch.append(waiting.pop())
                longest = max(longest, len(turns[batch[-1]][0]))
            limit = len(turns[batch[-1]][1]) * 5 // 4 + SPARE_TOKENS
            options = lm.options(temperature=0, max_new_tokens=limit)
            for _ in lm.write([samples[index] for index in batch], options):
                pass
            advance(len(batch))

    answers = []
    for (prompt, right), sample in zip(turns, samples, strict=True):
        text = tokenizer.decode(prompt[len(tokenizer.start) * (config.data.format == "pairs") :])
        expected = tokenizer.decode(t for t in right.tolist() if t not in tokenizer.end_tokens)
        question = prompts.unframed(text, config, tokenizer) or text
        expected, got = (each.rpartition("</think>")[2].strip() for each in (expected, sample.text))
        answers.append(Answer(question.strip(), expected, got + " …" * sample.is_cut))
    return answers
