import io
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from conftest import ARCHS, random_gpt, some_names, spawn, write
from hypothesis import given
from hypothesis import strategies as st

import mingpt
from mingpt import LanguageModel
from mingpt.config import Config, SampleConfig
from mingpt.data import BPETokenizer, CharTokenizer
from mingpt.sampling import next_token_probabilities

LETTERS = CharTokenizer("abcdefghijklmnopqrs\n")
PROMPTS = ["", "a", "abcdefg", "abcdefghijklmnop", "abcdefghijklmnopqrsabc"]


def random_lm(arch="gpt2", tokenizer=LETTERS, precision="auto", **fields):
    model = random_gpt(arch, **{"vocab_size": tokenizer.vocab_size} | fields)
    return LanguageModel(model, tokenizer, Config(model=model.config), precision)


class Reciter(torch.nn.Module):
    """Says `ids`, whatever the prompt's one token was."""

    def __init__(self, ids, vocab_size):
        super().__init__()
        self.logits = torch.nn.Parameter(100 * torch.eye(vocab_size)[ids])

    def forward(self, x, y=None):
        return self.logits[None, : x.shape[1]], None


def reciting(text):
    tokenizer = BPETokenizer.learn(["ab"], 258)  # single bytes
    model = Reciter([*tokenizer.encode(text), tokenizer.boundary], tokenizer.vocab_size)
    return LanguageModel(model, tokenizer, Config())


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "stride, fields", [(None, {}), (1, {}), (5, {"window": 4, "n_kv_head": 2})]
)
def test_cache_and_batch_do_not_change_the_text(arch, stride, fields):
    lm = random_lm(arch, **fields)
    options = {"max_new_tokens": 40, "seed": 1, "context_stride": stride, "stop": ["aa", "ss"]}
    alone = [lm.generate(prompt, cache=False, **options) for prompt in PROMPTS]
    assert max(map(len, alone)) > 16
    assert [lm.generate(prompt, **options) for prompt in PROMPTS] == alone
    assert lm.generate(PROMPTS, **options) == alone
    assert lm.generate(PROMPTS[::-1], cache=False, **options) == alone[::-1]


def test_a_stride_of_one_is_the_exact_sliding_window():
    lm, ids = random_lm(), LETTERS.encode("abc")
    for _ in range(40):
        ids.append(int(lm.model(torch.tensor([ids[-16:]]))[0][0, -1].argmax()))
    text = lm.generate("abc", max_new_tokens=40, temperature=0, context_stride=1)
    assert text == LETTERS.decode(ids[3:])


def test_draws_follow_the_probabilities_and_the_seed():
    lm = random_lm()
    samples = lm.sample("a", num_samples=3000, max_new_tokens=1, temperature=1, seed=0)
    shares = np.bincount([sample.ids[0] for sample in samples], minlength=20) / 3000
    expected = lm.model(torch.tensor([LETTERS.encode("a")]))[0][0, 0].softmax(-1).detach()
    assert shares == pytest.approx(expected.numpy(), abs=0.03)
    assert len({lm.generate(seed=1), lm.generate(seed=1), lm.generate(), lm.generate()}) == 3


@given(
    st.integers(0, 1000),
    st.floats(0.1, 3),
    st.none() | st.integers(1, 60),
    st.floats(0.01, 1),
    st.floats(0, 0.9),
    st.floats(0.5, 2),
)
def test_filters_equal_those_of_transformers(seed, temperature, top_k, top_p, min_p, penalty):
    logits, history = np.random.default_rng(seed).normal(size=50) * 2, [1, 5, 5, 7]
    options = SampleConfig(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty
    )
    reference = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 50),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = reference(torch.tensor([history]), torch.tensor(logits)[None]).softmax(-1)[0]
    assert next_token_probabilities(logits, options, history) == pytest.approx(expected, abs=1e-9)


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=9),
    st.floats(0, allow_infinity=False),
    st.floats(0, 1, exclude_min=True),
    st.floats(0, 1),
)
def test_any_settings_give_a_distribution_with_the_best_token(logits, temperature, top_p, min_p):
    options = SampleConfig(temperature=temperature, top_p=top_p, min_p=min_p, top_k=3)
    chances = next_token_probabilities(np.array(logits), options)
    assert chances.sum() == pytest.approx(1) and chances[np.argmax(logits)] == chances.max()


def test_streamed_pieces_are_whole_characters():
    assert list(reciting("안녕🙂").stream("a")) == ["안", "녕", "🙂"]
    cut = reciting("안녕🙂").sample("a", max_new_tokens=8)[0]
    assert cut.text == "안녕\ufffd" == reciting("").tokenizer.decode(cut.ids)


