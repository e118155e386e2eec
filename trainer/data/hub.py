"""Finds models in folders, in the download cache and on the Hugging Face hub. No torch."""

import os
import re
from pathlib import Path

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
        # Many repositories hold the same weights in several formats; one is enough.
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            patterns = [*_SMALL_FILES, weights]
            folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
            if _has_weights(folder):
                return folder
    except OSError as error:
        raise InputError(f"{key}: downloading `{name}` failed: {first_line(error)}") from None
    raise InputError(f"{key}: `{name}` holds no weights that transformers can load")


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
        raise InputError(f"{key}: {folder} lacks its weights ({_WEIGHTS[0]}, or every shard of it)")
    return Path(os.path.abspath(folder))


def _cached_model(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # A name that the hub forbids; `check_on_hub` reports it.
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if _has_weights(folder) and any(folder.glob("tokenizer*")) else None


def _has_weights(folder: Path) -> bool:
    if any((folder / file).is_file() for file in _WEIGHTS):
        return True
    shards = [*folder.glob("*-of-*.safetensors")] or [*folder.glob("*-of-*.bin")]
    return bool(shards) and shards[0].stem.rpartition("-")[2].lstrip("0") == str(len(shards))
