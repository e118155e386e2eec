"""The policy's weights as vLLM takes them: under a checkpoint's names, a layer at a time."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from trainer.models.loading import towers
from trainer.models.lora import saved_name
from trainer.models.policy import Policy
from trainer.parallel.layout import WeightLayout

# vLLM is known to apply these families' adapters under the names that peft gives them. For the
# rest it has no adapters, wants those of experts in another form, or skips a name without a word.
_ADAPTER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LAYER = re.compile(r".*?\.\d+\.")


def adapter_rank(policy: Policy) -> int:
    """The rank of the adapters, if vLLM can take them as they are; else 0, and they are merged."""
    model: Any = policy.backbone.model
    in_layers = all(_LAYER.match(name) and ".lora_" in name for name in policy.named_parameters())
    if not in_layers or model.config.model_type not in _ADAPTER_FAMILIES:
        return 0
    return max((min(weight.shape) for weight in policy.named_parameters().values()), default=0)


@torch.no_grad()
def write_adapter(policy: Policy, layout: WeightLayout, folder: Path) -> None:
    """All workers call this together."""
    model: Any = policy.backbone.model
    dtype = policy.backbone.placement.dtype
    tensors = {
        saved_name(name): layout.gathered(weight.to(dtype)).cpu().contiguous()
        for name, weight in policy.named_parameters().items()
    }
    model.peft_config["default"].save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")


@torch.no_grad()
def checkpoint_tensors(policy: Policy, layout: WeightLayout) -> Iterator[tuple[str, Tensor]]:
    """In the precision of the products, with any adapters merged. All workers read it together."""
    model, dtype = policy.backbone.model, policy.backbone.placement.dtype
    adapters = [module for module in model.modules() if hasattr(module, "get_delta_weight")]
    # An adapter works out its change from whole weights. Without any, one layer is whole at a time.
    with layout.whole(policy.backbone) if adapters else nullcontext():
        adapter_of = {id(_adapted_weight(adapter)): adapter for adapter in adapters}

        def sent(weight: Tensor) -> Tensor:
            if not isinstance(weight, nn.Parameter):
                return weight
            adapter: Any = adapter_of.get(id(weight))
            merged = weight.float() + adapter.get_delta_weight("default") if adapter else weight
            return layout.gathered(merged.to(dtype))

        for _, named in groupby(_saved_tensors(model), lambda item: _LAYER.findall(item[0])[:1]):
            layer = {name: sent(weight) for name, weight in named}
            yield from revert_weight_conversion(model, layer).items()


def _adapted_weight(adapter: Any) -> Any:
    """Experts are one tensor in their module, and not a layer each."""
    return adapter.get_param() if hasattr(adapter, "get_param") else adapter.get_base_layer().weight


def _saved_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """What `state_dict` holds, which would shard a whole model again. Tied weights come once."""
    seen = set()
    for prefix, module in model.named_modules(memo=set(towers(model).values())):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            path = f"{prefix}.{name}".lstrip(".").replace(".base_layer", "")
            skipped = ".lora_" in path or name in module._non_persistent_buffers_set
            if not skipped and id(tensor) not in seen:
                seen.add(id(tensor))
                yield path, tensor
