"""Choosing a device. torch.cuda is made to answer as it would with each card and build."""

import shutil
from contextlib import nullcontext

import pytest
import torch

from mingpt.config import Component, load_config
from mingpt.errors import UserError
from mingpt.hardware import memory
from mingpt.hardware.devices import choose_device, choose_precision, peak_flops

V100, A100 = ("Tesla V100-SXM2-16GB", (7, 0)), ("NVIDIA A100-SXM4-80GB", (8, 0))
CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def install(monkeypatch):
    def cards(*cards, build=CUDA_13):
        def card(device):
            return cards[getattr(device, "index", device)]

        for name, answer in {
            "is_available": lambda: bool(cards),
            "device_count": lambda: len(cards),
            "get_arch_list": build.split,
            "get_device_name": lambda device: card(device)[0],
            "get_device_capability": lambda device: card(device)[1],
            "set_device": current.append,
        }.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: bool(build))
        return current

    current = []
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda program: program)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return cards


@pytest.mark.parametrize(
    "capability, build, expected",
    [
        ((7, 0), CUDA_13, "cpu"),
        ((7, 0), "sm_60 sm_70", "cuda"),
        ((8, 9), CUDA_13, "cuda"),
        ((12, 0), "sm_80 sm_90", "cpu"),
        ((12, 0), "sm_80 compute_90", "cuda"),
        ((10, 3), "sm_100a compute_90a", "cpu"),
        ((10, 3), "sm_100f", "cuda"),
    ],
)
def test_auto_takes_a_card_only_if_there_are_kernels_for_it(install, capability, build, expected):
    install(("card", capability), build=build)
    assert choose_device().type == expected


def test_a_card_without_kernels_is_named_once_and_passed_over(install, capsys):
    install(V100)
    assert choose_device().type == choose_device().type == "cpu"
    assert capsys.readouterr().err.count("no kernels for the Tesla V100") == 1
    install(V100, A100)
    assert str(choose_device()) == "cuda:1"
    with pytest.raises(UserError, match="cuda:1 or cpu.*no kernels for the Tesla V100"):
        choose_device("cuda:0")


def test_a_build_without_cuda_is_named_only_beside_a_wanted_gpu(install, monkeypatch, capsys):
    install(build="")
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        choose_device()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "which", lambda program: None)
        choose_device()
    choose_device("cpu")
    assert capsys.readouterr().err == ""
    choose_device()
    assert "built without CUDA" in capsys.readouterr().err


def test_an_old_driver_is_named(install, monkeypatch, capsys):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    install()
    monkeypatch.setattr(torch.cuda, "init", start)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML still counts the card
    assert choose_device().type == "cpu" and "too old" in capsys.readouterr().err
    with pytest.raises(UserError, match="too old"):
        choose_device("cuda")


def test_ranks_never_choose_different_kinds_of_device(install, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    install(A100, A100)
    assert str(choose_device()) == "cuda:1"
    install(A100, V100)
    with pytest.raises(UserError, match="no kernels"):
        choose_device()
    install(build="")
    monkeypatch.setattr(shutil, "which", lambda program: None)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert choose_device().type == "cpu"


def test_choosing_a_device_changes_no_setting(install):
    made_current = install(A100, A100)
    assert str(choose_device("cuda:1")) == "cuda:1"
    assert made_current == [] and torch.get_float32_matmul_precision() == "highest"


def test_precision_suits_the_chosen_card_and_not_the_current_one(monkeypatch):
    current = [torch.device("cuda:0")]
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext(current.append(device)))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current[-1].index == 0)
    assert choose_precision("auto", torch.device("cuda:1"), 1) == "float16"
    assert choose_precision("auto", torch.device("cuda:0"), 1) == "bfloat16"


@pytest.mark.parametrize(
    "name, expected",
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A100 80GB PCIe", 312e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_peak_flops_are_those_of_the_very_card(install, name, expected):
    install((name, (8, 0)))
    assert peak_flops(torch.device("cuda:0")) == expected


def test_the_memory_checks_count_unfused_logits_and_blocks_of_ones_own(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda device: 2e8)
    cpu, config = torch.device("cpu"), load_config(None, ["model.vocab_size=50257"])
    memory.require_room_for_batch(config, cpu)
    with pytest.raises(UserError, match="A batch of 16 x 128"):
        memory.require_room_for_batch(config.with_values("trainer", kernels="plain"), cpu)
    own = config.with_values("model", n_embd=2048, block_class=Component(path="own.py:Mine"))
    with pytest.raises(UserError, match="would fit"):
        memory.require_room_to_train(own.model, 4, cpu)
