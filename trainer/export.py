"""Turns a run's saved model into folders that load anywhere."""

import json
import os
import shutil
from pathlib import Path

from trainer.data.folders import new_folder
from trainer.data.hub import hub_origin
from trainer.errors import InputError

_ADAPTER_CONFIG = "adapter_config.json"
_HIDDEN = shutil.ignore_patterns(".*")


def export_model(model_folder: Path, base: Path, out: Path) -> list[Path]:
    """Write the whole model to `out`; with LoRA, merged, and the adapter to `out/adapter`.

    `base` is the model that the run started from. Returns the folders written.
    """
    is_adapter = (model_folder / _ADAPTER_CONFIG).is_file()
    if not is_adapter and not (model_folder / "config.json").is_file():
        raise InputError(f"{model_folder} holds no saved model")
    with new_folder(out) as folder:
        if not is_adapter:
            shutil.copytree(model_folder, folder, ignore=_HIDDEN, dirs_exist_ok=True)
            return [out]
        _merge(model_folder, base, folder)
        shutil.copytree(model_folder, folder / "adapter", ignore=_HIDDEN)
        _name_base(folder / "adapter" / _ADAPTER_CONFIG, base)
    return [out, out / "adapter"]


def _merge(adapter: Path, base: Path, out: Path) -> None:
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from trainer.models.loading import load_tokenizer, quiet

    with quiet():
        # In half precision, rounding would swallow much of a small update.
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
    load_tokenizer(str(base)).save_pretrained(out)


def _name_base(config_path: Path, base: Path) -> None:
    """A model from the hub goes by its name, since this machine's cache means nothing elsewhere."""
    name, revision = hub_origin(base) or (os.path.abspath(base), None)
    config = json.loads(config_path.read_text())
    config |= {"base_model_name_or_path": name, "revision": revision}
    config_path.write_text(json.dumps(config, indent=2))
