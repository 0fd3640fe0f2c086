"""A model with its tokenizer: text in, text out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, overload

import numpy as np
from pydantic import ValidationError
from torch import Tensor, nn

from mingpt.config import Config, SampleConfig
from mingpt.config.loader import describe
from mingpt.data import prompts
from mingpt.data.batches import batch_of
from mingpt.data.splits import content_hash
from mingpt.data.tokenizers import Ids, Tokenizer
from mingpt.errors import UserError
from mingpt.hardware.kernels.inference import InferenceKernels
from mingpt.hardware.memory import explaining_out_of_memory
from mingpt.hardware.neighbours import yielding_to_busy_neighbours
from mingpt.hardware.runtime import evaluating
from mingpt.inference.detokenizer import Sample
from mingpt.inference.logprobs import Texts, log_probabilities, paired
from mingpt.inference.prefix_cache import PrefixCache
from mingpt.inference.writing import Writer, cache_works
from mingpt.model import IGNORED
from mingpt.tensors.edits import Change, Edit, ablating, editing
from mingpt.tensors.holding import Trace, trace_pass

LIST_SAMPLES = 10
OWN_TEXT_TOKENS = 64  # at most, where a model has to write the text that is traced


class LanguageModel:
    """What `mingpt.load` returns. Sampling options are the keys of a config's `sample` section."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        config: Config,
        precision: str = "auto",
        known_items: Tensor | None = None,
        data_fingerprint: str | None = None,
    ) -> None:
        self._network, self.tokenizer, self.config = model, tokenizer, config.describing(model)
        self.known_items, self.data_fingerprint = known_items, data_fingerprint
        self.step = 0  # of the checkpoint that it was read from
        self.lacks_own_optimizer = False  # its run had one, but no config was trusted to name it
        self.read_full_model: Callable[[], nn.Module] | None = None
        self.kernels = InferenceKernels(precision)
        self._edits: dict[ExitStack, Edit] = {}  # of the `with` blocks that are open

    @property
    def model(self) -> nn.Module:
        if self.read_full_model:  # `load` has kept only weights of a lower precision
            self.model = self.read_full_model()
        return self._network

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._network, self.read_full_model = model, None
        for hooks, edit in self._edits.items():
            hooks.close()
            hooks.enter_context(edit.install(model))

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self._network)

    def fast_model(self, for_decoding: bool = False) -> nn.Module:
        """The model's present weights, in this object's precision and on fast kernels."""
        return self.kernels.view(self._network, self.config, for_decoding)

    @overload
    def generate(self, prompt: str | None = None, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], **options: Any) -> list[str]: ...
    def generate(self, prompt: str | list[str] | None = None, **options: Any) -> str | list[str]:
        """The continuation of a prompt, or of each in a list."""
        if options.pop("num_samples", 1) != 1:
            raise UserError("generate() gives one text a prompt. sample() takes num_samples.")
        texts = [sample.text for sample in self.sample(prompt, num_samples=1, **options)]
        return texts[0] if prompt is None or isinstance(prompt, str) else texts

    def sample(self, prompt: str | Sequence[str] | None = None, **options: Any) -> list[Sample]:
        """`num_samples` continuations of each prompt, with their ids."""
        settings = self.options(**options)
        prompt = settings.prompt if prompt is None else prompt
        texts = [prompt] if isinstance(prompt, str) else prompt
        samples = [Sample(text) for text in texts for _ in range(settings.num_samples or 1)]
        for _ in self.write(samples, settings):
            pass
        return samples

    def stream(self, prompt: str | None = None, **options: Any) -> Iterator[str]:
        """One continuation, in pieces, as it is written."""
        settings = self.options(**options)
        sample = Sample(settings.prompt if prompt is None else prompt)
        return filter(None, self.write([sample], settings))

    def chat(self, messages: prompts.Messages | str, **options: Any) -> str:
        """The assistant's next turn. A message is {"role": "user", "content": "Hello"}."""
        if unused := sorted(options.keys() & {"prompt", "num_samples"}):
            raise UserError(f"chat() gives one answer to `messages`, and takes no {unused[0]}.")
        settings = self.options(**options)
        messages = (
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        )
        _, ids = prompts.fit_chat(messages, self.config, self.tokenizer, settings.max_new_tokens)
        return "".join(self.write([Sample("", prompt_ids=ids)], settings))

    @overload
    def logprob(self, prompt: str, continuation: str) -> float: ...
    @overload
    def logprob(self, prompt: list[str], continuation: str | list[str]) -> list[float]: ...
    @overload
    def logprob(self, prompt: str, continuation: list[str]) -> list[float]: ...
    def logprob(self, prompt: Texts, continuation: Texts) -> float | list[float]:
        """ln p(continuation | prompt), in nats. A list on either side gives a list."""
        pairs, tokenizer = paired(prompt, continuation), self.tokenizer
        given = {text: self.prompt_ids(text) for text in {text for text, _ in pairs}}
        examples = [(given[a], prompts.encode_continuation(b, tokenizer)) for a, b in pairs]
        with self.evaluating(), explaining_out_of_memory("Try device='cpu'."):
            model, block_size = self.fast_model(), self.config.model.block_size
            results = log_probabilities(model, examples, tokenizer, block_size)
        return results[0] if isinstance(prompt, str) and isinstance(continuation, str) else results

    def trace(
        self,
        text: Texts,
        continuation: Texts | None = None,
        *,
        backward: bool = False,
        names: Texts | None = None,
    ) -> Trace:
        """Every tensor of one forward pass, or those that `names` match, such as 'h.*.output'.

        The loss is that of the text's own tokens, or if there is a `continuation`, of that alone.
        """
        pairs = paired(text, "" if continuation is None else continuation)
        examples = [self.example(a, None if continuation is None else b) for a, b in pairs]
        if not examples:
            raise UserError("There is no text to trace.")
        batch = batch_of(examples)
        if backward and not batch.target_count:
            raise UserError("One token has no loss. Give a longer text, or a continuation.")
        model = self.model if backward else self.fast_model()
        x, y = (part.to(next(model.parameters()).device) for part in (batch.x, batch.y))
        with explaining_out_of_memory("Try a shorter text, or only some `names`."):
            patterns = [names] if isinstance(names, str) else names
            trace = trace_pass(model, self.config.model, x, y, patterns, backward)
        trace.tokens = [[*map(self.tokenizer.label, ids)] for ids, _ in examples]
        return trace

    def edit(self, changes: Mapping[str, Change]) -> AbstractContextManager[None]:
        """Inside a `with` block, each named tensor is replaced by what its function returns."""
        return self._edited(Edit(partial(editing, changes=changes), needs_whole_text=True))

    def ablate(self, *parts: str) -> AbstractContextManager[None]:
        """Inside a `with` block, these heads ('9.6') and sublayers ('9.mlp') give zeros."""
        return self._edited(Edit(partial(ablating, config=self.config.model, parts=parts)))

    @contextmanager
    def _edited(self, edit: Edit) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(edit.install(self._network))
            self._edits[hooks] = edit
            try:
                yield
            finally:
                del self._edits[hooks]

    def options(self, **given: Any) -> SampleConfig:
        """This model's sampling defaults, with `given` on top."""
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        if any(edit.needs_whole_text for edit in [*self._edits.values()]):
            given.setdefault("cache", False)
        values = self.config.sample.model_dump() | given
        if values["num_samples"] is None:
            values["num_samples"] = LIST_SAMPLES if self.config.data.format == "lines" else 1
        try:
            return SampleConfig.model_validate(values)
        except ValidationError as error:
            problems = (f"{detail['loc'][0]} {describe(detail)}" for detail in error.errors())
            raise UserError("\n".join(problems)) from None

    def prompt_ids(self, prompt: str) -> list[int]:
        """What the model reads for a prompt: framed as in training, and never empty."""
        return prompts.encode(prompt, self.config, self.tokenizer)

    def example(self, text: str | None, continuation: str | None = None) -> tuple[Ids, Ids]:
        """x and y for a text, as in training. x holds all that the model reads for that prompt.

        Without a text, or if an answer is needed and none is given, the model writes its own.
        """
        block_size, data = self.config.model.block_size, self.config.data
        end = [] if self.tokenizer.boundary is None else [self.tokenizer.boundary]
        given = self.prompt_ids(self.config.sample.prompt if text is None else text)
        if continuation is not None:
            scored = prompts.encode_continuation(continuation, self.tokenizer)
        elif text is None or data.has_responses:
            own = self.sample(text, num_samples=1, max_new_tokens=OWN_TEXT_TOKENS, seed=0)[0]
            given = given[-block_size:]  # a long prompt loses its start
            scored = (own.ids + end * (not own.is_cut))[: block_size + 1 - len(given)]
        else:
            scored = end * (data.format == "lines")
        ids = [*given, *scored]
        if len(ids) > block_size + 1:
            raise UserError(f"The text gives {len(ids)} tokens, and {block_size + 1} are the most.")
        first_target = 1 if continuation is None and not data.has_responses else len(given)
        x = ids[: max(len(ids) - 1, len(given))][:block_size]
        y = [IGNORED] * (first_target - 1) + ids[first_target:] + [IGNORED]
        return np.array(x), np.array(y[: len(x)])

    def count_new(self, samples: list[Sample]) -> int | None:
        """How many of a list model's samples its data does not hold. None if that is unknown."""
        if self.known_items is None:
            return None
        hashes = [content_hash((sample.prompt + sample.text).strip()) for sample in samples]
        return int(np.isin(hashes, self.known_items.numpy(), invert=True).sum())

    def show(self, sample: Sample) -> str:
        """A sample as it reads: a pair's response alone, and otherwise with its prompt."""
        return prompts.echo(sample.prompt, self.config) + sample.text

    def write(
        self, samples: list[Sample], options: SampleConfig, kept: PrefixCache | None = None
    ) -> Iterator[str]:
        """Fill in the samples, a batch at a time. Yield the text of each token, which may be ''."""
        if options.cache and not kept and not self.cache_works():
            options = options.model_copy(update={"cache": False})
        with explaining_out_of_memory("Try fewer samples."), yielding_to_busy_neighbours():
            model = kept.model if kept else self.fast_model(for_decoding=True)
            writer = Writer(model, self.tokenizer, self.config, options, self.evaluating, kept)
            yield from writer.write(samples)

    def cache_works(self) -> bool:
        with self.evaluating():
            return cache_works(self._network, self.config.model, self.tokenizer.vocab_size)
