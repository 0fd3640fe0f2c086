"""The errors that reach users as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class MingptError(Exception):
    exit_code = 1


class UserError(MingptError):
    """Something that the user can mend. The message names the cause and the fix."""

    exit_code = 2


class RunFailed(MingptError):
    """A run could not go on. What it had saved is intact."""


class Diverged(RunFailed):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged: a NaN or an infinity appeared at step {step}. The saved "
            "checkpoints are from before it. Try a lower optimizer.learning_rate."
        )


class Interrupted(MingptError):
    """A signal paused the run, which is saved. The message holds the command that resumes it."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice comes close."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
