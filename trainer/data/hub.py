"""Finds models in folders, in the download cache and on the Hugging Face hub. No torch."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.errors import InputError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_TIMEOUT_S = 10
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def is_hub_name(name: str) -> bool:
    return _HUB_NAME.fullmatch(name) is not None


def check_model(name: str, key: str) -> Path | None:
    """The model's folder, or `None` if it has yet to be downloaded. `key` is for messages."""
    folder = Path(name).expanduser()
    if folder.exists() or not is_hub_name(name):
        return _checked_folder(folder, key)
    cached = _cached_model(name)
    if cached is None:
        check_on_hub(name, "model", key)
    return cached


def locate_model(name: str, key: str) -> Path:
    """The model's folder, after downloading it if need be."""
    if folder := check_model(name, key):
        return folder
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"))
        # Many repositories hold the same weights in several formats; one is enough.
        for files in _weight_files(folder):
            snapshot_download(name, allow_patterns=files)
            if _has_weights(folder):
                return folder
    except OSError as error:
        raise InputError(f"{key}: downloading `{name}` failed: {first_line(error)}") from None
    raise InputError(f"{key}: `{name}` holds no weights that transformers can load")


def read_model_config(name: str, key: str) -> dict[str, Any]:
    """The model's config.json. Of a model that has yet to be downloaded, only that is fetched."""
    from huggingface_hub import hf_hub_download

    folder = check_model(name, key)
    try:
        path = folder / "config.json" if folder else Path(hf_hub_download(name, "config.json"))
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{key}: cannot read `{name}`'s config.json: {first_line(error)}"
        ) from None


def check_on_hub(name: str, kind: str, key: str) -> None:
    """Ask once, with a short time-out: the libraries' own retries take minutes to give up."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    missing = f"{key}: `{name}` is not a {'folder' if kind == 'model' else 'file'} here"
    if constants.is_offline_mode():
        raise InputError(
            f"{missing} nor a downloaded {kind}, and HF_HUB_OFFLINE forbids fetching it"
        )
    file = "config.json" if kind == "model" else "README.md"
    try:
        get_hf_file_metadata(hf_hub_url(name, file, repo_type=kind), timeout=_HUB_TIMEOUT_S)
    except errors.GatedRepoError:
        fix = "accept its terms on the Hugging Face hub and run `hf auth login`"
        raise InputError(f"{key}: `{name}` is gated; {fix}") from None
    except errors.EntryNotFoundError:
        if kind == "model":
            raise InputError(f"{missing}, and the hub has no {file} under that name") from None
    except errors.RepositoryNotFoundError:
        fix = "check the spelling, or run `hf auth login` if it is private"
        raise InputError(f"{missing} nor a {kind} on the Hugging Face hub; {fix}") from None
    except Exception as error:  # The hub's HTTP library, and so its errors, vary with its version.
        cause = f"the Hugging Face hub did not serve it ({first_line(error)})"
        raise InputError(f"{missing} nor a downloaded {kind}, and {cause}") from None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _checked_folder(folder: Path, key: str) -> Path:
    if not folder.is_dir():
        cause = "is a file; name the model's folder" if folder.exists() else "does not exist"
        raise InputError(f"{key}: {folder} {cause}")
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            fix = "use the merged model that `autotune export --to model` writes"
            raise InputError(f"{key}: {folder} holds only a LoRA adapter; {fix}")
        raise InputError(f"{key}: {folder} is not a model folder: it has no config.json")
    if not _has_weights(folder):
        wanted = f"{_WEIGHTS[0]}, or its index and every shard that the index names"
        raise InputError(f"{key}: {folder} lacks its weights ({wanted})")
    return Path(os.path.abspath(folder))


def _cached_model(name: str) -> Path | None:
    """`None` also for a download that was cut short, so that it is taken up again."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns="config.json", local_files_only=True))
    except (OSError, ValueError):  # Not there, or a name that the hub forbids.
        return None
    return folder if _has_weights(folder) and any(folder.glob("tokenizer*")) else None


def _has_weights(folder: Path) -> bool:
    return any(all((folder / file).is_file() for file in files) for files in _weight_files(folder))


def _weight_files(folder: Path) -> Iterator[list[str]]:
    """Each set of files that transformers could load. Only an index knows the shards' names."""
    for name in _WEIGHTS:
        yield [name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                yield sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise InputError(f"{index} is damaged: it does not list the shards") from None
