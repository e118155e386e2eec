"""Adding LoRA adapters to a model, through peft."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError
from trainer.models.adapter import MERGE_ADVICE
from trainer.models.config import ModelConfig


def add_adapters(model: PreTrainedModel, config: ModelConfig, seed: int) -> Any:
    """Changes `model` in place, and returns peft's wrapper, which knows how to save them."""
    # Importing peft takes a second that full fine-tuning need not pay.
    from peft import LoraConfig, get_peft_model

    targets = config.target_modules
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules=targets if isinstance(targets, str) else list(targets),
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
    try:
        wrapper = get_peft_model(model, lora).eval()
        loaded = set_peft_model_state_dict(wrapper, weights)
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).splitlines()[:2])
        raise InputError(f"{misfit}: {reason}") from error
    missing = [name for name in loaded.missing_keys if ".lora_" in name]
    if unmatched := [*missing, *loaded.unexpected_keys]:
        raise InputError(f"{misfit}: only one of them has `{unmatched[0]}`")
    return wrapper


def saved_name(name: str) -> str:
    """What peft's file calls the adapter weight that a backbone calls `name`."""
    return f"base_model.{name.replace('.default', '')}"
