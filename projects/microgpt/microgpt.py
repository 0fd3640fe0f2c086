"""A whole GPT in plain Python: every number is one object, and nothing is imported that computes.

    python projects/microgpt/microgpt.py names.txt

The network and the recipe are those of Andrej Karpathy's microgpt, and of `arch: microgpt`.
Weights have the same names here as in mingpt/model.py.
"""

from __future__ import annotations

import argparse
import math
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

WIDTH = 16  # C
HEADS = 4  # H
HEAD_SIZE = WIDTH // HEADS  # D
LAYERS = 1
CONTEXT = 16  # T


# Autograd


class Value:
    """A number that remembers what it was made from, and how steeply it depends on each input."""

    __slots__ = ("number", "grad", "inputs", "slopes")

    def __init__(
        self, number: float, inputs: Sequence[Value] = (), slopes: Sequence[float] = ()
    ) -> None:
        self.number = number
        self.grad = 0.0  # how steeply the loss depends on this number, once backward() has run
        self.inputs = inputs
        self.slopes = slopes

    def __add__(self, other: Value) -> Value:
        return Value(self.number + other.number, (self, other), (1.0, 1.0))

    def __mul__(self, other: Value) -> Value:
        return Value(self.number * other.number, (self, other), (other.number, self.number))

    def __pow__(self, power: float) -> Value:
        return Value(self.number**power, (self,), (power * self.number ** (power - 1),))

    def times(self, constant: float) -> Value:
        return Value(self.number * constant, (self,), (constant,))

    def plus(self, constant: float) -> Value:
        return Value(self.number + constant, (self,), (1.0,))

    def exp(self) -> Value:
        result = math.exp(self.number)
        return Value(result, (self,), (result,))

    def log(self) -> Value:
        return Value(math.log(self.number), (self,), (1 / self.number,))

    def relu(self) -> Value:
        return Value(max(0.0, self.number), (self,), (float(self.number > 0),))

    def backward(self) -> None:
        """The chain rule. A value passes its gradient on once all its users have paid into it.

        Both walks keep their own list, so a graph can be deeper than Python's recursion limit.
        """
        users = {self: 0}
        unvisited = [self]
        while unvisited:
            for source in unvisited.pop().inputs:
                if source not in users:
                    users[source] = 0
                    unvisited.append(source)
                users[source] += 1

        self.grad = 1.0
        ready = [self]
        while ready:
            value = ready.pop()
            for source, slope in zip(value.inputs, value.slopes, strict=True):
                source.grad += slope * value.grad
                users[source] -= 1
                if users[source] == 0:
                    ready.append(source)


Vector = list[Value]
Matrix = list[Vector]  # one row for each output


def total(values: Sequence[Value]) -> Value:
    return Value(sum(value.number for value in values), values, [1.0] * len(values))


def dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """The sum of products as one value: its slope in each a is the matching b, and the reverse."""
    a_numbers, b_numbers = [value.number for value in a], [value.number for value in b]
    number = sum(x * y for x, y in zip(a_numbers, b_numbers, strict=True))
    return Value(number, [*a, *b], b_numbers + a_numbers)


# Layers


def add(a: Vector, b: Vector) -> Vector:
    return [x + y for x, y in zip(a, b, strict=True)]


def linear(matrix: Matrix, x: Vector) -> Vector:
    return [dot(row, x) for row in matrix]


def rms_norm(x: Vector) -> Vector:
    inverse_size = dot(x, x).times(1 / len(x)).plus(1e-5) ** -0.5
    return [value * inverse_size for value in x]


def softmax(scores: Vector) -> Vector:
    highest = max(score.number for score in scores)  # taken off, so that exp cannot overflow
    weights = [score.plus(-highest).exp() for score in scores]
    inverse_total = total(weights) ** -1
    return [weight * inverse_total for weight in weights]


# The network

Cache = list[list[tuple[Vector, Vector]]]  # for each layer, each earlier position's key and value


