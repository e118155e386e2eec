"""The LoRA adapter that a run goes on from: where it is, and what its settings are. No torch."""

import json
from pathlib import Path
from typing import Any

from trainer.data.hub import hub_origin, locate_files
from trainer.errors import InputError
from trainer.models.config import ModelConfig

_SETTINGS = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_NOT_PLAIN = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)
MERGE_ADVICE = "merge it into its model with peft's `merge_and_unload`, and name that in model.path"


def with_adapter(config: ModelConfig) -> ModelConfig:
    """With `adapter` as a local folder, and the LoRA keys as that adapter has them."""
    if config.adapter is None:
        return config
    folder = _folder(config.adapter)
    stored = _settings(folder)
    targets = stored["target_modules"]
    own = {
        "lora_rank": max([stored["r"], *(stored.get("rank_pattern") or {}).values()]),
        "lora_alpha": stored["lora_alpha"],
    }
    for key, value in own.items():
        # peft doubles the rank of experts' joined matrices, so `r` is the rank that was asked for.
        if getattr(config, key) not in (None, 0, value, stored.get(key, stored["r"])):
            raise InputError(
                f"model.{key} is {getattr(config, key):g}, but model.adapter has {value:g}, and "
                f"keeps it: unset model.{key}"
            )
    if config.target_modules != "all-linear" and set(config.target_modules) != set(targets):
        raise InputError(
            f"model.adapter keeps its own layers ({targets}): unset model.target_modules"
        )
    return config.model_copy(update={**own, "adapter": str(folder)})


def adapter_notices(config: ModelConfig, model: Path) -> list[str]:
    """States the reference, and warns of an adapter that was trained on another model."""
    if config.adapter is None:
        return []
    reference = "with" if config.reference == "start" else "without"
    notices = [f"Going on from {config.adapter}; KL is against the model {reference} that adapter."]
    base = _settings(_folder(config.adapter)).get("base_model_name_or_path")
    if base and _short_name(Path(base)) != _short_name(model):
        notices.append(f"That adapter was trained on {base}: check that model.path is that model.")
    return notices


def base_of(adapter: str) -> str:
    """The model that an adapter says it was trained on."""
    return str(_settings(_folder(adapter)).get("base_model_name_or_path"))


def _short_name(model: Path) -> str:
    origin = hub_origin(model)
    return Path(origin[0] if origin else model).name.lower()


def _folder(name: str) -> Path:
    folder = locate_files(name, "model.adapter", _SETTINGS, _WEIGHTS)
    # A run keeps its adapter in `model`, and an export in `adapter`.
    places = [
        one for one in (folder, folder / "model", folder / "adapter") if (one / _SETTINGS).is_file()
    ]
    if not places:
        cause = f"has no {_SETTINGS}" if folder.exists() else "does not exist"
        raise InputError(f"model.adapter: {folder} {cause}; a whole model goes in model.path")
    if not any((places[0] / file).is_file() for file in _WEIGHTS):
        raise InputError(f"model.adapter: {places[0]} lacks its weights ({_WEIGHTS[0]})")
    return places[0].absolute()


def _settings(folder: Path) -> dict[str, Any]:
    try:
        stored = dict(json.loads((folder / _SETTINGS).read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"model.adapter: {folder / _SETTINGS} is damaged: {error}") from None
    extras = [key for key in _NOT_PLAIN if stored.get(key)]
    # These change the model's own weights as well.
    if str(start := stored.get("init_lora_weights")).startswith(
        ("pissa", "olora", "loftq", "corda", "lora_ga")
    ):
        extras.append(f"init_lora_weights {start}")
    if stored.get("peft_type") != "LORA" or not {"r", "lora_alpha", "target_modules"} <= set(
        stored
    ):
        extras = [f"peft_type {stored.get('peft_type')}"]
    if extras:
        raise InputError(
            f"model.adapter: {folder} is not plain LoRA ({', '.join(extras)}); {MERGE_ADVICE}"
        )
    return stored
