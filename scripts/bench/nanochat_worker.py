"""Train nanochat's model with its optimiser for a given time, and print the bits per byte.

Run as a file, from nanochat's checkout. It gets the tokenizer, context and batch size of one of our
configs. It runs eagerly, because on a CPU compiling would take most of the time.
"""

import time

STARTED = time.perf_counter()

# ruff: noqa: E402
import json
import math
import os
import sys
from importlib import import_module
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch

from mingpt.config import load_config
from mingpt.data import TokenDataset
from mingpt.data.batches import Batches
from mingpt.data.training_data import load_data

WARMUP_STEPS, DECAY_SHARE, FINAL_RATE = 40, 0.65, 0.05  # the defaults of its base_train.py
RATES = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}


def train(config: str, held_out: str, depth: int, rate_scale: float, seconds: float) -> float:
    ours = load_config(config)
    data, context = load_data(ours), ours.model.block_size
    sys.path.insert(0, os.getcwd())
    peer = import_module("nanochat.gpt")
    shape = {"n_layer": depth, "n_head": depth, "n_kv_head": depth, "n_embd": 64 * depth}
    size = data.tokenizer.vocab_size
    model = peer.GPT(peer.GPTConfig(context, size, window_pattern="L", **shape))
    model.init_weights()
    optimizer = model.setup_optimizer(**{key: rate * rate_scale for key, rate in RATES.items()})

    batches, step, begun = Batches(data.train, ours.trainer.batch_size, 0), 0, time.perf_counter()
    while (progress := (time.perf_counter() - begun) / (STARTED + seconds - begun)) < 1:
        decay = FINAL_RATE + (1 - FINAL_RATE) * (1 - progress) / DECAY_SHARE
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min((step + 1) / WARMUP_STEPS, 1, decay)
            if group["kind"] == "muon":
                group["momentum"] = 0.85 + 0.12 * min(1, step / 400)
        batch = batches[step]
        model(batch.x, batch.y).backward()
        optimizer.step()
        model.zero_grad()
        step += 1

    text = Path(held_out).read_text("utf-8")
    windows = TokenDataset(data.tokenizer.encode_array(text), data.tokenizer, context, tiled=True)
    with torch.no_grad():
        pairs = (windows[index] for index in range(len(windows)))
        nats = sum(len(y) * model(x[None], y[None]).item() for x, y in pairs if len(y) > 1)
    return nats / math.log(2) / len(text.encode())


if __name__ == "__main__":
    print(json.dumps({"bits_per_byte": train(**json.loads(sys.argv[1]))}))
