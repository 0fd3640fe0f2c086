"""Parameter groups, the learning rate of each step, and three update rules."""

import math
from collections import defaultdict
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from mingpt.config import Config, OptimizerConfig

Group = dict[str, Any]
ROLES = ("matrix", "embedding", "head", "vector")


def learning_rate_factor(step: int, config: OptimizerConfig, max_iters: int) -> float:
    """The share of the peak rate for the update that follows `step` finished ones."""
    if step < config.warmup_iters:
        return (step + 1) / config.warmup_iters
    decay_steps = (config.decay_iters or max_iters) - config.warmup_iters
    progress = min(1.0, (step - config.warmup_iters) / max(1, decay_steps))
    height = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "wsd": min(1.0, (1 - progress) / config.decay_fraction),
    }[config.schedule]
    return config.min_lr_fraction + (1 - config.min_lr_fraction) * height


def peak_learning_rate(model: nn.Module, config: Config) -> float:
    if config.optimizer.learning_rate is not None:
        return config.optimizer.learning_rate
    if config.model.init_from:
        rate = 1e-3 if config.model.lora else 1e-4
    else:  # a wider layer sums more updates into each output
        widths = [min(p.shape) for p in model.parameters() if p.dim() == 2]
        rate = min(5e-3, 0.3 / median(widths or [1]))
    return float(f"{rate / 5 if config.optimizer.name == 'lion' else rate:.2g}")


def role_of(name: str, model: nn.Module) -> str:
    owner = name.rpartition(".")[0]
    if model.get_parameter(name).dim() < 2:
        return "vector"
    if isinstance(model.get_submodule(owner), nn.Embedding):
        return "embedding"
    return "head" if owner.rpartition(".")[2] in ("lm_head", "head") else "matrix"


def parameter_groups(model: nn.Module, config: OptimizerConfig) -> list[Group]:
    """One group for each role. A tied matrix is listed once, under the name that comes first."""
    members: dict[str, dict[str, Tensor]] = {role: {} for role in ROLES}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            members[role_of(name, model)][name] = parameter
    scales: dict[Any, float] = config.lr_scale
    return [
        {
            "role": role,
            "names": list(parameters),
            "params": list(parameters.values()),
            "rule": "adamw" if config.name == "muon" and role != "matrix" else config.name,
            "weight_decay": config.weight_decay if role in ("matrix", "head") else 0.0,
            "lr_scale": scales.get(role, 1.0),
            "lr": 0.0,
        }
        for role, parameters in members.items()
        if parameters
    ]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of [N, rows, columns ≥ rows] towards 1, by Newton-Schulz steps."""
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT  # [N, rows, rows]
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Optimizer:
    """Applies each group's rule, at the group's `lr`.

    It has the `param_groups` and `step` of a `torch.optim.Optimizer` without being one: building
    one imports PyTorch's compiler, which takes a second.
    """

    def __init__(
        self, model: nn.Module, config: OptimizerConfig, muon_dtype: torch.dtype = torch.float32
    ) -> None:
        self.config = config
        self.muon_dtype = muon_dtype
        self.param_groups = parameter_groups(model, config)
        self.state: dict[str, dict[str, Tensor]] = {}  # by parameter name
        for group in self.param_groups:
            for name, parameter in zip(group["names"], group["params"], strict=True):
                self.state[name] = {"mean": torch.zeros_like(parameter)}
                if group["rule"] == "adamw":
                    self.state[name]["square_mean"] = torch.zeros_like(parameter)
                    self.state[name]["steps"] = torch.zeros((), device=parameter.device)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate * group["lr_scale"]

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        rules = {"adamw": self._adamw, "lion": self._lion, "muon": self._muon}
        for group in self.param_groups:
            members = zip(group["names"], group["params"], strict=True)
            live = [(p, p.grad, self.state[name]) for name, p in members if p.grad is not None]
            if live:
                rules[group["rule"]](live, group["lr"], group["weight_decay"])

    def _adamw(self, live: list[Any], lr: float, decay: float) -> None:
        """Each number moves by its gradient's running mean over its running root mean square."""
        parameters, grads, states = map(list, zip(*live, strict=True))
        adamw(
            parameters,
            grads,
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["square_mean"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["steps"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )

    def _lion(self, live: list[Any], lr: float, decay: float) -> None:
        """Each number moves by exactly the rate, against the sign of its averaged gradient."""
        beta1, beta2 = self.config.betas
        for parameter, grad, state in live:
            direction = state["mean"].lerp(grad, 1 - beta1).sign_()
            parameter.mul_(1 - lr * decay).sub_(direction, alpha=lr)
            state["mean"].lerp_(grad, 1 - beta2)

    def _muon(self, live: list[Any], lr: float, decay: float) -> None:
        """Each matrix moves equally far along all the directions of its averaged gradient."""
        momentum = self.config.momentum
        by_shape = defaultdict(list)  # matrices of one shape are orthogonalised in one batch
        for parameter, grad, state in live:
            state["mean"].lerp_(grad, 1 - momentum)
            direction = grad.lerp(state["mean"], momentum).flatten(1)  # Nesterov's look ahead
            by_shape[direction.shape].append((parameter, direction))
        for (rows, columns), members in by_shape.items():
            directions = torch.stack([direction for _, direction in members]).to(self.muon_dtype)
            is_tall = rows > columns
            updates = orthogonalise(directions.mT).mT if is_tall else orthogonalise(directions)
            # This gives the update the size that AdamW's has, so one rate serves both.
            size = 0.2 * math.sqrt(max(rows, columns))
            for (parameter, _), update in zip(members, updates, strict=True):
                parameter.mul_(1 - lr * decay).sub_(update.reshape_as(parameter), alpha=lr * size)

    def load_state(self, saved: dict[str, dict[str, Tensor]]) -> None:
        for name, state in self.state.items():
            for kind, tensor in state.items():
                tensor.copy_(saved[name][kind])
