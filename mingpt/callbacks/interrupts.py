"""Ctrl-C, SIGTERM and a closed terminal pause a run at the end of its step."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

from mingpt.trainer import Callback, Trainer


class Interrupts(Callback):
    def __init__(self) -> None:
        self.earlier_handlers: dict[int, Any] = {}

    def on_start(self, trainer: Trainer) -> None:
        def pause(number: int, frame: object) -> None:
            trainer.stopping.received_signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with suppress(OSError):  # `print` must not be entered twice, and a pipe may be gone
                os.write(2, b"\nFinishing this step and saving. Ctrl-C again leaves at once.\n")

        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                is_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and not is_nohup:
                    self.earlier_handlers[number] = signal.signal(number, pause)

    def on_finish(self, trainer: Trainer) -> None:
        for number, handler in self.earlier_handlers.items():
            signal.signal(number, handler)
