"""The process that holds a vLLM engine. Only this module imports vLLM.

vLLM takes over torch's process group, seeds and thread count, so it cannot share a trainer's.
"""

import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes that vLLM can make room for."""


@dataclass(frozen=True, slots=True)
class EngineSettings:
    model_path: str
    on_gpu: bool
    dtype: str
    max_tokens: int
    lora_rank: int
    gpu_memory_utilization: float
    cache_bytes: int | None
    """Set where trials share the card. vLLM sizes its cache, and checks its sleep, by the whole
    card's free memory, and fails if a neighbour moves that meanwhile. It then does neither."""
    logprobs_mode: str
    stop_tokens: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SharedTensor:
    """Describes the tensor that the trainer has just put at the start of the shared memory."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def within(self, shared: Tensor) -> Tensor:
        size = math.prod(self.shape) * self.dtype.itemsize
        return shared[:size].view(self.dtype).view(self.shape)


class Server:
    """The trainer calls its methods by name."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def start(self, settings: EngineSettings) -> None:
        from vllm import LLM

        rank = next(
            (size for size in _LORA_RANKS if size >= settings.lora_rank), settings.lora_rank
        )
        lora = {"enable_lora": True, "max_lora_rank": rank} if settings.lora_rank else {}
        self._settings = settings
        self._adapter: Any = None
        self._llm = LLM(
            settings.model_path,
            # No memory for a vision tower. Such checkpoints cannot start without their tokenizer.
            language_model_only=True,
            dtype=settings.dtype,
            max_model_len=settings.max_tokens,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            kv_cache_memory_bytes=settings.cache_bytes,
            enable_sleep_mode=settings.on_gpu and not settings.cache_bytes,
            enforce_eager=not settings.on_gpu,
            logprobs_mode=settings.logprobs_mode,
            # The model's own would bring its top-k and its temperature.
            generation_config="vllm",
            **lora,
        )

    def wake(self, part: str) -> None:
        if not self._settings.cache_bytes:
            self._llm.wake_up(tags=[part])

    def sleep(self) -> None:
        """The weights go to the host. The cache is dropped."""
        if not self._settings.cache_bytes:
            self._llm.sleep(level=1)

    def load_adapter(self, folder: str) -> None:
        from vllm.lora.request import LoRARequest

        # vLLM caches adapters by number, so each version needs a new one.
        number = self._adapter.lora_int_id + 1 if self._adapter else 1
        if self._adapter:
            self._llm.llm_engine.remove_lora(self._adapter.lora_int_id)
        self._adapter = LoRARequest(f"policy-{number}", number, folder)
        self._llm.reset_prefix_cache()

    def load_weights(self, path: str, size: int) -> None:
        shared = torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
        tensors = self._receive(shared)
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
        if not self._settings.on_gpu:
            self._llm.apply_model(_repack)
        # Cached prompts were computed with the old weights.
        self._llm.reset_prefix_cache()

    def _receive(self, shared: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each answer tells the trainer that the shared memory is free for the next tensor."""
        device = "cuda" if self._settings.on_gpu else "cpu"
        self._connection.send((None, None))
        while sent := self._connection.recv():
            tensor = sent.within(shared).to(device, copy=True)
            self._connection.send((None, None))
            yield sent.name, tensor

    def sample(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[int], options: Mapping[str, Any]
    ) -> list[tuple[list[int], list[float]]]:
        """Each response's tokens and their log-probabilities."""
        from vllm import SamplingParams

        settings = [
            SamplingParams(
                **options,
                seed=seed,
                stop_token_ids=list(self._settings.stop_tokens),
                ignore_eos=True,  # The trainer's stop tokens are the only ones.
                logprobs=0,
                detokenize=bool(options["stop"]),
            )
            for seed in seeds
        ]
        rows = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        results = self._llm.generate(rows, settings, lora_request=self._adapter, use_tqdm=False)
        outputs = [result.outputs[0] for result in results]
        return [
            (
                list(one.token_ids),
                [at[t].logprob for t, at in zip(one.token_ids, one.logprobs, strict=True)],
            )
            for one in outputs
        ]


def _repack(model: Any) -> None:
    """A CPU's kernels read packed weights. A reload packs neither a tied head nor experts."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)
        elif hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def main(connection: Connection) -> None:
    """Answer each `(method, arguments)` with `(result, None)` or `(None, error)`."""
    server = Server(connection)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(server, method)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"))
