"""Adding LoRA adapters to a model, through peft."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError
from trainer.models.adapter import MERGE_ADVICE
from trainer.models.config import ModelConfig
from trainer.models.loading import text_name, towers


def add_adapters(model: PreTrainedModel, config: ModelConfig, seed: int) -> Any:
    """Changes `model` in place, and returns peft's wrapper, which knows how to save them."""
    # Importing peft takes a second that full fine-tuning need not pay.
    from peft import LoraConfig, get_peft_model

    targets = config.target_modules
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules=targets if isinstance(targets, str) else list(targets),
        exclude_modules=_tower_pattern(model),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM" if model.get_output_embeddings() is not None else None,
    )
    # peft draws the adapters on the host, so every worker gets the same ones.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return get_peft_model(model, lora).eval()
        except ValueError as error:
            names = {
                name.rpartition(".")[2]
                for name, module in model.named_modules()
                if isinstance(module, torch.nn.Linear | Conv1D)
            }
            raise InputError(
                f"model.target_modules={targets!r} does not pick linear layers of "
                f"{model.name_or_path}. Use `all-linear`, or some of: {', '.join(sorted(names))}."
            ) from error


def load_adapter(model: PreTrainedModel, folder: str) -> Any:
    """As `add_adapters`, for a saved one. peft itself only warns of weights left out."""
    from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict

    misfit = f"model.adapter: {folder} does not fit {model.name_or_path}"
    try:
        lora: Any = LoraConfig.from_pretrained(folder)
        lora.inference_mode, lora.init_lora_weights = False, True
        lora.base_model_name_or_path = None
        weights = load_peft_weights(folder, device="cpu")
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"model.adapter: {folder} is damaged: {error}") from error
    # Loading these would change the model's own weights, which the reference shares.
    if others := [name for name in weights if ".lora_" not in name]:
        raise InputError(f"model.adapter: {folder} also holds `{others[0]}`; {MERGE_ADVICE}")
    if towers(model) and not any(tower in name for tower in towers(model) for name in weights):
        lora.exclude_modules = lora.exclude_modules or _tower_pattern(model)
        _shorten_targets(lora)
    try:
        wrapper = get_peft_model(model, lora).eval()
        own = {text_name(n): n for n in map(saved_name, dict(model.named_parameters("model")))}
        weights = {own.get(text_name(name), name): weight for name, weight in weights.items()}
        loaded = set_peft_model_state_dict(wrapper, weights)
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).splitlines()[:2])
        raise InputError(f"{misfit}: {reason}") from error
    missing = [name for name in loaded.missing_keys if ".lora_" in name]
    if unmatched := [*missing, *loaded.unexpected_keys]:
        raise InputError(f"{misfit}: only one of them has `{unmatched[0]}`")
    return wrapper


def save_adapter(wrapper: Any, folder: Path) -> None:
    """Where `AutoModelForCausalLM` gives a multimodal model's text alone, as with Qwen3.5, each
    weight is saved under its names in both classes. peft skips the one that does not fit."""
    model = wrapper.get_base_model()
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model))
    if two_classes := causal is not type(model):
        _shorten_targets(wrapper.peft_config["default"])
    # Left to itself, peft asks the model hub whether the vocabulary has been resized.
    wrapper.save_pretrained(folder, save_embedding_layers=False)
    model.generation_config.to_json_file(folder / "generation_config.json")
    if two_classes:
        weights = load_file(file := folder / "adapter_model.safetensors")
        both = {n: w.clone() for name, w in weights.items() for n in (name, text_name(name))}
        save_file(both, file, {"format": "pt"})


def adapts_tied_weight(model: Any) -> bool:
    """An adapter changes the embedding or the output layer alone, though they share one matrix."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    tied = layers[0].weight is layers[1].weight
    return tied and any(hasattr(layer, "base_layer") for layer in layers)


def merged(wrapper: Any) -> PreTrainedModel:
    """The model with its adapter added into its weights, in place."""
    if adapts_tied_weight(wrapper):
        head = wrapper.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        for config in (wrapper.config, wrapper.config.get_text_config()):
            config.tie_word_embeddings = False
    model: PreTrainedModel = wrapper.merge_and_unload()
    return model


def _shorten_targets(lora: Any) -> None:
    """To names that match in a multimodal model and in its text alone."""
    for key in ("target_modules", "target_parameters"):
        if isinstance(names := getattr(lora, key), set | list):
            setattr(lora, key, {re.sub(r"^((language_)?model\.)+", "", name) for name in names})


def _tower_pattern(model: PreTrainedModel) -> str | None:
    names = "|".join(towers(model))
    return rf"(model\.)?({names})(\..*)?" if names else None


def saved_name(name: str) -> str:
    """What peft's file calls the adapter weight that a backbone calls `name`."""
    return f"base_model.{name.replace('.default', '')}"
