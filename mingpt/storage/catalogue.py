"""The `runs` folder: making room for a run, and finding the one that a name stands for."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from mingpt.config import Config, load_config
from mingpt.errors import UserError
from mingpt.storage.runs import Run
from mingpt.support.files import digest, sha256
from mingpt.support.terminal import note

RUNS = Path("runs")


def require_unused(folder: Path) -> None:
    run = Run(folder)
    if run.exists():
        raise UserError(
            f"{folder} already holds a run. Choose another out_dir, or carry on with: "
            f"{run.resume_command}"
        )
    # A run that was killed before it had a config leaves only these.
    leftovers = {"code", "run.json"} if (folder / ".lock").exists() else set()
    if folder.is_file() or {path.name for path in folder.glob("[!.]*")} - leftovers:
        raise UserError(f"{folder} is not an empty folder. Choose another out_dir.")


def home_of(config: Config) -> Path:
    """The run's own folder if the config names one, and else the folder of its numbered runs."""
    return (
        Path(config.out_dir).expanduser() if config.out_dir else RUNS / (config.name or "unnamed")
    )


def make_folder(config: Config) -> Run:
    home = home_of(config)
    try:
        home.mkdir(parents=True, exist_ok=True)
        if config.out_dir:
            return Run(home)
        taken = [int(path.name) for path in home.iterdir() if path.name.isdecimal()]
        for number in count(max(taken, default=0) + 1):
            with suppress(FileExistsError):  # another process was quicker
                (home / str(number)).mkdir()
                break
        return Run(home / str(number))
    except OSError as error:
        raise UserError(f"Cannot make the run's folder: {error}. Set out_dir.") from error


def runs_under(*folders: Path) -> list[Run]:
    """The runs in or below the folders, by when they were started or resumed, oldest first."""
    walks = (entry for folder in folders or [RUNS] for entry in os.walk(folder))
    places = {os.path.abspath(place): place for place, _, files in walks if "config.yaml" in files}
    runs = [run for place in places.values() if (run := Run(Path(place))).exists()]
    return sorted(runs, key=lambda run: (run.config_file.stat().st_mtime_ns, str(run)))


def find_run(path: str | os.PathLike[str] | None, with_model: bool = False) -> Run:
    """A run's folder, or the newest run of a project, of a folder of runs, or with None of all."""
    place = RUNS if path is None else Path(path).expanduser()
    run = Run(place.parent if place.name == "last.safetensors" else place)
    if run.exists():
        runs = [run]
    elif run.config_file.exists() or place.is_file():
        runs = _runs_of(place if place.is_file() else run.config_file)
    else:
        runs = runs_under(place)
    if not runs:
        raise UserError(f"There is no run in {place}. `mingpt train` makes one.")
    chosen = next((r for r in reversed(runs) if not with_model or r.model_file()), None)
    if chosen is None:
        raise UserError(
            f"{runs[-1]} has no trained weights yet. If it is no longer running, carry on with: "
            f"{runs[-1].resume_command}"
        )
    if chosen != runs[-1]:
        note(f"{runs[-1]} has no trained weights yet, so the run before it is used.")
    elif chosen != run and not with_model:  # opening a model says which it is
        note(f"Using the newest run, {chosen}")
    return chosen


def identify_config(file: Path) -> dict[str, Any]:
    """What a run notes of its config file, so that it is still found after a renaming."""
    place = None
    with suppress(UserError):
        # Renaming a folder keeps its inode. But inodes are used again, so the data must agree too.
        data = load_config(file).data
        sources = data.source if isinstance(data.source, list) else [data.source]
        names = [Path(str(name)).name for name in (*sources, data.dataset and data.dataset.path)]
        place = digest(file.parent.stat().st_ino, file.name, names)
    return {"file": str(file.resolve()), "sha256": sha256(file), "place": place}


def _runs_of(config_file: Path) -> list[Run]:
    """The runs that were trained from this file, whatever it and they were called then."""
    own = identify_config(config_file)
    homes = [RUNS / config_file.resolve().parent.name]
    with suppress(UserError):
        homes.append(home_of(load_config(config_file)))

    def is_ours(run: Run) -> bool:
        origin = run.notes().get("config_file") or {}
        if origin.get("file") == own["file"] or (
            own["place"] and origin.get("place") == own["place"]
        ):
            return True
        if os.path.exists(origin.get("file", "")):
            return False  # it belongs to another project
        return origin.get("sha256") == own["sha256"] or bool(
            {run.folder, run.folder.parent} & {*homes}
        )

    return [run for run in runs_under(RUNS, *homes) if is_ours(run)]
