"""One weight's update, line by line, so that a reader can check it with a calculator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mingpt.loop.update_rules import Lion, Muon
from mingpt.trainer import Trainer


class Line(NamedTuple):
    meaning: str
    formula: str
    values: Tensor  # in the shape of the weight


class WeightUpdate:
    """Make one just before the optimiser's step, and read it afterwards.

    The weights, the gradient and the optimiser's state are read from the real step. The lines
    between them are worked out here.
    """

    def __init__(self, trainer: Trainer, name: str) -> None:
        self.name, self.optimizer = name, trainer.optimizer
        self.weight = weight = trainer.model.get_parameter(name)
        self.before = weight.detach().clone()
        self.clipped = None if weight.grad is None else weight.grad.clone()
        self.state_before = {key: value.clone() for key, value in self._state().items()}
        groups = (g for g in self.optimizer.param_groups if any(p is weight for p in g["params"]))
        self.group: dict[str, Any] = dict(next(groups, {}))  # its rate moves on after the step
        self.norm, self.limit = float(trainer.grad_norm), trainer.settings.grad_norm_clip
        self.clip_factor = min(1.0, self.limit / (self.norm + 1e-6)) if self.limit else 1.0

    @property
    def gradient(self) -> Tensor | None:
        """Before clipping. None for a weight that is frozen, or that the loss does not use."""
        return None if self.clipped is None else self.clipped / self.clip_factor

    def _state(self) -> dict[str, Tensor]:
        entries = self.optimizer.state.get(self.weight, {}).items()
        return {k: v for k, v in entries if torch.is_tensor(v) and v.shape == self.weight.shape}

    def explained(self) -> tuple[str, list[Line]]:
        """The optimiser's settings, and the steps from the old weight to the new."""
        assert self.clipped is not None and self.gradient is not None
        clipping = f"min(1, {self.limit:g} / {self.norm:.7g})" if self.limit else "1: no clipping"
        lines = [
            Line("weight before", "w", self.before),
            Line("gradient", "∂loss/∂w", self.gradient),
            Line("clip factor", f"c = {clipping}", torch.full_like(self.before, self.clip_factor)),
            Line("clipped gradient", "g = c · ∂loss/∂w", self.clipped),
        ]
        kind, group = type(self.optimizer), self.group
        is_plain_adamw = kind is torch.optim.AdamW and not (group["amsgrad"] or group["maximize"])
        if kind is Muon and group["role"] == "matrix":
            settings, middle = self._muon(self.clipped)
        elif kind is Muon or is_plain_adamw:
            settings, middle = self._adamw()
        elif kind is Lion:
            settings, middle = self._lion(self.clipped)
        else:
            settings, middle = self._any_optimizer()
            return settings, [*lines, *middle, Line("weight after", "", self.weight.detach())]
        return f"{settings}, lr = {group['lr']:.7g}, λ = {group['weight_decay']:g}", [
            *lines,
            *middle,
            Line("weight decay", "d = lr · λ · w", self._decay()),
            Line("weight after", "w - s - d", self.weight.detach()),
        ]

    def _decay(self) -> Tensor:
        return self.group["lr"] * self.group["weight_decay"] * self.before

    def _moment(self, key: str, meaning: str, letter: str, formula: str) -> list[Line]:
        before = self.state_before.get(key, torch.zeros_like(self.before))
        return [
            Line(f"{meaning} before", f"{letter}0", before),
            Line(meaning, f"{letter} = {formula}", self._state()[key]),
        ]

    def _adamw(self) -> tuple[str, list[Line]]:
        (beta1, beta2), eps = self.group["betas"], self.group.get("eps", 1e-8)
        t = int(self.optimizer.state[self.weight]["step"])
        m = self._state()["exp_avg"] / (1 - beta1**t)
        v = self._state()["exp_avg_sq"] / (1 - beta2**t)
        return f"AdamW at t = {t}: β1 = {beta1:g}, β2 = {beta2:g}, ε = {eps:g}", [
            *self._moment("exp_avg", "first moment", "m", "β1 · m0 + (1 - β1) · g"),
            *self._moment("exp_avg_sq", "second moment", "v", "β2 · v0 + (1 - β2) · g²"),
            Line("m without its bias", "m' = m / (1 - β1^t)", m),
            Line("v without its bias", "v' = v / (1 - β2^t)", v),
            Line("step", "s = lr · m' / (√v' + ε)", self.group["lr"] * m / (v.sqrt() + eps)),
        ]

    def _lion(self, g: Tensor) -> tuple[str, list[Line]]:
        beta1, beta2 = self.group["betas"]
        before, after = self._moment("exp_avg", "moment", "m", "β2 · m0 + (1 - β2) · g")
        direction = before.values.lerp(g, 1 - beta1)
        return f"Lion: β1 = {beta1:g}, β2 = {beta2:g}", [
            before,
            after,
            Line("direction", "u = β1 · m0 + (1 - β1) · g", direction),
            Line("step", "s = lr · sign(u)", self.group["lr"] * direction.sign()),
        ]

    def _muon(self, g: Tensor) -> tuple[str, list[Line]]:
        momentum, longest = self.group["momentum"], max(self.before.flatten(1).shape)
        before, after = self._moment("exp_avg", "moment", "m", "μ · m0 + (1 - μ) · g")
        direction = after.values.lerp(g, 1 - momentum)
        step = self.before - self._decay() - self.weight.detach()
        size = self.group["lr"] * 0.2 * longest**0.5
        return f"Muon: μ = {momentum:g}", [
            before,
            after,
            Line("direction", "u = μ · m + (1 - μ) · g", direction),
            Line("orthogonalised", "o: from the whole matrix u", step / size),
            Line("step", f"s = lr · 0.2 · √{longest} · o", step),
        ]

    def _any_optimizer(self) -> tuple[str, list[Line]]:
        lines = []
        for key, value in self._state().items():
            if key in self.state_before:
                lines.append(Line(f"{key} before", "", self.state_before[key]))
            lines.append(Line(key, "", value))
        lines.append(Line("change", "", self.weight.detach() - self.before))
        settings = (f"{key} = {self.group[key]}" for key in self.optimizer.defaults)
        return f"{type(self.optimizer).__name__}: {', '.join(settings)}", lines
