"""One measurement of one contender, in a process of its own. It prints one JSON object.

Run as a file, from the peer's checkout: minGPT's package has the same name as ours, so nothing of
either is imported until the job says whose turn it is.
"""

import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from torch import Tensor

Logits = Callable[[Tensor], Tensor]  # [B, T] to [B, T, V]
Encode = Callable[[str], list[int]]


def peer(module: str) -> Any:
    sys.path.insert(0, os.getcwd())
    return import_module(module)


def median_seconds(work: Callable[[], object], repeats: int, warm_ups: int = 1) -> float:
    times = []
    for _ in range(warm_ups + repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_ups:])


def peak_memory() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def trained_model(who: str, path: str, corpus: str) -> tuple[Logits, Encode, int, int]:
    """Its logits, its encoder, its context and its boundary token."""
    if who == "ours":
        lm = import_module("mingpt").load(path)
        model = lm.fast_model()
        boundary, context = lm.tokenizer.boundary or 0, lm.config.model.block_size
        return lambda x: model(x)[0], lm.tokenizer.encode, context, boundary
    saved = torch.load(path)
    text = Path(corpus).read_text("utf-8")
    if who == "nanogpt":
        ids = {character: i for i, character in enumerate(sorted(set(text)))}
        module, weights = peer("model"), saved["model"]
        model = module.GPT(config := module.GPTConfig(**saved["model_args"]))
    else:
        ids = {character: i for i, character in enumerate(sorted(set(text) - {"\n"}), 1)}
        module, weights = peer("makemore"), saved
        config = module.ModelConfig(max(map(len, text.split("\n"))) + 1, len(ids) + 1)
        model = module.Transformer(config)
    model.load_state_dict(weights)
    model.eval()
    return lambda x: model(x, x)[0], lambda part: [ids[c] for c in part], config.block_size, 0


@torch.no_grad()
def score(who: str, path: str, corpus: str, held_out: str, is_list: bool) -> dict[str, float]:
    """The one evaluator: nats per token over all of `held_out`, in windows that do not overlap."""
    logits_of, encode, context, boundary = trained_model(who, path, corpus)
    text = Path(held_out).read_text("utf-8")
    if is_list:
        rows = [[boundary, *encode(item), boundary] for item in text.split("\n")]
    else:
        ids = encode(text)
        rows = [ids[start : start + context + 1] for start in range(0, len(ids) - 1, context)]
    nats = 0.0
    for length in set(map(len, rows)):
        for batch in torch.tensor([row for row in rows if len(row) == length]).split(32):
            chances = logits_of(batch[:, :-1].contiguous()).log_softmax(-1)
            nats -= chances.gather(-1, batch[:, 1:, None]).sum().item()
    loss = nats / sum(len(row) - 1 for row in rows)
    return {"loss": loss, "bits_per_byte": nats / math.log(2) / len(text.encode())}


def _peer_model(who: str, shape: dict[str, Any]) -> Any:
    if who == "nanogpt":
        module = peer("model")
        return module.GPT(module.GPTConfig(**shape))
    gpt = peer("mingpt.model").GPT
    config = gpt.get_default_config()
    dropouts = dict.fromkeys(("embd_pdrop", "resid_pdrop", "attn_pdrop"), shape["dropout"])
    vars(config).update(shape, model_type=None, **dropouts)
    return gpt(config)


