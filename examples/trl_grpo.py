"""GRPO with TRL on two-digit addition, small enough for a CPU. It takes `GRPOConfig`'s arguments.

On its own, under the callback:

    python examples/trl_grpo.py --output_dir out --learning_rate 1e-2 --autopilot

Under `autotune train` or `autotune sweep`: see trl_sweep.yaml.
"""

from dataclasses import dataclass

import torch
from datasets import Dataset
from transformers import HfArgumentParser, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from autotune import AutopilotCallback
from trainer.tasks import arithmetic, arithmetic_model

DEFAULTS = {
    "max_steps": 40,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "beta": 0.001,
    "per_device_train_batch_size": 128,
    "per_device_eval_batch_size": 256,
    "num_generations_eval": 1,
    "max_completion_length": 4,
    "eval_strategy": "steps",
    "eval_steps": 10,
    "eval_on_start": True,
    "logging_steps": 1,
    "save_steps": 10,
    "gradient_checkpointing": False,
    "use_cpu": not torch.cuda.is_available(),
    "bf16": False,
    "report_to": "none",
}


@dataclass
class Options:
    autopilot: bool = False


class KeepNewRate(TrainerCallback):
    """A resumed `Trainer` takes its rate from the checkpoint, whatever `--learning_rate` says."""

    def on_train_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        factor = args.learning_rate / lr_scheduler.base_lrs[0]
        lr_scheduler.base_lrs = [rate * factor for rate in lr_scheduler.base_lrs]
        for group in optimizer.param_groups:
            group["lr"] *= factor


def exact(completions, answer, **_):
    return [float(text.strip() == right) for text, right in zip(completions, answer, strict=True)]


def build_trainer(config, peft_config=None):
    splits = arithmetic.examples()
    train, val = (
        Dataset.from_list([{"prompt": one.plain, "answer": one.ground_truth} for one in examples])
        for examples in (splits.train, splits.val[:256])
    )
    model = str(arithmetic_model.model_folder())
    return GRPOTrainer(
        model, exact, config, train, val, callbacks=[KeepNewRate()], peft_config=peft_config
    )


def main():
    parser = HfArgumentParser((GRPOConfig, Options))
    parser.set_defaults(**DEFAULTS)
    config, options = parser.parse_args_into_dataclasses()
    trainer = build_trainer(config)
    if options.autopilot:
        trainer.add_callback(AutopilotCallback(trainer))
    trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)


if __name__ == "__main__":
    main()
