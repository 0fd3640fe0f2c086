"""Our GGUF files in the real llama.cpp."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
from conftest import prose, randomise, write
from their_models import FOREIGN, MODELS, their_model

import mingpt
from mingpt.config import load_config
from mingpt.data import prompts
from mingpt.experiment.building import assemble
from mingpt.storage import checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH"),
]
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


@contextmanager
def llama_server(file):
    """Yield a function that posts JSON to a server of this file, on loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **content):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{path}", json.dumps(content).encode()
        )
        request.add_header("Content-Type", "application/json")
        with opener.open(request, timeout=120) as response:
            return json.load(response)

    words = ["-m", file, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "256", *EXACT]
    with (
        open("server.log", "w+", encoding="utf-8", errors="replace") as log,
        subprocess.Popen(["llama-server", *words], stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, log.seek(0) or log.read()[-3000:]
                with suppress(OSError):
                    post("/tokenize", content="")
                    break
                time.sleep(0.05)
            yield post
        finally:
            server.kill()


def chat_ids(post, messages):
    framed = post("/apply-template", messages=messages)["prompt"]
    return post("/tokenize", content=framed, add_special=True)["tokens"]


def assert_same_ids_and_text(lm, post, starts=("the king", "a fool", "ROMEO"), tokens=12):
    for line in FOREIGN.split("\n") if lm.config.data.format == "lines" else [FOREIGN]:
        ids = post("/tokenize", content=line, add_special=True)["tokens"]
        assert ids == lm.prompt_ids(line)
    samples = lm.sample(starts, temperature=0, max_new_tokens=tokens, num_samples=1)
    sample = max(samples, key=lambda sample: len(sample.ids))  # a random model may end at once
    prompt = sample.prompt
    # A random model writes bytes that are not UTF-8, which the server would refuse to send. And
    # llama-completion can exit before it has printed, so the ids come from its saved session.
    words = f"-m m.gguf -n {tokens + 1} --temp 0 -t 1 -c 256 -no-cnv --prompt-cache session".split()
    words += ["--prompt-cache-all", "-p", prompt, *EXACT]
    subprocess.run(["llama-completion", *words], capture_output=True, input=b"", check=True)
    _, _, count, *saved = np.fromfile("session", np.int32, count=100).tolist()
    expected = lm.prompt_ids(prompt) + sample.ids
    assert len(sample.ids) > 3 and saved[:count][: len(expected)] == expected


@pytest.mark.parametrize("name", [name for name in MODELS if "window" not in name])
def test_every_family(command, name):
    their_model("hf", name)
    assert command("export", "hf", "m.gguf").code == 0
    lm, asked = mingpt.load("hf"), [{"role": "user", "content": "Hello? 안녕"}]
    with llama_server("m.gguf") as post:
        assert_same_ids_and_text(lm, post)
        if not lm.tokenizer.adds_first_space:
            assert chat_ids(post, asked) == prompts.encode_chat(asked, lm.config, lm.tokenizer)


@pytest.mark.parametrize("data", ["format=chat", "format=pairs"])
def test_a_fine_tuned_mistral_gets_its_prompts_without_an_added_space(command, data):
    their_model("hf", "mistral")
    write("faq.csv", "question,answer\nWho?,The king.\nWhy?,To sleep.\n")
    words = ["model.init_from=hf", "data.source=faq.csv", f"data.{data}", "trainer.max_iters=1"]
    command("export", run := mingpt.train("tiny.yaml", words), "m.gguf")
    lm, asked = mingpt.load(run), [{"role": "user", "content": "Hello? 안녕"}]
    with llama_server("m.gguf") as post:
        assert chat_ids(post, asked) == prompts.encode_chat(asked, lm.config, lm.tokenizer)


@pytest.mark.parametrize(
    "overrides",
    [
        "model.arch=gpt2 data.tokenizer=bpe",
        "model.arch=gpt2 model.bias=false model.tie_head=false model.mlp_ratio=2",
        "model.arch=llama model.n_kv_head=1 data.tokenizer=bpe",
        "model.arch=hybrid data.tokenizer=bpe",
        "model.arch=hybrid model.n_head=1 model.n_layer=4",
        "model.arch=hybrid model.layer_pattern=acc model.n_layer=3 data.tokenizer=bpe",
        "model.arch=hybrid data.format=lines",
    ],
)
def test_our_own_models(command, overrides):
    write("text.txt", prose() + FOREIGN * 9 + prose())
    experiment = assemble(
        load_config("tiny.yaml", ["model.n_embd=32", "model.block_size=128", *overrides.split()])
    )
    weights = checkpoint.weights_of(randomise(experiment.model))
    saved = checkpoint.Checkpoint(experiment.config, experiment.data.tokenizer, weights)
    checkpoint.save(saved, write("m.safetensors", ""))
    assert command("export", "m.safetensors", "m.gguf").code == 0
    lm, x = mingpt.load("m.safetensors"), torch.tensor([[1, 2, 3]])
    assert torch.equal(mingpt.load("m.gguf").model(x)[0], lm.model(x)[0])
    with llama_server("m.gguf") as post:
        assert_same_ids_and_text(lm, post)


@pytest.mark.parametrize("data_format", ["pairs", "chat"])
@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_what_new_makes_answers_through_the_server(command, data_format, precision):
    animals = {"cat": "meow", "cow": "muh", "dog": "wuff 멍"}
    rows = [f"{n} {animal},{sound}\n" for n in range(60) for animal, sound in animals.items()]
    write("faq.csv", "question,answer\n" + "".join(rows))
    command("new", "x", "--data=faq.csv", f"data.format={data_format}", "trainer.max_iters=80")
    command("train", "projects/x")
    assert command("export", "projects/x", "m.gguf", "--precision", precision).code == 0
    with llama_server("m.gguf") as post:
        reply = post(
            "/v1/chat/completions", messages=[{"role": "user", "content": "7 dog"}], temperature=0
        )
    assert reply["choices"][0]["message"]["content"] == "wuff 멍"


@pytest.mark.hub
def test_smollm2_answers_as_it_does_here(command):
    name, asked = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    assert command("export", name, "m.gguf").code == 0
    lm = mingpt.load(name)
    with llama_server("m.gguf") as post:
        assert_same_ids_and_text(lm, post, ["The history of printing"])
        messages = [{"role": "user", "content": asked}]
        reply = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=20)
    answer = reply["choices"][0]["message"]["content"]
    assert "Paris" in answer and answer == lm.chat(messages, temperature=0, max_new_tokens=20)