def step(
    who: str, shape: dict[str, Any], batch: list[int], repeats: int, overrides: list[str]
) -> dict[str, float]:
    """Forward, backward, clipping and AdamW. On a GPU, both sides are compiled and in bfloat16."""
    on_gpu = "trainer.device=cuda" in overrides
    x = torch.randint(shape["vocab_size"], batch)
    if who == "ours":
        from mingpt.config import load_config
        from mingpt.layers.lora import add_adapters
        from mingpt.model import GPT
        from mingpt.trainer import Trainer

        settings = [f"model.{key}={value}" for key, value in shape.items()]
        config = load_config(None, [*settings, f"trainer.batch_size={batch[0]}", *overrides])
        ours = GPT(config.model)
        if config.model.lora:
            add_adapters(ours, config.model.lora)
        one_step = Trainer(ours, list(zip(x, x, strict=True)), config).train_step
    else:
        device = "cuda" if on_gpu else "cpu"
        padded = (
            {"vocab_size": -(-shape["vocab_size"] // 64) * 64} if on_gpu else {}
        )  # as it trains
        model, x = _peer_model(who, shape | padded).to(device), x.to(device)
        recipe: Any = {"weight_decay": 0.1, "learning_rate": 5e-4, "betas": (0.9, 0.95)}
        if who == "nanogpt":
            optimizer = model.configure_optimizers(**recipe, device_type=device)
        else:
            optimizer = model.configure_optimizers(SimpleNamespace(**recipe))
        torch.set_float32_matmul_precision("high" if on_gpu else "highest")
        forward = torch.compile(model) if on_gpu else model

        def one_step() -> None:
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                loss = forward(x, x)[1]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    steps = 10 if on_gpu else 1  # a GPU is only at full speed while work is queued
    seconds = median_seconds(lambda: [one_step() for _ in range(steps)], repeats) / steps
    return {"seconds": seconds, "memory": peak_memory()}


def lora_step(who: str, name: str, is_chat: bool) -> dict[str, float]:
    """Rank 8 on every linear layer of the blocks, at 4x256, in float32.

    The chats are 64 to 256 tokens long, and the last third of each is the answer.
    """
    lengths = [64, 128, 192, 256] if is_chat else [256] * 4
    x, places = torch.randint(20, 40_000, (4, 257)), torch.arange(257)
    ends = torch.tensor(lengths)[:, None]
    is_target = (places <= ends) & (places > (2 * ends // 3 if is_chat else 0))
    if who == "ours":
        from mingpt.config import load_config
        from mingpt.inference.loading import load
        from mingpt.layers.lora import add_adapters
        from mingpt.trainer import Trainer

        words = ["trainer.batch_size=4", "trainer.precision=float32", "model.lora.rank=8"]
        words += [f"model.init_from={name}", *["trainer.micro_batch_size=2"] * is_chat]
        config, ours = load_config(None, words), load(name).model
        assert config.model.lora
        add_adapters(ours, config.model.lora)
        y = x.where(is_target, -1)
        rows = [(x[row, :end], y[row, 1 : end + 1]) for row, end in enumerate(lengths)]
        one_step = Trainer(ours, rows, config).train_step
    else:
        peft, transformers = import_module("peft"), import_module("transformers")
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        inputs = {
            "input_ids": x,
            "labels": x.where(is_target, -100),
            "attention_mask": places < ends,
        }

        def one_step() -> None:
            model(
                **{key: value[:, :256] for key, value in inputs.items()}, use_cache=False
            ).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return {"seconds": median_seconds(one_step, repeats=3), "memory": peak_memory()}


def decode(who: str, name: str, rows: int, precision: str = "auto") -> dict[str, float]:
    """A model continues 16 tokens with 128 greedy ones, once warm."""
    prompt = "The history of the printing press begins in a small workshop, where a man named"
    if who == "ours":
        lm = import_module("mingpt").load(name, precision=precision)

        def write() -> None:
            samples = lm.sample([prompt] * rows, max_new_tokens=128, temperature=0)
            assert all(len(sample.ids) == 128 for sample in samples)
    else:
        transformers = import_module("transformers")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        inputs = transformers.AutoTokenizer.from_pretrained(name)(
            [prompt] * rows, return_tensors="pt"
        )

        def write() -> None:
            assert model.generate(**inputs, max_new_tokens=128, do_sample=False).shape[1] == 144

    speed = rows * 128 / median_seconds(write, repeats=3)
    return {"tokens_per_second": speed, "memory": psutil.Process().memory_info().rss}


def write_far(who: str, shape: dict[str, Any]) -> dict[str, float]:
    """1,000 characters, far past the context. The weights do not affect the time."""
    if who == "ours":
        from mingpt import LanguageModel
        from mingpt.config import Config
        from mingpt.data import CharTokenizer
        from mingpt.model import GPT

        config = Config.model_validate({"model": shape})
        tokenizer = CharTokenizer(map(chr, range(48, 48 + shape["vocab_size"])))
        lm = LanguageModel(GPT(config.model).eval(), tokenizer, config)
        return {"seconds": median_seconds(lambda: lm.generate("0", max_new_tokens=1000), 3)}
    model, start = _peer_model(who, shape).eval(), torch.zeros(1, 1, dtype=torch.int64)
    return {"seconds": median_seconds(lambda: model.generate(start, 1000, temperature=0.8), 2)}


def tokenise(who: str, path: str, tokenizer: str = "gpt2") -> dict[str, float]:
    """Ours prepares the corpus. Bare tiktoken only encodes it, on all cores, from memory."""
    from mingpt.config import DataConfig
    from mingpt.data import BPETokenizer
    from mingpt.data.corpus import prepare

    if who == "ours":
        config = DataConfig.model_validate({"source": path, "tokenizer": tokenizer})
        seconds = median_seconds(lambda: prepare(config), repeats=1, warm_ups=0)
        return {"seconds": seconds, "memory": peak_memory()}
    gpt2, text = BPETokenizer.gpt2(), Path(path).read_text("utf-8")
    pieces = [text[start : start + 2**18] for start in range(0, len(text), 2**18)]
    encodings = [
        BPETokenizer(gpt2.tokens, gpt2.merges).encoding for _ in range(os.cpu_count() or 1)
    ]

    def encode_share(worker: int) -> None:
        for piece in pieces[worker :: len(encodings)]:
            encodings[worker].encode_to_numpy(piece, disallowed_special=())

    with ThreadPoolExecutor(len(encodings)) as pool:
        started = time.perf_counter()
        list(pool.map(encode_share, range(len(encodings))))
        return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    jobs: dict[str, Any] = {
        job.__name__: job for job in (score, step, lora_step, decode, write_far, tokenise)
    }
    print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
