"""`lm.trace` and `lm.logprob`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import ARCHS, prose, random_lm, write
from their_models import their_model
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import mingpt
from mingpt.errors import UserError
from mingpt.inference import logprobs
from mingpt.model import GPT

TEXT = "the king"


@pytest.mark.parametrize("arch", ARCHS)
def test_the_names_and_shapes_are_those_of_the_command(arch, command):
    run = mingpt.train("tiny.yaml", [f"model.arch={arch}", "trainer.max_iters=2"])
    rows = command("trace", run, "--text", TEXT, "--json").json()
    printed = {
        row["name"]: row["shape"]
        for row in rows
        if "dtype" in row and not row["name"].startswith(("update.", "generate."))
    }
    trace = mingpt.load(run).trace(TEXT)
    assert list(printed.items()) == [(name, list(t.shape)) for name, t in trace.items()]
    assert trace["x"].shape == (1, len(TEXT)) and trace.tokens == [[*"the␣king"]]


def test_the_tensors_follow_from_each_other():
    lm = random_lm()
    t = lm.trace(TEXT)
    assert_close(t["logits"], lm.model(t["x"])[0])
    scores = t["h.1.attn.q"] @ t["h.1.attn.k"].mT / 8**0.5
    assert_close(t["h.1.attn.scores"].tril(), scores.tril())
    assert_close(t["h.1.attn.weights"], t["h.1.attn.scores"].softmax(-1))
    assert_close(t["h.1.attn.output"], t["h.1.attn.weights"] @ t["h.1.attn.v"])
    assert_close(t["h.1.output"], t["h.0.output"] + t["h.1.attn.c_proj"] + t["h.1.mlp.c_proj"])
    assert float(t["loss"]) == pytest.approx(-lm.logprob("t", TEXT[1:]) / 7)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_gradient_is_the_slope_of_the_loss(arch):
    lm = random_lm(arch)
    lm.model.double()
    trace = lm.trace(TEXT, backward=True)
    generator = torch.Generator().manual_seed(0)
    for name in (name for name, tensor in trace.items() if tensor.is_floating_point()):
        nudge = 1e-7 * torch.randn(trace[name].shape, generator=generator, dtype=torch.float64)
        with lm.edit({name: nudge.add}):
            moved = lm.trace(TEXT, names="loss")["loss"] - trace["loss"]
        assert_close(moved, (trace.grads[name] * nudge).sum(), rtol=1e-3, atol=1e-14, msg=name)


def test_gradients_leave_the_model_alone_and_need_no_trainable_weights():
    lm = random_lm(dropout=0.5)
    lm.model.train()
    trace = lm.trace(TEXT, backward=True)
    assert lm.model.training and all(weight.grad is None for weight in lm.model.parameters())
    lm.model.eval()(trace["x"], trace["y"])[1].backward()
    assert_close(trace.grads["wte.weight"], lm.model.wte.weight.grad)
    lm.model.requires_grad_(False)
    with torch.inference_mode():
        frozen = lm.trace(TEXT, backward=True)
    assert_close(frozen.grads["token_embeddings"], trace.grads["token_embeddings"])


def test_a_continuation_is_all_that_is_scored():
    lm = random_lm()
    trace = lm.trace(["the k", "a"], ["ing", " fool"])
    expected = sum(lm.logprob(["the k", "a"], ["ing", " fool"])) / 8
    assert float(trace["loss"]) == pytest.approx(-expected, rel=1e-5)


def test_names_limit_what_is_kept_and_wrong_ones_get_a_suggestion():
    lm = random_lm()
    trace = lm.trace(TEXT, names=["h.*.attn.weights", "loss"], backward=True)
    assert trace.names == trace.grads.names == ["h.0.attn.weights", "h.1.attn.weights", "loss"]
    assert lm.trace(TEXT, names="h.*.output").names == ["h.0.output", "h.1.output"]
    assert "h.0.mlp.c_fc" in lm.trace(TEXT, names="h.0.*")
    assert "logits" not in trace and trace.get("logits") is None
    for wrong in (lambda: trace["h.0.atn.weights"], lambda: lm.trace("a", names="h.0.attn.weight")):
        with pytest.raises(KeyError, match="Did you mean 'h.0.attn.weights'"):
            wrong()
    for message, refused in {
        "backward=True": lambda: lm.trace(TEXT).grads,
        "One token": lambda: lm.trace("a", backward=True),
        "17 are the most": lambda: lm.trace("a" * 18),
        "left out by": lambda: trace["h.0.attn.q"],
        "strings": lambda: lm.trace(None),
        "no text": lambda: lm.trace([]),
    }.items():
        with pytest.raises(UserError, match=message):
            refused()


def test_it_shows_itself_as_a_table():
    lm = random_lm()
    lm.model.h[0].mlp.activation = nn.Sequential()
    lm.model.h[0].mlp.activation.add_module("<b>", nn.ReLU(inplace=True))
    trace = lm.trace(TEXT)
    assert trace["h.0.mlp.c_fc"].min() < 0  # the layer after it has not written over it
    assert "[B,H,T,T] = [1,4,8,8]" in repr(trace) and "inf" not in repr(trace)
    page = trace._repr_html_()
    assert page.count("<tr>") == len(trace) + 1 and "&lt;b&gt;" in page and "<b>" not in page


def test_logits_and_loss_are_what_a_subclass_returns():
    class Capped(GPT):
        def forward(self, x, y=None):
            logits = super().forward(x)[0].tanh()
            return logits, None if y is None else F.cross_entropy(logits.mT, y, ignore_index=-1)

    lm = random_lm()
    lm.model.__class__ = Capped
    trace = lm.trace("th", "e")
    assert_close(trace["logits"], trace["lm_head"].tanh())
    assert float(trace["loss"]) == pytest.approx(-lm.logprob("th", "e"))


def test_threads_get_their_own_tensors():
    lm, texts = random_lm(), ["the king", "a fool", "sleeps"] * 10
    with ThreadPoolExecutor(3) as pool:
        traces = list(pool.map(lm.trace, texts))
    for text, trace in zip(texts, traces, strict=True):
        assert_close(dict(trace), dict(lm.trace(text)))


def one_by_one(lm, prompt, continuation):
    ids, total = lm.prompt_ids(prompt), 0.0
    for token in lm.tokenizer.encode(continuation):
        total += lm.model(torch.tensor([ids]))[0][0, -1].log_softmax(-1)[token].item()
        ids.append(token)
    return total


@pytest.mark.parametrize("batch_tokens", [1024, 20])
@pytest.mark.parametrize("arch", ["gpt2", "hybrid"])
def test_logprob_in_batches_is_the_chain_rule(arch, batch_tokens, monkeypatch):
    monkeypatch.setattr(logprobs, "BATCH_TOKENS", batch_tokens)
    lm = random_lm(arch)
    prompts = ["the", "the", "a fool", "", "the", "to", "th"]
    continuations = [" ", "e", ", and", "the", " queen", "", "eo"]
    expected = list(map(one_by_one, [lm] * 7, prompts, continuations))
    assert lm.logprob(prompts, continuations) == pytest.approx(expected, abs=1e-4)
    assert lm.logprob("the", [" ", "e"]) == pytest.approx(expected[:2], abs=1e-4)
    assert lm.logprob("the", " queen") == pytest.approx(expected[4], abs=1e-4)
    assert lm.logprob([], []) == []
    with pytest.raises(UserError, match="2 prompts but 1"):
        lm.logprob(["a", "a"], ["a"])


def test_logprob_reads_long_texts_in_windows():
    lm, text = random_lm(), prose(20)
    assert lm.logprob(text, "a") == pytest.approx(one_by_one(lm, text[-16:], "a"), abs=1e-4)
    first, second = one_by_one(lm, "a", text[:16]), one_by_one(lm, text[7:16], text[16:24])
    assert lm.logprob("a", [text[:24], "t"])[0] == pytest.approx(first + second, abs=1e-4)


def test_logprob_frames_a_prompt_as_training_does(command):
    write("sums.csv", "q,a\n" + "".join(f"{n},{n + 1}\n" for n in range(20)))
    write("one.csv", "q,a\n12,13\n")
    run = mingpt.train("tiny.yaml", ["data.source=sums.csv", "data.format=pairs"])
    scored = command("eval", run, "--data", "one.csv", "--json").json()
    total = mingpt.load(run).logprob("12", "13<|endoftext|>")
    assert -total == pytest.approx(scored["loss"] * scored["tokens"], rel=1e-5)


@pytest.mark.parametrize("kind", ["pieces", "llama 3", "unigram"])
def test_logprob_puts_no_space_before_a_continuation(kind):
    theirs, tokenizer = their_model("theirs", "llama", tokenizer=kind)
    first, ids = len(tokenizer.encode("the")), torch.tensor([tokenizer.encode("the king and a")])
    log_p = theirs(ids).logits[0].log_softmax(-1)[first - 1 : -1].gather(1, ids[:, first:].T)
    total = mingpt.load("theirs").logprob("the", " king and a")
    assert total == pytest.approx(log_p.sum().item(), abs=1e-3)
