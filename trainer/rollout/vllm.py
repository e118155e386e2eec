"""Rollouts from vLLM. Each worker runs one engine beside it, and hands it weights as files."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.child import GONE, Child
from trainer.config import TrainerConfig
from trainer.errors import InputError, WorkerLost
from trainer.inputs.check import check_vllm
from trainer.models.loading import load_config
from trainer.models.placement import place
from trainer.models.policy import Policy
from trainer.rollout.vllm_process import Start
from trainer.sequences import Sampled, Tokens
from trainer.step.batch import from_tokens

_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


class VllmEngine:
    """Call `wake`, `weights_changed` if they have, `sample` and `sleep`, on whole weights."""

    def __init__(self, config: TrainerConfig, model_path: str, policy: Policy) -> None:
        check_vllm()
        self._policy = policy
        self._timeout_s = config.parallel.timeout_s
        self._scratch = tempfile.TemporaryDirectory(prefix="autotune-vllm-")
        self._log = Path(self._scratch.name, "vllm.log")
        with self._log.open("wb") as log:
            self._child = Child("trainer.rollout.vllm_process", _environment(policy.device), log)
        stored = load_config(model_path)
        wanted = config.data.max_prompt_tokens + config.rollout.max_response_tokens
        start = Start(
            model_path,
            on_gpu=policy.device.type == "cuda",
            dtype=str(place(config.model, stored).dtype).removeprefix("torch."),
            max_tokens=min(wanted, getattr(stored, "max_position_embeddings", wanted)),
            lora_rank=config.model.lora_rank,
            gpu_memory_utilization=config.rollout.gpu_memory_utilization,
            stop_tokens=policy.stop_tokens,
        )
        try:
            self._release_memory()
            self._call("start", start)
        except WorkerLost as error:
            self.close()
            raise InputError(f"{error}\nrollout.engine=native samples without vLLM.") from None
        self.sleep()

    def wake(self) -> None:
        self._release_memory()
        self._call("wake")

    def weights_changed(self) -> None:
        folder = Path(self._scratch.name, "weights")
        # New files, since the engine may still have the old ones mapped.
        shutil.rmtree(folder, ignore_errors=True)
        self._policy.save(folder)
        self._call("load", str(folder))

    def sample(
        self,
        prompts: Sequence[Tokens],
        uniforms_BT: Tensor,
        *,
        temperature: float,
        greedy: bool = False,
    ) -> Sampled:
        seeds = [zlib.crc32(row.tobytes()) for row in uniforms_BT.cpu().numpy()]
        rows = self._call(
            "sample", prompts, seeds, uniforms_BT.shape[1], 0.0 if greedy else temperature
        )
        sequences = from_tokens(prompts, [tokens for tokens, _ in rows])
        logprobs_BT = torch.zeros(sequences.mask_BT.shape)
        logprobs_BT[sequences.mask_BT] = torch.tensor([one for _, row in rows for one in row])
        ended_B = torch.tensor([tokens[-1] in self._policy.stop_tokens for tokens, _ in rows])
        return Sampled(sequences, logprobs_BT, None, ended_B)

    def sleep(self) -> None:
        self._call("sleep")

    def close(self) -> None:
        self._child.stop()
        self._scratch.cleanup()

    def _call(self, method: str, *arguments: object) -> Any:
        connection = self._child.connection
        try:
            connection.send((method, arguments))
            late = (None, f"no answer within parallel.timeout_s={self._timeout_s:g} seconds")
            result, problem = connection.recv() if connection.poll(self._timeout_s) else late
        except GONE:
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            problem = (
                f"its process ended with code {self._child.process.wait()} after: {last[-300:]}"
            )
        if problem:
            self._child.stop()
            raise WorkerLost(f"vLLM failed to {method}: {problem}")
        return result

    def _release_memory(self) -> None:
        """torch keeps freed blocks for itself, where the engine's process cannot use them."""
        if self._policy.device.type == "cuda":
            torch.cuda.empty_cache()


def _environment(device: torch.device) -> dict[str, str]:
    environment = {**_DEFAULTS, **os.environ, **_FIXED}
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        own = visible.split(",")[device.index] if visible else str(device.index)
        environment["CUDA_VISIBLE_DEVICES"] = own
    return environment
