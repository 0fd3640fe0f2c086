"""`lm.edit`, `lm.ablate` and `--ablate`."""

import copy

import pytest
import torch
import transformers
from conftest import ARCHS, random_lm
from their_models import their_model
from torch.testing import assert_close

import mingpt
from mingpt.errors import UserError
from mingpt.evaluation import evaluate
from mingpt.hardware.kernels import choose_kernels
from mingpt.hardware.kernels.hooks import has_hooks

GREEDY = {"temperature": 0, "max_new_tokens": 6}


def greedy_by_hand(lm, prompt):
    ids = lm.prompt_ids(prompt)
    for _ in range(GREEDY["max_new_tokens"]):
        ids.append(int(lm.model(torch.tensor([ids]))[0][0, -1].argmax()))
    return lm.tokenizer.decode(ids).removeprefix(prompt)


@pytest.mark.parametrize("arch", ["gpt2", "hybrid", "modern"])
def test_any_tensor_is_replaced_on_every_path(arch):
    lm = random_lm(arch, n_kv_head=2)
    choose_kernels(lm.model, lm.config)
    before = lm.trace("the k", "i")
    for name in [n for n, t in before.items() if t.dim() > 2]:
        # In place, which would add up from token to token if it reached the cache.
        with lm.edit({name: lambda t: t.mul_(3)}):
            trace, text = lm.trace("the k", "i"), greedy_by_hand(lm, "the k")
            assert_close(trace[name], 3 * before[name])
            assert_close(lm.model(trace["x"])[0], trace["logits"])
            assert lm.logprob("the k", "i") == pytest.approx(-float(trace["loss"]), abs=1e-4)
            assert lm.generate("the k", cache=True, **GREEDY) == text, name
            assert lm.generate("the k", cache=False, **GREEDY) == text, name
            assert lm.generate(["a", "the k"], cache=True, **GREEDY)[1] == text, name
        assert not torch.equal(trace["logits"], before["logits"]), name
    assert_close(dict(lm.trace("the k", "i")), dict(before), rtol=0, atol=0)


def test_an_edit_at_one_position_stays_at_that_position_by_default():
    lm = random_lm()

    def steer(stream):
        stream[:, 0] = torch.arange(32.0)

    with lm.edit({"h.0.output": steer}):
        assert lm.generate("the", **GREEDY) == greedy_by_hand(lm, "the")
        assert lm.generate("the", **GREEDY) != lm.generate("the", cache=True, **GREEDY)
    with lm.ablate("0.0"):
        assert lm.options().cache


def test_nothing_is_left_behind_after_an_error():
    lm = random_lm()
    expected, classes = lm.generate("the", **GREEDY), list(map(type, lm.model.modules()))
    for error, message, changes in [
        (ZeroDivisionError, "zero", {"x": torch.zeros_like, "h.1.attn.scores": lambda t: 1 / 0}),
        (
            UserError,
            "gave .1, 3, 32. in place of .1, 1, 32.*cache=True",
            {"h.0.output": lambda t: torch.ones(1, 3, 32)},
        ),
        (IndexError, "cache=True", {"h.0.output": lambda t: t[:, 2].zero_().sum() + t}),
        (UserError, "must return a tensor", {"logits": lambda t: 0}),
        (UserError, "Did you mean 'h.0.output'", {"logits": abs, "h.0.outpt": abs}),
        (UserError, "beyond #1", {"h.0.output#2": abs}),
        (UserError, "no tensor", {"h.0.output#last": abs}),
        (UserError, "x and y", {"ids": abs}),
        (UserError, "names to functions", {"logits": 0}),
    ]:
        with pytest.raises(error, match=message), lm.edit(changes):
            lm.generate("the", cache=True, **GREEDY)
        assert not any(map(has_hooks, lm.model.modules()))
    assert list(map(type, lm.model.modules())) == classes
    assert lm.generate("the", **GREEDY) == expected


def test_a_copy_of_the_model_does_not_keep_an_edit(trained):
    history = mingpt.history(trained)
    with history.opened.ablate("0.mlp"):
        earlier = history[0]
    assert earlier.logprob("the", " king") == history[0].logprob("the", " king")


def test_edits_nest_take_patterns_and_may_work_in_place():
    lm = random_lm()
    before = lm.trace("the")

    def add_one(tensor):
        tensor += 1

    with lm.edit({"h.*.ln_1": torch.zeros_like}), lm.edit({"h.1.ln_1": add_one}):
        trace = lm.trace("the")
    assert trace["h.0.ln_1"].eq(0).all() and trace["h.1.ln_1"].eq(1).all()
    with lm.edit({"h.0.output": lambda t: before["h.0.output"]}):  # one row for a batch of two
        assert lm.logprob(["and", "sle"], "k") == pytest.approx([lm.logprob("the", "k")] * 2)
    with lm.edit({"x": lambda t: before["x"]}):
        assert_close(lm.trace("and")["logits"], before["logits"])


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_an_edit_keeps_a_low_precision_and_follows_to_the_full_weights(trained, precision):
    lm = mingpt.load(trained, precision=precision)
    expected = lm.logprob("the", " king")
    with lm.edit({"x": lambda t: t, "h.0.output": lambda t: t}):
        assert lm.logprob("the", " king") == expected and lm.read_full_model
    with lm.edit({"ln_f": torch.zeros_like}):
        assert lm.model(torch.tensor([[1, 2]]))[0].eq(0).all()
    assert lm.logprob("the", " king") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("arch", ARCHS)
