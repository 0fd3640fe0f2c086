"""What `mingpt eval` scores: a model's own validation split, a config's, or a whole file."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from mingpt.config import Config, DataConfig, load_config
from mingpt.data.columns import MissingField
from mingpt.data.corpus import Corpus, prepare
from mingpt.data.datasets import ExampleDataset
from mingpt.data.tokenizers import Tokenizer, UnknownCharacters
from mingpt.data.training_data import load_data, note_long_examples
from mingpt.errors import UserError


def dataset_to_score(
    trained: Config,
    tokenizer: Tokenizer,
    fingerprint: str | None,
    data: str | Path | None,
    block_size: int | None,
    config: str | Path | None,
    encoding: str | None,
    needs_answers: bool,
) -> tuple[Any, Config]:
    """The dataset, and the config that it was read by.

    The first three arguments describe the model. The others are those of `evaluate`.
    """
    longest = trained.model.block_size
    if block_size is not None and not 1 <= block_size <= longest:
        raise UserError(f"The block size must be from 1 to this model's {longest}.")
    chosen = load_config(config) if config else trained
    length = block_size or min(longest, chosen.sequence_length)
    chosen = chosen.with_values("model", block_size=length)
    chosen = chosen.with_values("trainer", sequence_length=None)
    if encoding or (data is not None and not config):  # a new file need not be saved as the old
        checked = load_config(None, [f"data.encoding={encoding or 'utf-8'}"]).data.encoding
        chosen = chosen.with_values("data", encoding=checked)

    if needs_answers and data is not None and chosen.data.format == "text":
        # A model that has not been fine-tuned yet is asked as it would be afterwards.
        chosen = chosen.with_values("data", format="chat" if tokenizer.chat_template else "pairs")

    if data is not None:
        dataset = _whole_file(data, chosen.data, tokenizer).dataset("val", length)
        if not len(dataset):
            raise UserError(f"{data} has nothing to score: that needs 2 tokens or 1 example.")
        if isinstance(dataset, ExampleDataset):
            note_long_examples(dataset)
    elif config:
        dataset = load_data(chosen, tokenizer).val
    else:
        dataset = _own_validation_split(chosen, tokenizer, fingerprint)

    return dataset, chosen


def _whole_file(path: str | Path, config: DataConfig, tokenizer: Tokenizer) -> Corpus:
    """A file that lacks the fields of the training data may have the usual names instead."""
    config = config.model_copy(update={"source": str(path), "val_source": None})
    try:
        return prepare(config, tokenizer, whole=True)
    except MissingField:
        usual = DataConfig().model_dump(
            include={"text_field", "prompt_field", "response_field", "messages_field"}
        )
        with suppress(MissingField):
            return prepare(config.model_copy(update=usual), tokenizer, whole=True)
        raise


def _own_validation_split(config: Config, tokenizer: Tokenizer, fingerprint: str | None) -> Any:
    if config.data.dataset:
        raise UserError(
            "This model's data comes from a class, and a checkpoint never runs code. Name the "
            "config that defines it: --config RUN/config.yaml"
        )
    advice = "Give --data FILE to score a file, or --config CONFIG to score its validation split."
    if config.data.source is None:
        raise UserError(f"This model has no validation split of its own. {advice}")
    changed = UserError(
        f"{config.data.source_name} has changed since this model was trained. {advice}"
    )
    try:
        data = load_data(config, tokenizer)
    except UnknownCharacters as error:
        raise changed from error
    except UserError as error:
        raise UserError(f"{error} {advice}") from error
    if data.fingerprint != fingerprint:
        raise changed
    return data.val
