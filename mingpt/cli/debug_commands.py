"""Commands that look inside a model."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import mingpt
from mingpt.cli import common
from mingpt.cli.common import Json, report, split_words, words
from mingpt.config import load_config
from mingpt.config.loader import shipped_names
from mingpt.errors import UserError
from mingpt.storage.runs import Run
from mingpt.support.files import write_text
from mingpt.support.terminal import duration, note, scaled


def _is_config(name: str | None) -> bool:
    if name is None:
        return False
    is_project = os.path.isfile(os.path.join(name, "config.yaml")) and not Run(Path(name)).exists()
    return is_project or name.endswith((".yaml", ".yml")) or name in shipped_names()


def trace(
    given: Annotated[
        list[str] | None, words("CONFIG_OR_MODEL", "A config, or a trained model.")
    ] = None,
    text: Annotated[
        str | None, Option(help="Trace this text, or for pairs and chats this prompt.")
    ] = None,
    values: Annotated[bool, Option("--values", help="Show the numbers too.")] = False,
    show: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The numbers of one tensor or weight, with its gradient and update. It may have "
            "an index, as in 'h.0.attn.weights[0,3]'.",
        ),
    ] = None,
    step: Annotated[int, Option(min=1, help="Train up to this step, and trace that one.")] = 1,
    unfolded: Annotated[bool, Option("--all", help="Show every block.")] = False,
    device: Annotated[str | None, Option(help="As trainer.device.")] = None,
    precision: Annotated[str | None, Option(help="As trainer.precision.")] = None,
    config: common.TrustedConfig = None,
    as_json: Json = False,
) -> None:
    """Show every tensor of one step, with its cost."""
    name, overrides = split_words(given)
    if overrides and not _is_config(name):
        raise UserError(f"'{overrides[0]}' is not an option. Overrides go with a config.")
    if values and show is not None:
        raise UserError("Give --values or --show, not both.")
    if values or show is not None:
        precision = precision or "float32"  # numbers to check need their digits
    chosen = {"device": device, "precision": precision}
    overrides += [f"trainer.{key}={value}" for key, value in chosen.items() if value]
    loaded = load_config(name if _is_config(name) else None, overrides)

    from mingpt.experiment.building import assemble
    from mingpt.inspection import report as layout
    from mingpt.inspection.show import show as numbers_of
    from mingpt.inspection.show import split_index
    from mingpt.inspection.trace import trace_step

    kept, index = (None, []) if show is None else split_index(show)
    if _is_config(name):
        # One step needs no measured length, which `trainer.minutes` would take seconds to find.
        experiment = assemble(loaded.with_values("trainer", minutes=None))
        lm, dataset = experiment.language_model(), experiment.data.train
    else:
        lm, dataset = mingpt.load(name, config=config), None
        runtime = loaded.trainer.model_dump(include={"device", "precision"})
        lm.config = lm.config.with_values("trainer", **runtime)
    if dataset is not None and text is None and (dropout := lm.config.model.dropout):
        note(f"This is a real batch, so its numbers are those with a dropout of {dropout:g}.")
    traced = trace_step(lm, dataset, text, values, kept, step)
    if kept is not None:
        report(*numbers_of(traced, kept, index, lm), as_json)
        return
    shown = layout.tree(traced.rows, unfolded)
    if values:
        shown += f"\n\n{layout.values(traced.rows, lm.tokenizer, unfolded)}"
    report([row.to_json() for row in traced.rows], shown, as_json)


def check(
    given: Annotated[list[str], words("CONFIG", "A file, a project's folder or a shipped name.")],
    as_json: Json = False,
) -> None:
    """Test a config before a long run. Exits 1 if a test fails."""
    config = load_config(*split_words(given))

    from mingpt.experiment.building import assemble
    from mingpt.inspection.checks import Preflight

    experiment = assemble(config)
    experiment.own_callbacks()
    data = experiment.data
    preflight = Preflight(experiment.model, data.train, data.val, experiment.config)
    results = []
    for result in preflight.checks():
        results.append(result)
        if not as_json:
            verdict = {True: "pass", False: "FAIL", None: "skip"}[result.passed]
            advice = f"\n      {result.advice}" if result.passed is False else ""
            report(None, f"{verdict}  {result.name}: {result.figure}{advice}", as_json)
    forecast = preflight.forecast()
    summary = (
        f"\nThe run should take about {duration(forecast.seconds)} and "
        f"{scaled(forecast.memory_bytes, 'B')}, for {forecast.passes:.3g} passes over the data."
    )
    report({"checks": [asdict(r) for r in results], **asdict(forecast)}, summary, as_json)
    if any(result.passed is False for result in results):
        raise Exit(1)


def explain(
    model: common.Model = None,
    prompt: Annotated[
        str | None, Option(help="At most 256 tokens. Default: the model's own text.")
    ] = None,
    prompt_file: common.PromptFile = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="The page. Default: explain.html")
    ] = None,
    live: Annotated[
        bool, Option("--live", help="Serve the page on this machine, with the model behind it.")
    ] = False,
    port: Annotated[int, Option(min=0, max=65535, help="For --live. 0 takes a free one.")] = 0,
    ablate: common.Ablate = None,
    device: common.Device = "auto",
    precision: common.Precision = "auto",
    config: common.TrustedConfig = None,
    as_json: Json = False,
) -> None:
    """Open a model up on a prompt, as one HTML file or as a live page."""
    if (output if live else port) or (prompt is not None and prompt_file):
        raise UserError("Give --prompt or --prompt-file, and --output or --live with its --port.")
    output = output or Path("explain.html")
    if output.suffix.lower() not in (".html", ".htm") or not output.parent.is_dir():
        raise UserError(f"{output} must be an .html file in a folder that exists.")

    from mingpt.inspection.page.explainer import Explainer
    from mingpt.tensors.sites import NO_ATTENTION, attention_sites

    history = mingpt.history(model, device, precision, config)
    explainer, off = Explainer(history), ablate or []
    text = common.read_prompt(prompt_file, history.opened) if prompt_file else prompt
    if not attention_sites(history.opened.fast_model(), "weights"):
        note(NO_ATTENTION)
    if history.run and len(history) == 1:
        note("This run kept no earlier weights, so the page has no slider: see trainer.history_mb.")
    if live:
        from mingpt.inspection.page.server import serve

        with serve(explainer, text, off, port) as server:
            url = f"http://{server.host}:{server.port}/"
            report({"url": url}, url, as_json)
            note("Open that in a browser. Ctrl-C ends.")
            server.serve_forever()
        return
    write_text(output, explainer.static_page(text, off))
    report({"file": str(output)}, str(output), as_json)
    note(f"Open {output.absolute().as_uri()} in a browser.")
