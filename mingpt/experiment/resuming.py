"""Which changes a run can take when it resumes, and which would make it another run."""

from mingpt.config import Config
from mingpt.data.tokenizers import UnknownCharacters
from mingpt.errors import UserError
from mingpt.experiment.building import Experiment, assemble
from mingpt.storage import checkpoint
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.runs import Run
from mingpt.support.terminal import note, quote

# With another `eval_tokens`, `best` would compare two subsets.
FIXED_KEYS = (
    "model.",
    "optimizer.name",
    "data.format",
    "data.tokenizer",
    "data.vocab_size",
    "trainer.eval_tokens",
)
FREE_MODEL_KEYS = ("model.dropout", "model.attention", "model.class")


def reassemble(config: Config, saved: Checkpoint | None, run: Run) -> Experiment:
    """The experiment where `saved` left off, with each change announced or refused."""
    best = run.checkpoint("best")
    earlier = saved or (checkpoint.read(best) if best.exists() else None)
    if earlier is None:
        return assemble(config)

    before, after = earlier.config.flat(), config.flat()
    changes = {key: f"{key}: {before[key]} -> {after[key]}" for key in before}
    changes = {key: text for key, text in changes.items() if before[key] != after[key]}
    if saved and saved.step > config.trainer.max_iters:
        raise UserError(f"{run} is at step {saved.step}, so trainer.max_iters cannot be lower.")
    fork = quote(f"model.init_from={run.folder.as_posix()}")
    advice = f"To build on its weights in a new run: mingpt train CONFIG {fork}"
    fixed = [key for key in changes if key.startswith(FIXED_KEYS) and key not in FREE_MODEL_KEYS]
    if refused := [changes[key] for key in fixed]:
        raise UserError(f"{run} cannot resume with {', '.join(refused)}. {advice}")
    source = config.data.dataset.path if config.data.dataset else config.data.source
    data_changed = UserError(f"The data ({source}) has changed since {run} began. {advice}")
    try:
        experiment = assemble(config, saved)
    except UnknownCharacters as error:
        raise data_changed from error
    if experiment.data.fingerprint != earlier.data_fingerprint:
        raise data_changed
    for text in changes.values():
        note(f"Changed {text}")
    return experiment
