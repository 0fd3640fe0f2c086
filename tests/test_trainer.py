import math

import pytest
import torch
from conftest import assert_same_weights, random_gpt
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from mingpt import LanguageModel
from mingpt.callbacks import EarlyStopping, Validation
from mingpt.data import BOUNDARY, CharDataset, CharTokenizer
from mingpt.data.batches import Batches
from mingpt.errors import Diverged, UserError
from mingpt.evaluation import score
from mingpt.hardware.runtime import Runtime
from mingpt.trainer import Callback, Trainer

LETTERS = CharTokenizer("acehiloprst", has_boundary=True)
NAMES = [LETTERS.encode(f"{BOUNDARY}{name}{BOUNDARY}") for name in ("al", "christopher")]
RAGGED = [(torch.tensor(ids[:-1]), torch.tensor(ids[1:])) for ids in NAMES]
TEXT = CharDataset("hello there, general " * 20, 16)


def settings(**trainer):
    defaults = {"max_iters": 6, "batch_size": 4, "device": "cpu"}
    return {"trainer": defaults | trainer, "optimizer": {"warmup_iters": 2}}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(3, 1)

    def forward(self, x, y):
        guess = self.line(x)[:, 0]
        return guess, (guess - y).square().mean()


def test_any_module_on_any_dataset():
    x = torch.randn(64, 3)
    config = settings(max_iters=300, micro_batch_size=3) | {"optimizer": {"learning_rate": 0.05}}
    config["optimizer"]["weight_decay"] = 0
    trainer = Trainer(
        Regression(), TensorDataset(x, x @ torch.tensor([1.0, -2, 0.5])), config
    ).run()
    assert trainer.model.line.weight[0].tolist() == pytest.approx([1, -2, 0.5], abs=0.02)


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_micro_batches_weigh_every_target_alike(micro_batch_size):
    reference = random_gpt()
    nats = sum(reference(x[None], y[None])[1] * len(y) for x, y in RAGGED)
    (expected := nats / 15).backward()
    config = settings(batch_size=2, micro_batch_size=micro_batch_size, grad_norm_clip=None)
    trainer = Trainer(random_gpt(), RAGGED, config)
    trainer.train_step()
    assert_close(trainer.loss, expected)
    assert_close(*([p.grad for p in model.parameters()] for model in (trainer.model, reference)))


def test_a_micro_batch_without_targets_adds_nothing():
    blank = (RAGGED[0][0], torch.full([3], -1))
    trainer = Trainer(random_gpt(), [blank, RAGGED[1]], settings(batch_size=2, micro_batch_size=1))
    trainer.train_step()
    assert_close(trainer.loss, random_gpt()(*(part[None] for part in RAGGED[1]))[1])


def test_scores_do_not_depend_on_the_batch_size():
    dataset = CharDataset("hello there, general " * 61, 16, tiled=True)
    runtime = Runtime(torch.device("cpu"))
    small, large = (score(random_gpt(), dataset, runtime, batch_size=size) for size in (3, 64))
    assert small.tokens == large.tokens == 21 * 61 - 1
    assert small.loss == pytest.approx(large.loss, abs=1e-6)


def test_events_come_in_order_and_a_callback_can_stop_the_run():
    events = []

    class Spy(Callback):
        def on_start(self, trainer):
            events.append("start")

        def on_before_step(self, trainer):
            norm = nn.utils.get_total_norm([p.grad for p in trainer.model.parameters()])
            events.append(f"clipped to {norm:.2f}")

        def on_step_end(self, trainer):
            events.append(f"step {trainer.step}")
            if trainer.step == 2:
                trainer.stop()

        def on_eval_end(self, trainer):
            events.append(f"eval {trainer.step}")

        def on_finish(self, trainer):
            events.append(f"finish with {sorted(trainer.metrics)[:4]}")

    Trainer(random_gpt(), TEXT, settings(grad_norm_clip=0.25), [Spy(), Validation()], TEXT).run()
    assert events == [
        *("start", "eval 0", "clipped to 0.25", "step 1", "clipped to 0.25", "step 2", "eval 2"),
        "finish with ['grad_norm', 'lr', 'tokens_per_second', 'train_loss']",
    ]


def test_a_stop_while_recording_still_ends_with_an_evaluation():
    class Late(Callback):
        def on_record(self, trainer):
            if trainer.step == 2:
                trainer.stop()

    trainer = Trainer(random_gpt(), TEXT, settings(), [Validation(), Late()], TEXT).run()
    assert trainer.step == 3 and "val_loss" in trainer.metrics


def test_a_misspelt_event_is_refused():
    with pytest.raises(UserError, match="Did you mean 'on_eval_end'"):
        type("Typo", (Callback,), {"on_eval": lambda self, trainer: None})


def test_train_loss_is_the_mean_since_the_last_point():
    losses = []

    class Losses(Callback):
        def on_step_end(self, trainer):
            losses.append(trainer.loss.item())

    trainer = Trainer(random_gpt(), TEXT, settings(max_iters=7, log_interval=4), [Losses()]).run()
    assert trainer.metrics["train_loss"] == pytest.approx(sum(losses[4:]) / 3)


