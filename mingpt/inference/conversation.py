"""A conversation that remembers its turns, and the keys and values that they gave."""

from collections.abc import Generator
from typing import Any

from mingpt.data import prompts
from mingpt.inference.detokenizer import Sample
from mingpt.inference.language_model import LanguageModel
from mingpt.inference.prefix_cache import PrefixCache


class Conversation:
    """`options` are those of `lm.generate`."""

    def __init__(self, lm: LanguageModel, system: str | None = None, **options: Any) -> None:
        self.lm, self.options = lm, lm.options(**options)
        self.messages: prompts.Messages = []
        if system is not None:
            self.messages = [{"role": "system", "content": system}]
        # What the model cannot read is refused now, and not at every turn.
        opening = [*self.messages, {"role": "user", "content": ""}]
        prompts.encode_chat(opening, lm.config, lm.tokenizer)
        has_cache = self.options.cache and lm.cache_works()
        self.cache = PrefixCache(lm.fast_model(for_decoding=True)) if has_cache else None
        self.answer = Sample("")  # the latest

    def reply(self, text: str) -> Generator[str, None, None]:
        """The answer, in pieces. If it is cut short, the part so far is remembered as the turn."""
        lm, self.answer = self.lm, Sample("")
        asked = [*self.messages, {"role": "user", "content": text}]
        limit = self.options.max_new_tokens
        kept, self.answer.prompt_ids = prompts.fit_chat(asked, lm.config, lm.tokenizer, limit)
        try:
            yield from filter(None, lm.write([self.answer], self.options, self.cache))
        finally:
            if lm.config.data.format != "pairs":
                self.messages = [*kept, {"role": "assistant", "content": self.answer.text}]
