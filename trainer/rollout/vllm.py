"""Rollouts from vLLM. Each worker runs one engine beside it, asleep except while it samples."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from trainer.child import GONE, Child
from trainer.config import TrainerConfig
from trainer.episodes.episode import Turn
from trainer.errors import InputError, WorkerLost
from trainer.footprint import GB
from trainer.models.lora import adapts_tied_weight
from trainer.models.packed.agreement import probe_tokens
from trainer.models.placement import gpu_share
from trainer.models.policy import Policy
from trainer.parallel.layout import WeightLayout
from trainer.rollout.request import Request
from trainer.rollout.vllm_process import EngineSettings, SharedTensor, main
from trainer.rollout.weight_sync import adapter_rank, checkpoint_tensors, write_adapter
from trainer.sequences import by_token, from_tokens

_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# In nats a token. Half precision gives a few hundredths.
_MAX_GAP = 0.3
# Of what the engine's weights leave of its share. The rest is for its activations and graphs.
_CACHE_SHARE = 0.75


class VllmEngine:
    def __init__(
        self, config: TrainerConfig, model_path: str, policy: Policy, layout: WeightLayout
    ) -> None:
        if adapts_tied_weight(policy.backbone.model):
            raise InputError("vLLM cannot serve LoRA on an output layer or embedding that is tied")
        self._policy, self._layout = policy, layout
        self._timeout_s, self._adapter_rank = config.parallel.timeout_s, adapter_rank(policy)
        rollout, text = config.rollout, policy.backbone.model.config.get_text_config()
        # vLLM reports log-probabilities from before the temperature, or from after the cuts too.
        self.reports_logprobs = not rollout.truncates or rollout.temperature == 1
        wanted = config.episode_tokens
        share = _share_of_card(rollout.gpu_memory_utilization, policy.device)
        settings = EngineSettings(
            model_path,
            on_gpu=policy.device.type == "cuda",
            dtype=str(policy.backbone.placement.dtype).removeprefix("torch."),
            max_tokens=min(wanted, getattr(text, "max_position_embeddings", wanted)),
            lora_rank=self._adapter_rank,
            gpu_memory_utilization=share,
            cache_bytes=_cache_on_shared_card(share, policy),
            logprobs_mode="raw_logprobs" if rollout.truncates else "processed_logprobs",
            stop_tokens=policy.stop_tokens,
        )
        self._scratch = tempfile.TemporaryDirectory(prefix="autotune-vllm-")
        self._log = Path(self._scratch.name, "vllm.log")
        with self._log.open("wb") as log:
            self._child = Child(main, _environment(policy.device), log)
        try:
            self._call("start", settings)
            self._call("sleep")
        except WorkerLost as error:
            self.close()
            raise InputError(str(error)) from None

    def rehearse(self) -> str | None:
        """Go through a whole round once, and say what went wrong, if anything did.

        vLLM can load a weight wrongly without an error, so its answer is compared with ours.
        """
        policy, problem, turns = self._policy, None, []
        prompts = [(token,) for token in probe_tokens(policy.backbone.model)]
        uniforms_BT = torch.linspace(0, 1, 4 * len(prompts)).view(len(prompts), -1)
        try:
            with self.awake(stale=True):
                turns = self.generate(Request(prompts, uniforms_BT))
        except WorkerLost as error:
            problem = str(error)
        with self._layout.whole(policy.backbone):
            if turns:
                sequences = from_tokens(prompts, [turn.tokens for turn in turns])
                theirs_BT = by_token([turn.logprobs for turn in turns], sequences.mask_BT)
                gaps_BT = theirs_BT - policy.logprobs(sequences, 1.0).cpu()
                gap = float(gaps_BT[sequences.mask_BT].abs().mean())
                if not gap <= _MAX_GAP:
                    problem = f"vLLM's log-probabilities for this model are {gap:.2g} from ours"
        return problem

    @contextmanager
    def awake(self, stale: bool) -> Iterator[None]:
        """All workers enter this together. Inside, vLLM's prefix cache serves later turns."""
        torch.cuda.empty_cache()  # The engine's process cannot use the blocks that torch keeps.
        # The cache comes back last, so that loading the weights has its room to work in.
        self._call("wake", "weights")
        if stale:
            self._send_adapter() if self._adapter_rank else self._send_weights()
            torch.cuda.empty_cache()
        self._call("wake", "kv_cache")
        yield
        self._call("sleep")

    def close(self) -> None:
        self._child.stop()
        self._scratch.cleanup()

    def _send_adapter(self) -> None:
        folder = Path(self._scratch.name, "adapter")
        # New files, since the engine may still have the old ones mapped.
        shutil.rmtree(folder, ignore_errors=True)
        write_adapter(self._policy, self._layout, folder)
        self._call("load_adapter", str(folder))

    def _send_weights(self) -> None:
        """One tensor at a time, through memory that both processes map."""
        dtype = self._policy.backbone.placement.dtype
        size = dtype.itemsize * max(p.numel() for p in self._policy.backbone.parameters())
        with open(os.memfd_create("weights"), "r+b") as memory:
            memory.truncate(size)
            path = f"/proc/{os.getpid()}/fd/{memory.fileno()}"
            shared = torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
            self._call("load_weights", path, size)
            for name, tensor in checkpoint_tensors(self._policy, self._layout):
                sent = SharedTensor(name, tuple(tensor.shape), tensor.dtype)
                sent.within(shared).copy_(tensor)
                self._exchange("load_weights", sent)
            self._exchange("load_weights", None)

    def generate(self, request: Request) -> list[Turn]:
        seeds = [zlib.crc32(row.tobytes()) for row in request.uniforms_BT.cpu().numpy()]
        drawing, strings = request.drawing, request.strings
        options = {
            "max_tokens": request.uniforms_BT.shape[1],
            "temperature": 0.0 if drawing.greedy else drawing.temperature,
            "top_p": drawing.top_p,
            "top_k": drawing.top_k,
            "stop": list(strings.strings) if strings else None,
        }
        rows = self._call("sample", request.prompts, seeds, options)
        stops = self._policy.stop_tokens
        turns = [Turn(tokens, logprobs, None, tokens[-1] in stops) for tokens, logprobs in rows]
        return strings.cut(turns) if strings else turns

    def _call(self, method: str, *arguments: object) -> Any:
        return self._exchange(method, (method, arguments))

    def _exchange(self, doing: str, message: object) -> Any:
        connection = self._child.connection
        try:
            connection.send(message)
            late = (None, f"no answer within parallel.timeout_s={self._timeout_s:g} seconds")
            result, problem = connection.recv() if connection.poll(self._timeout_s) else late
        except GONE:
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            problem = (
                f"its process ended with code {self._child.process.wait()} after: {last[-300:]}"
            )
        if problem:
            self._child.stop()
            raise WorkerLost(f"vLLM failed to {doing.replace('_', ' ')}: {problem}")
        return result


