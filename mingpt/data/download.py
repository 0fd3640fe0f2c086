"""Files from the network: datasets pinned by hash, and files of Hugging Face models."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mingpt.errors import UserError
from mingpt.support.files import cache_folder, digest, sha256
from mingpt.support.terminal import note

TIMEOUT_SECONDS = 5
# By a part of the error. Its type tells too little: a ValueError may be about a hash or a proxy.
CAUSES = {
    "SHA256 hash": "its sha256 differs",
    "dependencies for SOCKS": "your SOCKS proxy needs `pip install pysocks`",
    "socksio": "your SOCKS proxy needs `pip install socksio`",
    "ChunkedEncodingError": "the connection dropped",
    "RemoteProtocolError": "the connection dropped",
}


@dataclass(frozen=True)
class PinnedFile:
    name: str
    url: str
    sha256: str


DATASETS = {
    "tinyshakespeare": PinnedFile(
        "tinyshakespeare.txt",
        "https://raw.githubusercontent.com/karpathy/char-rnn/"
        "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
    "names": PinnedFile(
        "names.txt",
        "https://raw.githubusercontent.com/karpathy/makemore/"
        "988aa59e4d8fefa526d06f3b453ad116258398d4/names.txt",
        "0a30b5557f192f32ab962680889aac5f6fda0f4cecf40a6d0b5694f58ea8cc4d",
    ),
}


def fetch(file: PinnedFile) -> Path:
    """The file from MINGPT_DATA_DIR or the cache, downloaded first if neither has it."""
    chosen = os.environ.get("MINGPT_DATA_DIR")
    folders = [*([Path(chosen).absolute()] if chosen else []), cache_folder() / "datasets"]
    for folder in folders:
        path = folder / file.name
        if path.is_file():
            if sha256(path) != file.sha256:
                raise UserError(
                    f"{path} is not the published file: its sha256 differs. Move it away to "
                    "download it again, or give its path as data.source to use it as it is."
                )
            return path

    import pooch

    pooch.get_logger().setLevel("WARNING")
    read_only = folders[0].exists() and not os.access(folders[0], os.W_OK)
    folder = folders[-1] if read_only else folders[0]
    note(f"Downloading {file.name} to {folder}")
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)
    try:
        pooch.retrieve(file.url, file.sha256, file.name, folder, downloader=downloader)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not download {file.name} ({_cause(error)}). Try again, or fetch\n"
            f"  {file.url}\nand save it as\n  {folder / file.name}"
        ) from error
    return folder / file.name


def model_file(model: str, *names: str) -> Path | None:
    """The first of `names` that a model's folder or hub repository holds.

    Cached files come first, so a model that was fetched once needs no network.
    """
    if Path(model).is_dir():
        return next((path for name in names if (path := Path(model, name)).is_file()), None)
    if cached := _cached_file(model, *names):
        return cached

    from huggingface_hub import hf_hub_download

    for name in names:
        try:
            if _is_on_the_hub(model, name):
                return Path(hf_hub_download(model, name))
        except Exception as error:  # connection errors are those of the hub's HTTP library
            raise UserError(
                f"Could not download {name} of {model} ({_cause(error)}). Try again, or fetch "
                "the model's files in another way and give their folder in place of its name."
            ) from error
    return None


def _cached_file(repository: str, *names: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    for name in names:
        with suppress(OSError, ValueError):
            return Path(hf_hub_download(repository, name, local_files_only=True))
    return None


def _is_on_the_hub(repository: str, name: str) -> bool:
    """One request. Without a network, a download would keep trying for 23 seconds."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    # Most models lack some optional files. That is remembered for the revision in the cache.
    revision = _cached_file(repository, "config.json")
    absence = cache_folder() / "absent" / digest(str(revision), name)
    if absence.exists():
        return False
    try:
        get_hf_file_metadata(hf_hub_url(repository, name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except ImportError:  # a proxy needs a package, so this says nothing about the file
        raise
    except Exception as error:  # a mirror reports a missing file just as it does a missing network
        status = getattr(getattr(error, "response", None), "status_code", None)
        if revision and status == 404:
            with suppress(OSError):
                absence.parent.mkdir(parents=True, exist_ok=True)
                absence.touch()
        elif status and (status == 429 or status >= 500):
            raise  # a model that lost its chat template in this way would answer wrongly
        return False
    return True


def _cause(error: Exception) -> str:
    """A few words. The error's own text is left out, since it may hold a proxy's password."""
    for sign, cause in CAUSES.items():
        if sign in repr(error):
            return cause
    return getattr(error, "strerror", None) or type(error).__name__
