"""The process that holds a vLLM engine. Only this module imports vLLM.

vLLM takes over torch's process group, seeds and thread count, so it cannot share a trainer's.
"""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainer.child import GONE, connect

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes that vLLM can make room for."""


@dataclass(frozen=True, slots=True)
class Start:
    model_path: str
    on_gpu: bool
    dtype: str
    max_tokens: int
    lora_rank: int
    gpu_memory_utilization: float
    stop_tokens: tuple[int, ...]


class Server:
    """The trainer calls its methods by name."""

    def start(self, settings: Start) -> None:
        from vllm import LLM

        rank = next(
            (size for size in _LORA_RANKS if size >= settings.lora_rank), settings.lora_rank
        )
        lora = {"enable_lora": True, "max_lora_rank": rank} if settings.lora_rank else {}
        self._settings = settings
        self._adapter: Any = None
        self._llm = LLM(
            settings.model_path,
            skip_tokenizer_init=True,
            dtype=settings.dtype,
            max_model_len=settings.max_tokens,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            enable_sleep_mode=settings.on_gpu,
            enforce_eager=not settings.on_gpu,
            # After the temperature, as the trainer takes them; and with no top-k from the model.
            logprobs_mode="processed_logprobs",
            generation_config="vllm",
            **lora,
        )

    def wake(self) -> None:
        self._llm.wake_up()

    def sleep(self) -> None:
        self._llm.sleep(level=1)

    def load(self, folder: str) -> None:
        if self._settings.lora_rank:
            from vllm.lora.request import LoRARequest

            # vLLM caches adapters by number, so each version needs a new one.
            number = self._adapter.lora_int_id + 1 if self._adapter else 1
            if self._adapter:
                self._llm.llm_engine.remove_lora(self._adapter.lora_int_id)
            self._adapter = LoRARequest(f"policy-{number}", number, folder)
        else:
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            if not self._settings.on_gpu:
                self._llm.apply_model(_repack_head)
        # Cached prompts were computed with the old weights.
        self._llm.reset_prefix_cache()

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[int],
        max_tokens: int,
        temperature: float,
    ) -> list[tuple[list[int], list[float]]]:
        """Each response's tokens and their log-probabilities. Temperature 0 is greedy."""
        from vllm import SamplingParams

        settings = [
            SamplingParams(
                temperature=temperature,
                max_tokens=max_tokens,
                seed=seed,
                stop_token_ids=list(self._settings.stop_tokens),
                logprobs=0,
                detokenize=False,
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


def _repack_head(model: Any) -> None:
    """On a CPU the output layer is a packed copy, which a reload skips if its weight is tied."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)


def main() -> None:
    """Answer each `(method, arguments)` with `(result, None)` or `(None, error)`."""
    connection, server = connect(), Server()
    while True:
        try:
            method, arguments = connection.recv()
        except GONE:
            return
        try:
            connection.send((getattr(server, method)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"))


if __name__ == "__main__":
    main()