@torch.no_grad()
def test_ablating_is_zeroing_the_weights_that_write_to_the_stream(arch):
    lm, x = random_lm(arch), torch.tensor([[1, 2, 3, 4]])
    by_hand = copy.deepcopy(lm.model)
    by_hand.h[1].attn.c_proj.weight[:, 16:] = 0
    for parameter in by_hand.h[0].mlp.c_proj.parameters():
        parameter.zero_()
    with lm.ablate("1.2", "0.mlp", "1.3"):
        assert_close(lm.model(x)[0], by_hand(x)[0])


def test_the_commands_ablate(trained, command):
    lm, off = mingpt.load(trained), ["--ablate", "0.mlp", "--ablate", "1.1"]
    with lm.ablate("0.mlp", "1.1"):
        loss, text = evaluate(lm).loss, lm.generate("the", seed=1, max_new_tokens=60)
    assert command("eval", trained, *off, "--json").json()["loss"] == pytest.approx(loss)
    assert loss > evaluate(lm).loss
    words = ["sample", trained, "--prompt=the", "--seed=1", "--max-new-tokens=60", "--json"]
    assert command(*words, *off).json()[0]["text"] == text != command(*words).json()[0]["text"]
    for name in ("sample", "eval", "explain"):
        command(name, trained, "--ablate", "2.0").refused("numbered 0 to 1")
    command("eval", trained, "--ablate", "1.2").refused("1.0 to 1.1, 1.attn, 1.mlp")
    command("eval", trained, "--ablate", "h1").refused("'0.1'")
    with (
        pytest.raises(UserError, match="are: 0.conv, 0.mlp"),
        random_lm("hybrid").ablate("0.0"),
    ):
        pass


def patching(axis, source, head):
    def patch(tensor):
        tensor.select(axis, head).copy_(source.select(axis, head))
        return tensor

    return patch


def patched_in_transformers(model, projection, source_ids, ids, head):
    """The input of the output projection is the heads side by side."""
    seen, shape = [], (model.config.num_attention_heads, -1)
    with torch.no_grad():
        with projection.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            model(torch.tensor([source_ids]))
        patch = patching(2, seen[0].unflatten(2, shape), head)
        hook = lambda _, x: patch(x[0].unflatten(2, shape)).flatten(2)  # noqa: E731
        with projection.register_forward_pre_hook(hook):
            return model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)


def test_patching_a_llama_agrees_with_transformers():
    (theirs, _), lm = their_model("theirs", "llama"), mingpt.load("theirs")
    source, target = "the king and the queen", "the queen and the queen"
    held = lm.trace(source)["h.1.attn.output"]
    ids = lm.prompt_ids(source), lm.prompt_ids(target)
    expected = patched_in_transformers(theirs, theirs.model.layers[1].self_attn.o_proj, *ids, 1)
    with lm.edit({"h.1.attn.output": patching(1, held, 1)}):
        assert_close(lm.trace(target)["logits"][0, -1].log_softmax(-1), expected, atol=1e-4, rtol=0)


@pytest.mark.hub
def test_patching_gpt2s_heads_on_the_indirect_object():
    lm = mingpt.load("gpt2")
    theirs = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
    clean, changed = (
        f"When Mary and John went to the store, {who} gave a drink to" for who in ("John", "Mary")
    )
    mary, john = lm.tokenizer.encode(" Mary John")

    def lead(prompt):
        return torch.tensor(lm.logprob(prompt, [" Mary", " John"])).diff().neg().item()

    held, leads = lm.trace(clean, names="h.*.attn.output"), {}
    for block, head in [(8, 10), (9, 9), (0, 1), (5, 5), (10, 7)]:
        name = f"h.{block}.attn.output"
        with lm.edit({name: patching(1, held[name], head)}):
            leads[block, head] = lead(changed)
        ids, projection = (
            map(lm.prompt_ids, (clean, changed)),
            theirs.transformer.h[block].attn.c_proj,
        )
        expected = patched_in_transformers(theirs, projection, *ids, head)
        assert leads[block, head] == pytest.approx(float(expected[mary] - expected[john]), abs=1e-3)
    recovered = (leads[8, 10] - lead(changed)) / (lead(clean) - lead(changed))
    assert recovered == pytest.approx(0.305, abs=5e-4)