def test_no_part_of_a_stop_string_is_shown():
    lm = reciting("one EN two END three E")
    assert "".join(lm.stream("a", stop=["three", "END"])) == "one EN two "
    assert lm.tokenizer.decode(lm.sample("a", stop="END")[0].ids) == "one EN two "
    assert lm.generate("a", stop="EX") == "one EN two END three E"


def test_ids_beyond_the_tokenizer_are_never_sampled():
    assert max(random_lm(vocab_size=64).sample(temperature=100, seed=0)[0].ids) < 20


def test_the_sample_command(command, trained):
    write("prompt.txt", "\ufeffthe\r\n")
    words = [
        "--prompt",
        "ROMEO:",
        "--prompt",
        "",
        "--prompt-file",
        "prompt.txt",
        "-n",
        2,
        "--stop=§",
    ]
    samples = command(
        "sample", trained, *words, "--max-new-tokens", 30, "--seed=3", "--json"
    ).json()
    assert [sample["prompt"] for sample in samples] == ["ROMEO:"] * 2 + [""] * 2 + ["the\n"] * 2
    lm = mingpt.load(trained)
    assert all(s["text"] == lm.tokenizer.decode(s["ids"]) and len(s["ids"]) == 30 for s in samples)
    assert (
        samples[0]["text"] == lm.generate("ROMEO:", max_new_tokens=30, seed=3) != samples[1]["text"]
    )


def test_temperatures_and_unknown_characters(command, trained):
    greedy = command("sample", trained, "--temperature=0")
    assert greedy.code == 0 and command("sample", trained, "--temperature=1e-40") == greedy
    command("sample", trained, "--temperature=-1").refused("temperature")
    command("sample", trained, "--temperature=nan").refused("temperature", "finite")
    command("sample", trained, "--prompt", "café 7").refused("'7'", "'é'")
    command("sample", trained, "--precision=int4").refused("int8")
    command("sample", "runs/nothing").refused("no model")
    command("sample").refused("mingpt train")


def test_interactive_survives_a_bad_prompt(command, trained, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("é\nthe king\n"))
    result = command("sample", trained, "--interactive")
    assert result.code == 0 and "'é'" in result.err and result.out.startswith("the king")


def test_a_list_model_prints_one_item_a_line_and_counts_the_new(command):
    mingpt.train("list.yaml", ["trainer.max_iters=300", "sample.max_new_tokens=30"])
    result = command("sample", "-n", 50, "--seed=0", "--temperature=0.5")
    assert command("sample", "--prompt-file", write("p.txt", "em\n")).out.startswith("em")
    items = result.out.splitlines()
    new = sum(item not in some_names() for item in items)
    assert len(items) == 50 and 0 < new < 50 and f"{new} of 50 are new" in result.err


def test_eval_equals_a_loop_over_windows(command, trained):
    lm, text = mingpt.load(trained), "the king speaks to a fool, and sleeps.\n"
    ids = torch.tensor([lm.tokenizer.encode(text)])
    windows = zip(ids[:, :-1].split(7, dim=1), ids[:, 1:].split(7, dim=1), strict=True)
    loss = sum(lm.model(x, y)[1].item() * y.numel() for x, y in windows) / (len(text) - 1)
    result = command("eval", trained, "--data", write("t.txt", text), "--block-size=7", "--json")
    expected = {"loss": loss, "perplexity": np.exp(loss), "bits_per_byte": loss / np.log(2)}
    assert result.json() == pytest.approx(expected | {"tokens": len(text) - 1})
    command("eval", trained, "--block-size=17").refused("16")
    write("docs/a.txt", text)
    write("docs/b.txt", text)
    assert command("eval", trained, "--data", "docs", "--json").json()["tokens"] == 2 * len(text)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_users_text_stays_text_on_a_terminal():
    hostile = "[/x] <script> # *a* :smile: \x1b]0;title\x07"
    write("text.txt", (hostile + "\n") * 50)
    for words in (["train", "tiny.yaml", f"sample.prompt={hostile}"], ["sample"]):
        screen, terminal = os.openpty()
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
        process = spawn(*words, stdout=terminal, stderr=terminal, env=environment)
        os.close(terminal)
        shown = subprocess.run(["cat"], stdin=screen, capture_output=True).stdout.decode()
        os.close(screen)
        assert process.wait() == 0, shown
        assert "[/x] <script> # *a* :smile: \\x1b]0;title\\x07" in shown and "\x07" not in shown
        assert ("━" in shown) == (words[0] == "train")