class GPT:
    def __init__(self, vocab_size: int, generator: random.Random) -> None:
        shapes = {"wte": (vocab_size, WIDTH), "wpe": (CONTEXT, WIDTH)}
        for layer in range(LAYERS):
            shapes[f"h.{layer}.attn.c_attn"] = 3 * WIDTH, WIDTH
            shapes[f"h.{layer}.attn.c_proj"] = WIDTH, WIDTH
            shapes[f"h.{layer}.mlp.c_fc"] = 4 * WIDTH, WIDTH
            shapes[f"h.{layer}.mlp.c_proj"] = WIDTH, 4 * WIDTH
        shapes["lm_head"] = vocab_size, WIDTH
        self.weights: dict[str, Matrix] = {
            name: [[Value(generator.gauss(0, 0.08)) for _ in range(columns)] for _ in range(rows)]
            for name, (rows, columns) in shapes.items()
        }
        self.parameters = [w for matrix in self.weights.values() for row in matrix for w in row]

    def attention(self, layer: int, x: Vector, past: list[tuple[Vector, Vector]]) -> Vector:
        """There is no mask: `past` holds nothing from the future."""
        qkv = linear(self.weights[f"h.{layer}.attn.c_attn"], x)
        query, key, value = qkv[:WIDTH], qkv[WIDTH : 2 * WIDTH], qkv[2 * WIDTH :]
        past.append((key, value))
        mixed = []
        for start in range(0, WIDTH, HEAD_SIZE):
            head = slice(start, start + HEAD_SIZE)
            scores = [dot(query[head], k[head]).times(HEAD_SIZE**-0.5) for k, _ in past]
            shares = softmax(scores)
            for channel in range(start, start + HEAD_SIZE):
                mixed.append(dot(shares, [v[channel] for _, v in past]))
        return linear(self.weights[f"h.{layer}.attn.c_proj"], mixed)

    def mlp(self, layer: int, x: Vector) -> Vector:
        wide = [value.relu() for value in linear(self.weights[f"h.{layer}.mlp.c_fc"], x)]
        return linear(self.weights[f"h.{layer}.mlp.c_proj"], wide)

    def logits(self, token: int, cache: Cache) -> Vector:
        """Read one more token, and score each token that could follow it."""
        position = len(cache[0])
        x = rms_norm(add(self.weights["wte"][token], self.weights["wpe"][position]))
        for layer, past in enumerate(cache):
            x = add(x, self.attention(layer, rms_norm(x), past))
            x = add(x, self.mlp(layer, rms_norm(x)))
        return linear(self.weights["lm_head"], x)

    def loss(self, ids: list[int]) -> Value:
        """The mean of -ln p(the next token)."""
        cache: Cache = [[] for _ in range(LAYERS)]
        pairs = zip(ids[:CONTEXT], ids[1:], strict=False)
        logs = [softmax(self.logits(token, cache))[target].log() for token, target in pairs]
        return total(logs).times(-1 / len(logs))

    def sample(self, boundary: int, temperature: float, generator: random.Random) -> list[int]:
        cache: Cache = [[] for _ in range(LAYERS)]
        ids = [boundary]
        for _ in range(CONTEXT):
            cooled = [logit.times(1 / temperature) for logit in self.logits(ids[-1], cache)]
            chances = [chance.number for chance in softmax(cooled)]
            (token,) = generator.choices(range(len(chances)), chances)
            if token == boundary:
                break
            ids.append(token)
        return ids[1:]


# Training


class Adam:
    """Moves each weight by its gradient's running mean over its running root mean square."""

    def __init__(self, parameters: list[Value], betas: tuple[float, float] = (0.85, 0.99)) -> None:
        self.parameters, self.betas = parameters, betas
        self.means = [0.0] * len(parameters)
        self.square_means = [0.0] * len(parameters)
        self.steps = 0

    def step(self, rate: float) -> None:
        self.steps += 1
        beta1, beta2 = self.betas
        # Both means start at zero, and are this much too small for it.
        shortfall1, shortfall2 = 1 - beta1**self.steps, 1 - beta2**self.steps
        for i, weight in enumerate(self.parameters):
            self.means[i] += (1 - beta1) * (weight.grad - self.means[i])
            self.square_means[i] += (1 - beta2) * (weight.grad**2 - self.square_means[i])
            size = math.sqrt(self.square_means[i] / shortfall2) + 1e-8
            weight.number -= rate * self.means[i] / shortfall1 / size
            weight.grad = 0.0


class Tokenizer:
    """One id for each character, and a last one that starts and ends every name."""

    def __init__(self, names: Iterable[str]) -> None:
        self.characters = sorted(set("".join(names)))
        self.boundary = len(self.characters)

    def encode(self, name: str) -> list[int]:
        return [self.boundary, *map(self.characters.index, name), self.boundary]

    def decode(self, ids: list[int]) -> str:
        return "".join(self.characters[token] for token in ids)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny GPT on a list, and sample from it.")
    parser.add_argument("file", type=Path, help="one name a line")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()

    generator = random.Random(42)
    lines = arguments.file.read_text(encoding="utf-8-sig").splitlines()
    names = sorted({line.strip() for line in lines} - {""})
    generator.shuffle(names)
    held_out = max(1, min(500, len(names) // 10))
    validation, training = names[:held_out], names[held_out:]
    tokenizer = Tokenizer(names)
    model = GPT(tokenizer.boundary + 1, generator)
    optimizer = Adam(model.parameters)
    print(f"{len(training):,} names, {len(model.parameters):,} parameters")

    def validation_loss() -> float:
        examples = [tokenizer.encode(name)[: CONTEXT + 1] for name in validation]
        nats = sum(model.loss(ids).number * (len(ids) - 1) for ids in examples)
        return nats / sum(len(ids) - 1 for ids in examples)

    print(f"validation loss {validation_loss():.3f}")
    for step in range(arguments.steps):
        loss = model.loss(tokenizer.encode(training[step % len(training)]))
        loss.backward()
        optimizer.step(rate=0.01 * (1 - step / arguments.steps))
        if (step + 1) % 100 == 0:
            print(f"step {step + 1:4}  loss on this name {loss.number:.3f}")
    print(f"validation loss {validation_loss():.3f}")
    print(*(tokenizer.decode(model.sample(tokenizer.boundary, 0.5, generator)) for _ in range(20)))


if __name__ == "__main__":
    main()
