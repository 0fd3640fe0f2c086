"""Two optimisers besides AdamW. Both take the groups that `optim.parameter_groups` makes."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

Group = dict[str, Any]


class _GroupByGroup(Optimizer):
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                parameters = [p for p in group["params"] if p.grad is not None]
                for parameter in parameters:
                    if "exp_avg" not in self.state[parameter]:
                        self.state[parameter]["exp_avg"] = torch.zeros_like(parameter)
                self.update(parameters, group)
        return loss

    def update(self, parameters: list[Any], group: Group) -> None:
        raise NotImplementedError


class Lion(_GroupByGroup):
    """Each number moves by exactly the rate, against the sign of its averaged gradient."""

    def __init__(self, groups: list[Group], betas: tuple[float, float]) -> None:
        super().__init__(groups, {"betas": betas})

    def update(self, parameters: list[Any], group: Group) -> None:
        lr, (beta1, beta2) = group["lr"], group["betas"]
        for parameter in parameters:
            average = self.state[parameter]["exp_avg"]
            direction = average.lerp(parameter.grad, 1 - beta1).sign_()
            parameter.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
            average.lerp_(parameter.grad, 1 - beta2)


class Muon(_GroupByGroup):
    """Each matrix moves equally far along all the directions of its averaged gradient.

    The other groups take AdamW's step. `torch.optim.Muon` has no such groups, and it works on one
    matrix at a time in bfloat16, which is slow on most CPUs.
    """

    def __init__(
        self, groups: list[Group], betas: tuple[float, float], momentum: float, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {"betas": betas, "momentum": momentum})
        self.dtype = dtype

    def update(self, parameters: list[Any], group: Group) -> None:
        if group.get("role") != "matrix":
            self._adamw(parameters, group)
            return
        lr, momentum = group["lr"], group["momentum"]
        by_shape = defaultdict(list)  # matrices of one shape are orthogonalised in one batch
        for parameter in parameters:
            average = self.state[parameter]["exp_avg"].lerp_(parameter.grad, 1 - momentum)
            direction = parameter.grad.lerp(average, momentum).flatten(1)  # Nesterov momentum
            by_shape[direction.shape].append((parameter, direction))
        for (rows, columns), members in by_shape.items():
            directions = torch.stack([direction for _, direction in members]).to(self.dtype)
            is_tall = rows > columns
            updates = orthogonalise(directions.mT).mT if is_tall else orthogonalise(directions)
            # This gives the update the size that AdamW's has, so one rate serves both.
            size = 0.2 * math.sqrt(max(rows, columns))
            for (parameter, _), update in zip(members, updates, strict=True):
                parameter.mul_(1 - lr * group["weight_decay"])
                parameter.sub_(update.reshape_as(parameter), alpha=lr * size)

    def _adamw(self, parameters: list[Any], group: Group) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if "step" not in state:
                state["step"] = parameter.new_zeros(())
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["step"] = state["step"].to(parameter.device)  # loading leaves it on the CPU
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of [N, rows, columns ≥ rows] towards 1, by Newton-Schulz steps."""
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT  # [N, rows, rows]
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x