def test_early_stopping_counts_evaluations_without_a_better_loss():
    class Scripted(Callback):
        def on_measure(self, trainer):
            trainer.log(val_loss=[5, 4, 4.5, 3, 3, 3.5, 1][trainer.step])
            trainer.emit("on_eval_end")
            trainer.stopping.agree()

    trainer = Trainer(random_gpt(), TEXT, settings(patience=2), [Scripted(), EarlyStopping()]).run()
    assert trainer.step == 5 and "not improved" in trainer.stopping.reason


def test_the_first_bad_step_is_named_although_it_is_read_later():
    class Poison(Callback):
        def on_step_end(self, trainer):
            if trainer.step == 2:
                trainer.model.ln_f.weight.data[0] = math.nan

    with pytest.raises(Diverged, match="at step 3\\."):
        Trainer(random_gpt(), TEXT, settings(), [Poison()]).run()


def test_activation_checkpointing_changes_no_bit():
    configs = [settings(activation_checkpointing=flag) for flag in (False, True)]
    models = [Trainer(random_gpt("modern", dropout=0.2), TEXT, c).run().model for c in configs]
    assert_same_weights(*(model.state_dict() for model in models))


def test_a_dataset_that_draws_random_numbers_repeats():
    class Noise(list):
        def __getitem__(self, index):
            return torch.randint(20, (2, 8)).unbind()

    trainer = Trainer(random_gpt(), Noise([0]), settings())
    assert torch.equal(trainer.batches[3].x, trainer.batches[3].x)
    assert not torch.equal(trainer.batches[3].x, trainer.batches[4].x)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_low_precision_learns_like_float32(precision):
    configs = [settings(max_iters=30, precision=name) for name in (precision, "float32")]
    low, full = (Trainer(random_gpt(), TEXT, config).run().loss for config in configs)
    assert low != full and low.item() == pytest.approx(full.item(), abs=0.25)


def test_running_out_of_memory_names_micro_batch_size():
    class Greedy(Regression):
        def forward(self, x, y):
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(UserError, match="micro_batch_size"):
        Trainer(Greedy(), TEXT, settings()).run()


def rates_under(callback, **optimizer):
    """The rate that the optimiser used at each step, and the one that was logged."""
    used, logged = [], []

    class Logged(Callback):
        def on_step_end(self, trainer):
            logged.append(trainer.metrics["lr"])

    config = settings(max_iters=4, log_interval=1)
    config["optimizer"] = {"learning_rate": 0.01, "schedule": "constant", "warmup_iters": 0}
    config["optimizer"] |= optimizer
    trainer = Trainer(random_gpt(), TEXT, config, [callback, Logged()])
    trainer.optimizer.register_step_pre_hook(lambda o, *_: used.append(o.param_groups[0]["lr"]))
    trainer.run()
    assert logged == used
    return used


def test_the_log_holds_the_rate_that_a_callback_set():
    class Halve(Callback):
        def on_before_step(self, trainer):
            for group in trainer.optimizer.param_groups:
                group["lr"] /= 2

    class Fix(Callback):
        def on_step_end(self, trainer):
            for group in trainer.optimizer.param_groups:
                group["lr"] = 0.003

    assert rates_under(Halve()) == [0.005] * 4
    assert rates_under(Fix(), schedule="cosine") == [0.01, 0.003, 0.003, 0.003]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "lion", "muon"])
@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda optimizer: StepLR(optimizer, 2, 0.1), [0.01, 0.01, 0.001, 0.001]),
        (lambda optimizer: LambdaLR(optimizer, lambda n: 0.5**n), [0.01, 0.005, 0.0025, 0.00125]),
    ],
)
def test_pytorchs_schedulers_work_on_the_optimiser(name, make, expected):
    class Scheduling(Callback):
        def on_start(self, trainer):
            self.scheduler = make(trainer.optimizer)

        def on_step_end(self, trainer):
            self.scheduler.step()

    assert rates_under(Scheduling(), name=name) == pytest.approx(expected)


def test_a_bare_trainers_config_describes_its_model():
    trainer = Trainer(random_gpt(vocab_size=TEXT.vocab_size), TEXT, {"trainer": {"max_iters": 5}})
    before = torch.get_rng_state()
    trainer.run()
    assert torch.equal(torch.get_rng_state(), before)
    assert trainer.config.optimizer.warmup_iters == 1
    lm = LanguageModel(trainer.model, TEXT.tokenizer, trainer.config)
    assert len(lm.generate("hello", max_new_tokens=40)) == 40


def test_token_noise_replaces_its_share_of_the_inputs_and_no_target():
    dataset = CharDataset("".join(map(chr, range(100, 1100))), 64)
    clean, noisy, again = (Batches(dataset, 64, 0, noise)[3] for noise in (0.0, 0.1, 0.1))
    assert (clean.x != noisy.x).float().mean().item() == pytest.approx(0.1, abs=0.015)
    assert torch.equal(clean.y, noisy.y) and torch.equal(noisy.x, again.x)
