"""Finds models in folders, in the download cache and on the Hugging Face hub. No torch."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.errors import InputError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_TIMEOUT_S = 10
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def is_hub_name(name: str) -> bool:
    return _HUB_NAME.fullmatch(name) is not None


def split_revision(name: str) -> tuple[str, str | None]:
    """A model on the hub may be named as `name@revision`."""
    repo, _, revision = name.partition("@")
    return repo, revision or None


def hub_origin(folder: Path) -> tuple[str, str] | None:
    """The name and the commit of a model in the download cache."""
    cached = re.search(r"models--([^/]+)/snapshots/([^/]+)$", folder.as_posix())
    return (cached[1].replace("--", "/"), cached[2]) if cached else None


def check_model(name: str, key: str) -> Path | None:
    """The model's folder, or `None` if it has yet to be downloaded. `key` is for messages."""
    folder, (repo, revision) = Path(name).expanduser(), split_revision(name)
    if revision and not folder.exists() and Path(repo).expanduser().exists():
        raise InputError(f"{key}: {repo} is a folder, and only a model on the hub has a revision")
    if folder.exists() or not is_hub_name(repo):
        return _checked_folder(folder, key)
    # A download that was cut short is taken up again.
    cached = _cached(name, "config.json")
    if cached and _has_weights(cached) and any(cached.glob("tokenizer*")):
        return cached
    check_on_hub(name, "model", key)
    return None


def locate_model(name: str, key: str) -> Path:
    """The model's folder, after downloading it if need be."""
    if folder := check_model(name, key):
        return folder
    # Many repositories hold the same weights in several formats; one is enough.
    for files in _weight_files(_download(name, key, _SMALL_FILES, "*/*")):
        if _has_weights(folder := _download(name, key, files)):
            return folder
    raise InputError(f"{key}: `{name}` holds no weights that transformers can load")


def locate_files(name: str, key: str, settings: str, weights: Sequence[str] = ()) -> Path:
    """A folder as it is. Of a name on the hub, only these files are fetched."""
    folder = Path(name).expanduser()
    if folder.exists() or not is_hub_name(split_revision(name)[0]):
        return folder
    cached = _cached(name, settings)
    if cached and any((cached / file).is_file() for file in weights or [settings]):
        return cached
    check_on_hub(name, "model", key, settings)
    return _download(name, key, [settings, *weights])


def read_model_config(name: str, key: str) -> dict[str, Any]:
    folder = locate_files(name, key, "config.json")
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{key}: cannot read `{name}`'s config.json: {first_line(error)}"
        ) from None


def check_on_hub(name: str, kind: str, key: str, file: str | None = None) -> None:
    """Ask once, with a short time-out: the libraries' own retries take minutes to give up."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    missing = f"{key}: `{name}` is not a {'folder' if kind == 'model' else 'file'} here"
    if constants.is_offline_mode():
        raise InputError(
            f"{missing} nor a downloaded {kind}, and HF_HUB_OFFLINE forbids fetching it"
        )
    file = file or ("config.json" if kind == "model" else "README.md")
    repo, revision = split_revision(name)
    try:
        url = hf_hub_url(repo, file, repo_type=kind, revision=revision)
        get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_S)
    except errors.RevisionNotFoundError:
        raise InputError(f"{key}: `{repo}` has no branch, tag or commit `{revision}`") from None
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
            fix = "name it in model.adapter, or merge it with `autotune export --to model`"
            raise InputError(f"{key}: {folder} holds only a LoRA adapter; {fix}")
        raise InputError(f"{key}: {folder} is not a model folder: it has no config.json")
    if not _has_weights(folder):
        wanted = f"{_WEIGHTS[0]}, or its index and every shard that the index names"
        raise InputError(f"{key}: {folder} lacks its weights ({wanted})")
    return Path(os.path.abspath(folder))


def _cached(name: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repo, revision = split_revision(name)
    with suppress(ValueError):  # a name that the hub forbids
        if isinstance(found := try_to_load_from_cache(repo, file, revision=revision), str):
            return Path(found).parent
    return None


def _download(name: str, key: str, files: list[str], but: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    repo, revision = split_revision(name)
    try:
        return Path(
            snapshot_download(repo, revision=revision, allow_patterns=files, ignore_patterns=but)
        )
    except OSError as error:
        raise InputError(f"{key}: downloading `{name}` failed: {first_line(error)}") from None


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