def _share_of_card(utilization: float, device: torch.device) -> float:
    """vLLM takes a share of the whole card, and the setting is a share of this trial's part."""
    share = utilization * gpu_share()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        room = min(free, gpu_share() * total - torch.cuda.memory_allocated(device))
        if share * total > room:
            raise InputError(
                f"rollout.gpu_memory_utilization={utilization:g} gives vLLM "
                f"{share * total / GB:.1f} GB, but the trainer's weights and optimizer leave "
                f"{room / GB:.1f} GB. Lower it to under {room / total / gpu_share():.2f}"
            )
    return share


def _cache_on_shared_card(share: float, policy: Policy) -> int | None:
    if policy.device.type != "cuda" or gpu_share() == 1:
        return None
    backbone, total = policy.backbone, torch.cuda.mem_get_info(policy.device)[1]
    weights = backbone.placement.dtype.itemsize * sum(w.numel() for w in backbone.parameters())
    if weights >= share * total:
        raise InputError("rollout.gpu_memory_utilization leaves vLLM no room beside its weights")
    return int(_CACHE_SHARE * (share * total - weights))


def _environment(device: torch.device) -> dict[str, str]:
    environment = {**_DEFAULTS, **os.environ, **_FIXED}
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        own = visible.split(",")[device.index] if visible else str(device.index)
        environment["CUDA_VISIBLE_DEVICES"] = own
    return environment
