"""What a model can do before its first step."""

import math
import random

import pytest
import torch
from conftest import assert_same_weights, write

from mingpt.config import ModelConfig, load_config
from mingpt.experiment import counted_start
from mingpt.experiment.building import assemble
from mingpt.model import GPT
from mingpt.tensors.holding import attention_weights

COUNTS = ["model.arch=hybrid", "model.embedding_init=counts", "model.n_embd=32"]


@pytest.mark.parametrize("heads", [{"n_head": 1}, {"n_head": 2, "n_kv_head": 1}])
def test_a_new_hybrid_attends_to_what_followed_the_present_token(heads):
    torch.manual_seed(0)
    model = GPT(ModelConfig(arch="hybrid", n_layer=2, n_embd=128, vocab_size=500, **heads))
    ids = torch.randperm(500)[:20].repeat(2)
    (weights,) = attention_weights(model, ids[None]).values()
    assert (weights[0, 0, 20:39].argmax(-1) == torch.arange(1, 20)).float().mean() > 0.7


def chain_of_letters(length=20_000):
    """Each letter is followed by one of the next two, so the best loss is ln 2 and not ln 20."""
    steps = random.Random(0).choices([1, 2], k=length)
    return "".join(chr(97 + place % 20) for place in torch.tensor(steps).cumsum(0).tolist())


def first_loss(*overrides):
    experiment = assemble(load_config("tiny.yaml", overrides))
    x, y, _ = experiment.data.val.batch(torch.arange(50).numpy())
    return experiment.model(x, y)[1].item()


@pytest.mark.parametrize("arch", ["hybrid", "llama", "modern"])
def test_counts_give_much_of_a_bigram_model_at_step_0(arch):
    write("text.txt", chain_of_letters())
    assert first_loss(f"model.arch={arch}") == pytest.approx(math.log(20), abs=0.05)
    assert first_loss(*COUNTS, f"model.arch={arch}") < math.log(20) / 2


def test_large_data_is_sampled_and_rare_tokens_are_left_out(monkeypatch):
    write("text.txt", chain_of_letters() + "xyz")
    monkeypatch.setattr(counted_start, "MAX_TOKENS", 2**13)
    monkeypatch.setattr(counted_start, "MAX_TYPES", 20)
    assert first_loss(*COUNTS) < 0.6 * math.log(20)  # fewer counts are smoothed more


def test_counts_repeat_and_need_a_head_of_their_own(command):
    models = (assemble(load_config("tiny.yaml", COUNTS)).model for _ in range(2))
    assert_same_weights(*(model.state_dict() for model in models))
    command("train", "tiny.yaml", "model.embedding_init=counts").refused("tie_head is false")
    write("text.txt", "a" * 500)
    assert command("train", "tiny.yaml", *COUNTS).code == 0
