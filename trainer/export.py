"""Turns a run's saved model into folders that load anywhere, and checks them."""

import glob
import json
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer.data.folders import new_folder
from trainer.data.hub import hub_origin
from trainer.inputs.check import check_quantization
from trainer.models.evidence import Evidence
from trainer.models.loading import load_tokenizer, read_model, save_model
from trainer.models.lora import load_adapter, merged
from trainer.models.placement import CPU

_ADAPTER_CONFIG = "adapter_config.json"


def export_model(
    model_folder: Path, base: Path | None, out: Path, foreign: Collection[str] = ()
) -> list[Path]:
    """Write the whole model to `out`; with LoRA, merged, and the adapter to `out/adapter`.

    `base` is the model that the run started from, which only an adapter needs. `foreign` names
    files that someone else put beside the model. Returns the folders written.
    """
    private = shutil.ignore_patterns(".*", *map(glob.escape, foreign))
    with new_folder(out) as folder:
        if not (model_folder / _ADAPTER_CONFIG).is_file():
            load_checked(model_folder, base)
            shutil.copytree(model_folder, folder, ignore=private, dirs_exist_ok=True)
            return [out]
        assert base is not None
        _merge(model_folder, base, folder).check(read_model(str(folder), "causal"), "The merge")
        shutil.copytree(model_folder, folder / "adapter", ignore=private)
        _name_base(folder / "adapter" / _ADAPTER_CONFIG, base)
    return [out, out / "adapter"]


def load_checked(folder: Path, base: Path | None) -> Any:
    """A saved model as its user would load it, unless that is not the model that was trained."""
    evidence = Evidence.read(folder)
    if (folder / _ADAPTER_CONFIG).is_file():
        model = read_model(str(base), "causal")
        if evidence:
            evidence.check_base(model)
        if evidence and evidence.quantization:
            check_quantization(evidence.quantization)
            from trainer.models.quantized import round_weights

            round_weights(model, replace(CPU, quantization=evidence.quantization))
        model = load_adapter(model, str(folder))
    else:
        model = read_model(str(folder), "causal")
    if evidence:
        evidence.check(model, folder)
    return model


def check_base(folder: Path, base: Path) -> bool:
    """Refuse another starting model than that of a checkpoint or model. False if it cannot say."""
    if evidence := Evidence.read(folder):
        evidence.check_base(read_model(str(base), "causal", torch.bfloat16))
    return evidence is not None


def _merge(adapter: Path, base: Path, out: Path) -> Evidence:
    """In float32, since rounding would swallow much of a small update."""
    model = load_checked(adapter, base)
    unmerged, model = Evidence.of(model, 0), merged(model)
    save_model(model, out)
    load_tokenizer(str(base)).save_pretrained(out)
    for stops in adapter.glob("generation_config.json"):
        shutil.copy(stops, out)
    return unmerged


def _name_base(config_path: Path, base: Path) -> None:
    """By its name alone, since an export may be published, and this machine's paths should not."""
    name, revision = hub_origin(base) or (f"./{base.name}", None)
    config = json.loads(config_path.read_text())
    config |= {"base_model_name_or_path": name, "revision": revision}
    config_path.write_text(json.dumps(config, indent=2))
