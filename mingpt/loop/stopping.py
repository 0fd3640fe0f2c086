"""Ending or pausing a run on all ranks at the same step."""

from mingpt.hardware.ranks import Ranks


class Stopping:
    """A request can come at any moment, and to one rank. It takes effect at the next `agree`."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.requested_reason: str | None = None
        self.received_signal: int | None = None
        self.reason: str | None = None  # the run ends, with an evaluation as at its last step
        self.signal: int | None = None  # the run pauses, and resumes as if it never had

    def agree(self) -> None:
        request = self.requested_reason, self.received_signal
        self.reason, self.signal = self.ranks.agree(request if any(request) else None) or request
