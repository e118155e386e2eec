"""Runs a job on TRL, in the peers' environment, with the settings that make it fastest.

Gradient checkpointing, logging and saving are off, and the batch is one micro-batch.
"""

import tempfile
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

from benchmarks.speed.jobs import KL_COEF, LEARNING_RATE, Job
from benchmarks.speed.meter import Meter
from benchmarks.speed.reward import arbitrary, multiply

_ENDLESS_STEPS = 1000


class _Turns(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        # TRL's PPO never looks at the flag that asks a trainer to stop.
        if not self._meter.start_step():
            raise SystemExit

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._meter.end_step()
        self.on_train_begin()


def _grpo(meter: Meter, tokenizer: Any, common: dict[str, Any]) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    job = meter.job

    def score(completions: list[Any], **_: Any) -> list[float]:
        return [arbitrary("", str(said), None, None) for said in completions]

    def counted(*args: Any, **kwargs: Any) -> Any:
        made = generate(*args, **kwargs)
        meter.response_tokens += sum(map(len, made[0]))
        return made

    generate, GRPOTrainer._generate_single_turn = GRPOTrainer._generate_single_turn, counted
    chats = [[{"role": "user", "content": prompt}] for prompt in job.prompts]
    meter.time(GRPOTrainer, "_generate", "sampling")
    meter.time(GRPOTrainer, "_calculate_rewards", "scoring")
    meter.time(GRPOTrainer, "_get_per_token_logps_and_entropies", "reference")
    meter.time(GRPOTrainer, "compute_loss", "gradients")
    config = GRPOConfig(
        **common,
        max_steps=_ENDLESS_STEPS,
        num_generations=job.n,
        max_completion_length=job.response_tokens,
        max_tool_calling_iterations=job.turns - 1 or None,
        beta=KL_COEF,
        disable_dropout=True,
        model_init_kwargs={"dtype": torch.float32, "device_map": None},
    )
    return GRPOTrainer(
        job.model,
        score,
        config,
        train_dataset=Dataset.from_dict({"prompt": chats if job.turns > 1 else job.prompts}),
        tools=[multiply] if job.turns > 1 else None,
        processing_class=tokenizer,
        peft_config=_lora(job),
        callbacks=[_Turns(meter)],
    )


def _ppo(meter: Meter, tokenizer: Any, common: dict[str, Any]) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    job, truncate = meter.job, ppo_trainer.truncate_response

    def counted(stop_token: int, pad_token: int, responses: torch.Tensor) -> Any:
        stops = responses == stop_token
        meter.response_tokens += int((stops.cumsum(1) == stops).sum())
        return truncate(stop_token, pad_token, responses)

    def by_gradients() -> str:
        return "gradients" if torch.is_grad_enabled() else "reference"

    ppo_trainer.truncate_response = counted
    meter.time(ppo_trainer, "batch_generation", "sampling")
    meter.time(ppo_trainer, "get_reward", "scoring")
    meter.time(ppo_trainer, "forward", by_gradients)
    meter.time(ppo_trainer, "selective_log_softmax", by_gradients)
    config = PPOConfig(
        **common,
        total_episodes=_ENDLESS_STEPS * len(job.prompts),
        num_ppo_epochs=1,
        num_sample_generations=0,
        response_length=job.response_tokens,
        stop_token="eos",
        kl_coef=KL_COEF,
    )
    policy, reference = (
        AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32) for _ in range(2)
    )
    reward_model, critic = (
        AutoModelForSequenceClassification.from_pretrained(job.reward_model, dtype=torch.float32)
        for _ in range(2)
    )
    prompts = Dataset.from_dict({"input_ids": tokenizer(list(job.prompts)).input_ids})
    return PPOTrainer(
        config,
        tokenizer,
        policy,
        reference,
        reward_model,
        prompts,
        critic,
        eval_dataset=prompts,
        callbacks=[_Turns(meter)],
    )


def _lora(job: Job) -> Any:
    if not job.lora_rank:
        return None
    from peft import LoraConfig

    rank = job.lora_rank
    return LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )


def main() -> None:
    meter = Meter()
    job = meter.job
    meter.time(Accelerator, "backward", "gradients")
    meter.time(Accelerator, "clip_grad_norm_", "optimizer")
    meter.time(AcceleratedOptimizer, "step", "optimizer")
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "per_device_train_batch_size": len(job.prompts) * job.n,
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "temperature": 1.0,
            "use_cpu": job.device == "cpu",
            "bf16": job.device == "cuda",
            "gradient_checkpointing": False,
            "logging_strategy": "no",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        (_ppo if job.algorithm == "ppo" else _grpo)(meter, tokenizer, common).train()


if __name__ == "__main__":
    main()
