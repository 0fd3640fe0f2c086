import copy

import pytest
import torch
from conftest import ARCHS, random_gpt
from torch.testing import assert_close

from mingpt.config import OptimizerConfig
from mingpt.optim import learning_rate_factor, make_optimizer, parameter_groups


@pytest.mark.parametrize("arch", ARCHS)
def test_each_parameter_is_in_one_group_and_only_matrices_decay(arch):
    model = random_gpt(arch)
    groups = parameter_groups(model, OptimizerConfig())
    assert sorted(id(p) for g in groups for p in g["params"]) == sorted(map(id, model.parameters()))
    for group in groups:
        for key in group["names"]:
            is_matrix = key.endswith(
                ("c_attn.weight", "c_in.weight", "c_proj.weight", "c_fc.weight")
            )
            assert (group["weight_decay"] > 0) == (is_matrix or key == "lm_head.weight")
            assert (group["role"] == "matrix") == is_matrix


@pytest.mark.parametrize(
    "schedule, expected",
    [
        ("cosine", [0.1, 1, 1, 0.8682, 0.55, 0.1, 0.1]),
        ("linear", [0.1, 1, 1, 0.775, 0.55, 0.1, 0.1]),
        ("constant", [0.1, 1, 1, 1, 1, 1, 1]),
        ("wsd", [0.1, 1, 1, 1, 0.85, 0.1, 0.1]),
    ],
)
def test_schedules(schedule, expected):
    config = OptimizerConfig(
        schedule=schedule, warmup_iters=10, decay_iters=110, decay_fraction=0.6
    )
    factors = [learning_rate_factor(step, 500, config) for step in (0, 9, 10, 35, 60, 110, 400)]
    assert factors == pytest.approx(expected, abs=1e-4)


def moves_beside(name, make_reference, steps=4):
    """How far each weight moves under our optimiser and under a reference, on equal gradients."""
    torch.manual_seed(0)
    start = torch.nn.Sequential(*(torch.nn.Linear(a, b, False) for a, b in [(8, 24), (24, 8)] * 2))
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    config = OptimizerConfig(name=name, learning_rate=0.01)
    optimizers = make_optimizer(ours, config), make_reference(theirs.parameters())
    for _ in range(steps):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    flat = torch.nn.utils.parameters_to_vector
    return [flat(model.parameters()) - flat(start.parameters()) for model in (ours, theirs)]


def test_adamw_equals_torch():
    assert_close(
        *moves_beside("adamw", lambda p: torch.optim.AdamW(p, 0.01, (0.9, 0.95), 1e-8, 0.1))
    )


def test_muon_equals_torch_up_to_its_bfloat16():
    ours, theirs = moves_beside(
        "muon", lambda p: torch.optim.Muon(p, 0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_lion_by_hand():
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 1.0]])
    config = OptimizerConfig(name="lion", learning_rate=0.1, betas=(0.9, 0.5), weight_decay=0.5)
    optimizer = make_optimizer(layer, config)
    for grad in ([2.0, -2.0], [-8.0, 10.0]):  # momentum outweighs the first reversal only
        layer.weight.grad = torch.tensor([grad])
        optimizer.step()
    assert layer.weight[0].tolist() == pytest.approx([0.85 * 0.95 - 0.1, 1.05 * 0.95 - 0.1])


def test_lr_scale_goes_by_role():
    config = OptimizerConfig(learning_rate=2, lr_scale={"embedding": 5, "head": 0})
    optimizer = make_optimizer(random_gpt("llama"), config)
    rates = {group["role"]: group["lr"] for group in optimizer.param_groups}
    assert rates == {"matrix": 2, "embedding": 10, "head": 0, "vector": 2}
