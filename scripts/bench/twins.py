"""Python's side of commands.py, in a process of its own. It prints the seconds of each call."""

import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch

import mingpt
from mingpt.evaluation import evaluate
from mingpt.inspection.page.explainer import Explainer

Work = dict[str, Callable[[], object]]
SENTENCE = "rain fell on the harbour while a captain told his crew to double every line"


def timed(works: Work, repeats: int) -> dict[str, float]:
    def once(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return {name: median(once(work) for _ in range(repeats)) for name, work in works.items()}


def twins(project: str, faq: str, file: str, scale: int) -> Work:
    lm, helper, text = mingpt.load(project), mingpt.load(faq), Path(file).read_text("utf-8")
    prompts = [text[start : start + 80] for start in range(0, 8000 * scale, 80)]

    def edited() -> None:
        with lm.edit({"h.0.output": torch.neg}):
            lm.generate("the", max_new_tokens=25 * scale)

    return {
        "`mingpt.train`, 40 steps": lambda: mingpt.train(project),
        "`mingpt.load`": lambda: mingpt.load(project),
        "`evaluate`": lambda: evaluate(lm),
        "`lm.generate`": lambda: lm.generate("the", max_new_tokens=300 * scale),
        "`lm.chat`": lambda: [helper.chat(p, max_new_tokens=20) for p in prompts[: 10 * scale]],
        "`lm.logprob`": lambda: lm.logprob(prompts, " and then"),
        "`lm.trace`": lambda: lm.trace(text[: 50 * scale], backward=True),
        "`lm.edit`": edited,
        "`mingpt.history`": lambda: list(mingpt.history(project).values()),
    }


def sentence(words: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=words))


PROMPTS = [sentence(10 + number % 30, number) for number in range(64)]


def ours() -> Work:
    explainer = Explainer(mingpt.history("gpt2"))
    lm, ids = explainer.lm, explainer.encode(sentence(40))[:30]

    def patch_heads() -> None:
        for head in range(12):
            zeroed = partial(torch.index_fill, dim=1, index=torch.tensor([head]), value=0)
            with lm.edit({"h.8.attn.output": zeroed}):
                lm.logprob(sentence(14), " rain")

    return {
        "scoring 64 continuations": lambda: lm.logprob(PROMPTS, " every line"),
        "holding a pass and its gradients": lambda: lm.trace(sentence(60), backward=True),
        "editing 12 heads in turn": patch_heads,
        "the live page's answer to 30 tokens": lambda: json.dumps(explainer.read(ids, [])),
        "the same with a head off": lambda: json.dumps(explainer.read(ids, ["9.6"])),
    }


def peer() -> Work:
    transformers, name = import_module("transformers"), "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")

    @torch.no_grad()
    def score(texts: list[str]) -> None:
        for first in range(0, len(texts), 16):
            inputs = tokenizer(texts[first : first + 16], padding=True, return_tensors="pt")
            log_p = model(**inputs, use_cache=False).logits[:, :-1].log_softmax(-1)
            log_p.gather(2, inputs.input_ids[:, 1:, None])

    def hold() -> None:
        ids = tokenizer(sentence(60), return_tensors="pt").input_ids
        output = model(ids, labels=ids, output_attentions=True, output_hidden_states=True)
        held = [*output.attentions, *output.hidden_states, *model.parameters()]
        torch.autograd.grad(output.loss, held)

    def patch_heads() -> None:
        for columns in torch.arange(768).split(64):

            def zeroed(_: Any, x: Any, columns: Any = columns) -> Any:
                return x[0].index_fill(2, columns, 0)

            with model.transformer.h[8].attn.c_proj.register_forward_pre_hook(zeroed):
                score([sentence(14) + " rain"])

    return {
        "scoring 64 continuations": lambda: score([p + " every line" for p in PROMPTS]),
        "holding a pass and its gradients": hold,
        "editing 12 heads in turn": patch_heads,
    }


if __name__ == "__main__":
    if sys.argv[2:]:
        project, faq, file, scale = sys.argv[1:]
        print(json.dumps(timed(twins(project, faq, file, int(scale)), repeats=1)))
    else:
        print(json.dumps(timed({"ours": ours, "peer": peer}[sys.argv[1]](), repeats=3)))
