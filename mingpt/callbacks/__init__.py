"""All that happens around the training steps. `mingpt train` uses every one of these."""

from mingpt.callbacks.history_keeper import HistoryKeeper
from mingpt.callbacks.internals import Internals
from mingpt.callbacks.interrupts import Interrupts
from mingpt.callbacks.metrics_file import MetricsFile
from mingpt.callbacks.progress import Progress
from mingpt.callbacks.samples import Samples
from mingpt.callbacks.saving import Saving
from mingpt.callbacks.tensorboard import TensorBoard
from mingpt.callbacks.validation import EarlyStopping, Validation

__all__ = [
    "EarlyStopping",
    "HistoryKeeper",
    "Internals",
    "Interrupts",
    "MetricsFile",
    "Progress",
    "Samples",
    "Saving",
    "TensorBoard",
    "Validation",
]
