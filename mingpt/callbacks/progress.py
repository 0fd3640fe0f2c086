"""The run on the terminal: a live bar, or plain lines when stderr is piped."""

import sys
import time
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar
from rich.table import Column
from rich.text import Text

from mingpt.hardware.devices import count_parameters
from mingpt.inspection.costs import training_flops_per_token
from mingpt.storage.runs import Run
from mingpt.support.terminal import SECONDS_BETWEEN_PLAIN_LINES, duration, note, printable, scaled
from mingpt.trainer import Callback, Trainer

STANDARD_METRICS = ("train_loss", "val_loss", "lr", "grad_norm", "tokens_per_second")


class Progress(Callback):
    def __init__(self, run: Run | None = None, data_description: str = "") -> None:
        self.run, self.data_description = run, data_description
        self.latest: dict[str, float] = {}
        self.speeds: list[float] = []
        self.bar: Bar | None = None

    def on_start(self, trainer: Trainer) -> None:
        size = count_parameters(trainer.model)
        trained = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
        ranks = f", on {trainer.ranks.count} ranks" if trainer.ranks.count > 1 else ""
        facts = {
            "run": self.run,
            "data": self.data_description,
            "model": f"{size:,} parameters" + (f", {trained:,} trained" if trained < size else ""),
            "device": f"{trainer.runtime}{ranks}",
        }
        note("\n".join(f"{name:7}{fact}" for name, fact in facts.items() if fact))
        self.first_step = trainer.step
        self.started = self.last_line = time.monotonic()
        if sys.stderr.isatty() and trainer.ranks.is_first:
            self.bar = Bar(
                BarColumn(bar_width=None, table_column=Column(ratio=1)),
                TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                transient=True,
                expand=True,
                refresh_per_second=4,
                redirect_stdout=sys.stdout.isatty(),
            )
            self.task = self.bar.add_task("starting", total=trainer.settings.max_iters)
            self.bar.start()

    def on_record(self, trainer: Trainer) -> None:
        self.latest |= trainer.metrics
        if "tokens_per_second" in trainer.metrics:
            self.speeds.append(trainer.metrics["tokens_per_second"])
        if self.bar:
            self.bar.update(self.task, completed=trainer.step, description=self._line(trainer))
        is_overdue = time.monotonic() - self.last_line > SECONDS_BETWEEN_PLAIN_LINES
        if "val_loss" in trainer.metrics or (is_overdue and not self.bar):
            self.last_line = time.monotonic()
            extras = [
                f"{k} {v:.4g}" for k, v in trainer.metrics.items() if k not in STANDARD_METRICS
            ]
            note("  ".join([self._line(trainer), *extras]))

    def _line(self, trainer: Trainer) -> str:
        total, latest = trainer.settings.max_iters, self.latest
        parts = [f"{trainer.step:>{len(str(total))}}/{total}"]
        formats = {"train_loss": "loss {:.3f}", "val_loss": "val {:.3f}", "lr": "lr {:.1e}"}
        parts += [text.format(latest[key]) for key, text in formats.items() if key in latest]
        if "tokens_per_second" in latest:
            parts.append(f"{scaled(latest['tokens_per_second'])} tok/s")
        if trainer.step > self.first_step and not trainer.is_last_step:
            pace = (time.monotonic() - self.started) / (trainer.step - self.first_step)
            parts.append(f"{duration(pace * (total - trainer.step))} left")
        return "  ".join(parts)

    def show_sample(self, step: int, text: str) -> None:
        quoted = "\n".join(f"  | {line}" for line in printable(text).split("\n"))
        if self.bar:
            with suppress(OSError):
                self.bar.console.print(Text(quoted, style="cyan"))
        else:
            note(quoted)

    def on_finish(self, trainer: Trainer) -> None:
        if self.bar:
            with suppress(OSError):  # the terminal may have been closed
                self.bar.stop()
            self.bar = None

    def on_train_end(self, trainer: Trainer) -> None:
        self.on_finish(trainer)  # the closing work has bars of its own
        if trainer.stopping.reason:
            note(f"Stopped at step {trainer.step}: {trainer.stopping.reason}.")
        if self.speeds:
            speed = sorted(self.speeds)[len(self.speeds) // 2]
            parts = [duration(time.monotonic() - self.started), f"{scaled(speed)} tokens/s"]
            length = trainer.config.sequence_length
            if flops := speed * training_flops_per_token(trainer.model, length):
                parts.append(scaled(flops, "FLOP/s"))
                if peak := trainer.runtime.peak_flops:
                    parts.append(f"{flops / (peak * trainer.ranks.count):.0%} of the cards' peak")
            note(f"Trained for {', '.join(parts)}.")
