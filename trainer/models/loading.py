"""Loading tokenizers and models, and keeping them for the next trial in this process."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import logging as hf_logging

from trainer.cache import Stamp, stamp
from trainer.errors import InputError
from trainer.models.evidence import checksum
from trainer.models.placement import CPU, DevicePlacement
from trainer.models.process import tune_process
from trainer.models.shape import SUITS_BFLOAT16, suits_bfloat16

Kind = Literal["causal", "classifier"]

# A policy, a critic's starting point, a reward model and a monitor.
_KEPT_MODELS = 4


def load_tokenizer(path: str) -> PreTrainedTokenizerBase:
    """The tokenizer is shared with every other caller: do not change its settings."""
    return _load_tokenizer(path, stamp([Path(path)]))


def load_config(path: str) -> PretrainedConfig:
    with loading("config", path):
        config: PretrainedConfig = AutoConfig.from_pretrained(path)
    return config


def load_frozen(
    path: str, kind: Kind = "causal", placement: DevicePlacement = CPU
) -> PreTrainedModel:
    """A model without gradients, shared with every other caller: never change it."""
    return _load_model(path, stamp([Path(path)]), kind, placement)


def load_to_train(
    path: str, kind: Kind, placement: DevicePlacement, *, adapters: bool, sharded: bool
) -> PreTrainedModel:
    """For the caller alone, with dropout off. Weights that are to learn are float32."""
    if sharded:
        model = read_model(path, kind)
    elif adapters:
        # New modules around the shared frozen tensors, so that adapters can be added for free.
        model = load_frozen(path, kind, placement)
        same = {id(one): torch.nn.Parameter(one.detach(), False) for one in model.parameters()}
        model = copy.deepcopy(model, same)
    else:
        model = copy.deepcopy(load_frozen(path, kind, CPU))
        model.to(placement.device).requires_grad_(True)
    for tower in towers(model).values():
        tower.requires_grad_(False)
    return model


def towers(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """The parts of a multimodal model that text never passes through, by name."""
    if model.config.get_text_config() is model.config:
        return {}
    text = {model.get_decoder(), model.get_output_embeddings()}
    parts = model.base_model.named_children()
    return {name: part for name, part in parts if text.isdisjoint(part.modules())}


def text_name(name: str) -> str:
    """A weight's name, alike in a multimodal model and in the class that holds only its text."""
    return name.replace("language_model.", "")


def save_model(model: PreTrainedModel, folder: Path, **options: Any) -> None:
    """transformers loads generation settings that it refuses to save, so they are written apart."""
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with quiet():
            model.save_pretrained(folder, **options)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    # A multimodal model cannot be served without these.
    for file in Path(str(model.name_or_path)).glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)


def forget_models() -> None:
    """Free the kept models, in a process that will not train them."""
    _load_model.cache_clear()


@contextmanager
def quiet() -> Iterator[None]:
    """Keep transformers' progress bars and load reports out of the terminal."""
    verbosity, had_bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    if had_bars:
        hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if had_bars:
            hf_logging.enable_progress_bar()


@lru_cache(maxsize=2 * _KEPT_MODELS)
def _load_tokenizer(path: str, files: Stamp) -> PreTrainedTokenizerBase:
    with loading("tokenizer", path):
        # Beside vLLM, transformers would pick Mistral's own tokenizer, which has no chat template.
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            path, mistral_format=False
        )
    return tokenizer


@lru_cache(maxsize=2 * _KEPT_MODELS)
def _load_model(path: str, files: Stamp, kind: Kind, placement: DevicePlacement) -> PreTrainedModel:
    model = read_model(path, kind, placement.dtype)
    if placement.quantization:
        from trainer.models.quantized import quantize

        vars(model)["base_checksum"] = checksum(model.parameters())
        quantize(model, placement)
    model.to(placement.device).requires_grad_(False)
    return model


def read_model(path: str, kind: Kind, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """On the host and not kept, so that nothing whole is left once it has been sharded."""
    tune_process()
    config = load_config(path)
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "bitsandbytes":
        raise InputError(f"{path} is stored quantized: name its original, with model.quantization")
    loader: Any = AutoModelForCausalLM if kind == "causal" else AutoModelForSequenceClassification
    # As its published class, so that what is saved fits wherever the original does.
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if (
        multimodal in (config.architectures or ())
        and kind == "causal"
        and not config.is_encoder_decoder
    ):
        loader = AutoModelForImageTextToText
    with loading("model", path):
        loaded: Any = loader.from_pretrained(
            path, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        wanted = "a causal language model" if kind == "causal" else "a sequence classifier"
        raise InputError(f"{path} is not {wanted}: it has no weights for `{missing[0]}`.")
    if misfits := sorted(loaded[1]["mismatched_keys"]):
        raise InputError(
            f"In {path}, `{misfits[0][0]}` is not of the shape that config.json gives."
        )
    if suits_bfloat16(config.to_dict()):
        setattr(model.config, SUITS_BFLOAT16, True)
    # They may still be mapped from the file, and would change with it, or vanish.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    model.eval()
    return model


@contextmanager
def loading(what: str, path: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the {what} from `{path}`: {reason}") from error
