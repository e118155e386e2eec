"""The engine that writes a run's responses, native or vLLM."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from trainer.config import TrainerConfig
from trainer.episodes.episode import Turn
from trainer.errors import InputError
from trainer.footprint import activation_bytes
from trainer.inputs.setup import Setup
from trainer.interface import Notice
from trainer.models.policy import Policy
from trainer.parallel.layout import WeightLayout
from trainer.rollout.draw import Drawing
from trainer.rollout.pasts import Past, forget
from trainer.rollout.request import Request
from trainer.rollout.stops import StopStrings
from trainer.rollout.vllm import VllmEngine
from trainer.sequences import Tokens
from trainer.step.out_of_memory import Limit, Retrier

Say = Callable[[Sequence[Tokens], Tensor, Sequence[Past]], list[Turn]]
# Having to sample in more waves than this is worth a notice.
_FEW_WAVES = 4


class RolloutEngine:
    def __init__(
        self,
        config: TrainerConfig,
        setup: Setup,
        policy: Policy,
        layout: WeightLayout,
        retrier: Retrier,
    ) -> None:
        self.name = "native" if config.rollout.engine == "auto" else config.rollout.engine
        """What `auto` has turned out to mean."""
        self._config, self._model_path = config, setup.model_path
        self._policy, self._layout, self._retrier = policy, layout, retrier
        rollout = config.rollout
        self._drawing = Drawing(rollout.temperature, False, rollout.top_p, rollout.top_k)
        self._strings = StopStrings(rollout.stop, setup.decode) if rollout.stop else None
        self._rows = Limit()
        self._vllm: VllmEngine | None = None
        self._stale = True
        self._notices: dict[str, Notice | None] = {}
        """By topic, so that each is given once. `None` once it has been taken."""

    def start(self, trained: Sequence[Tensor]) -> None:
        """Call this once all else that stays on the device is there, so that a misfit shows now."""
        policy, choice = self._policy, self._config.rollout.engine
        if shape := policy.backbone.shape:
            activations = activation_bytes(self._config, shape, policy.device.type == "cuda")
            policy.sampler.reserved_bytes = activations + sum(weight.nbytes for weight in trained)
        # On a CPU the native engine is the faster.
        if choice == "vllm" or (choice == "auto" and policy.device.type == "cuda"):
            obstacle = self._start_vllm()
            if obstacle and choice == "vllm":
                raise InputError(f"{obstacle}\nrollout.engine=native samples without vLLM.")
            self.name = "native" if obstacle else "vllm"
            if choice == "auto":
                chosen = f"the native engine: {obstacle}" if obstacle else "vLLM"
                self._note("engine", Notice("engine", f"Sampling with {chosen}."))
        for number, message in enumerate(self._slower_paths()):
            self._note(f"path {number}", Notice("slow_path", message))

    def weights_changed(self) -> None:
        self._stale = True

    @property
    def reports_logprobs(self) -> bool:
        return not self._vllm or self._vllm.reports_logprobs

    @contextmanager
    def speaking(self, greedy: bool) -> Iterator[Say]:
        """All workers enter this together. Inside, each samples as often as it likes."""
        drawing, vllm = replace(self._drawing, greedy=greedy), self._vllm

        def say(texts: Sequence[Tokens], uniforms_BT: Tensor, pasts: Sequence[Past]) -> list[Turn]:
            request = Request(texts, uniforms_BT, drawing, self._strings, pasts)
            return vllm.generate(request) if vllm else self._sample_natively(request)

        with vllm.awake(self._stale) if vllm else self._layout.whole(self._policy.backbone):
            self._stale = False
            yield say
            if self._layout.sharded:  # The weights will be gathered to other addresses.
                self._policy.sampler.release()

    def take_notices(self) -> list[Notice]:
        notices = [notice for notice in self._notices.values() if notice]
        self._notices = dict.fromkeys(self._notices)
        return notices

    def close(self) -> None:
        self._policy.sampler.release()
        if self._vllm:
            self._vllm.close()
            self._vllm = None

    def _sample_natively(self, request: Request) -> list[Turn]:
        sampler, count = self._policy.sampler, len(request.prompts)

        def halve_rows() -> str | None:
            forget(request.pasts)  # Some may hold the tokens of the try that failed.
            if sampler.release():
                return "the sampler's cache freed"
            rows = sampler.rows or int(min(sampler.max_rows, count))
            sampler.max_rows = self._rows.lower(max(rows // 2, 1))
            return f"{sampler.max_rows} responses at a time" if rows > 1 else None

        sampler.max_rows = self._rows.relax()
        turns = self._retrier.run("sampling", partial(self._policy.sample, request), halve_rows)
        if failure := sampler.graphs.failure:
            message = f"Sampling goes on without CUDA graphs, several times slower: {failure}"
            self._note("graphs", Notice("slow_path", message))
        if self._policy.device.type == "cuda" and count > _FEW_WAVES * sampler.rows:
            message = (
                f"The GPU has room to sample only {sampler.rows} of {count} responses at a time, "
                "which is slow. `model.lora_rank` or more `workers` would leave it more."
            )
            self._note("room", Notice("slow_path", message))
        return turns

    def _start_vllm(self) -> str | None:
        """Why vLLM cannot serve, if it cannot. The workers all use it, or none does."""
        group, obstacle = self._layout.group, None
        try:
            if self._config.model.quantization:
                raise InputError("vLLM would sample without `model.quantization`")
            if find_spec("vllm") is None:
                raise InputError("vLLM is not installed (`pip install '.[vllm]'`)")
            self._vllm = VllmEngine(self._config, self._model_path, self._policy, self._layout)
        except InputError as error:
            obstacle = str(error)
        if not any(obstacles := group.gather([obstacle])):
            assert self._vllm is not None
            obstacles = group.gather([self._vllm.rehearse()])
        if any(obstacles):
            self.close()
        return next(filter(None, obstacles), None)

    def _slower_paths(self) -> Iterator[str]:
        backbone, model = self._policy.backbone, self._config.model
        family, on_gpu = backbone.model.config.model_type, self._policy.device.type == "cuda"
        if model.fast_path and not backbone.trunk:
            if self._layout.sharded and backbone.has_fast_path:
                yield "Under `fsdp2` the update takes the plain path, which pads its batches."
            elif self.name != "native":
                yield f"This {family} model has no fast path, so its update pads its batches."
            else:
                advice = " vLLM would sample faster." if on_gpu else ""
                yield (
                    f"This {family} model has no fast path, so it samples and learns through "
                    f"transformers' own code, several times slower.{advice}"
                )
        if on_gpu and model.dtype == "auto" and backbone.placement.dtype == torch.float32:
            yield (
                "The model runs in float32, as bfloat16 does not suit it or this GPU. "
                "`model.dtype: bfloat16` would be faster, and less exact."
            )
        if self._vllm and not self._vllm.reports_logprobs:
            yield (
                "With `top_p` or `top_k` at a temperature other than 1, vLLM cannot report the "
                "log-probabilities that we need. They take one more pass, and `engine_kl` reads 0."
            )

    def _note(self, topic: str, notice: Notice) -> None:
        """Workers meet the same things, so the first speaks for all."""
        if self._layout.group.rank == 0:
            self._notices.setdefault(topic, notice)
