"""Optuna's TPE over TRL's GRPO, in one process, with the settings that make TRL fastest."""

import tempfile
import time
from dataclasses import asdict

import optuna
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from benchmarks.end_to_end.tasks import PROMPTS, RESPONSES, questions, task_named, tested
from benchmarks.kinds.kind import Question, Task
from benchmarks.kinds.runs import remembered

TRIALS, _VALIDATIONS = 24, 4
_RATES, _LORA_RATES, _BETAS = (3e-6, 3e-4), (3e-5, 3e-3), (1e-3, 0.1)


class _Validations(TrainerCallback):
    """Notes the score at each quarter, what training has cost so far, and what validating does."""

    def __init__(self, task: Task, tokenizer) -> None:
        self._task, self._tokenizer, self._asked = task, tokenizer, questions(task, "val")
        self._began = time.process_time()
        self.found: list[dict[str, float]] = []

    def on_step_end(self, args, state, control, model, **_) -> None:
        if state.global_step % (state.max_steps // _VALIDATIONS):
            return
        began, prompts = time.process_time(), [one.prompt for one in self._asked]
        batch = self._tokenizer(prompts, padding=True, return_tensors="pt")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            tokens, pad = self._task.response_tokens, self._tokenizer.pad_token_id
            made = model.generate(
                **batch, do_sample=True, top_k=0, max_new_tokens=tokens, pad_token_id=pad
            )
        said = made[:, batch.input_ids.shape[1] :]
        score = self._task.gold(self._asked, self._tokenizer.batch_decode(said, True))
        spent = time.process_time() - began
        self.found.append({"score": score, "training": began - self._began, "validating": spent})
        self._began += spent


def run(name: str, params: dict[str, float], seed: int) -> dict:
    key = f"end-to-end/trl-{name}-{seed}-{params['learning_rate']:.4e}-{params['beta']:.4e}"
    return remembered(key, lambda: {"params": params, **_train(task_named(name), params, seed)})


def _train(task: Task, params: dict[str, float], seed: int) -> dict:
    def reward(prompts, completions, answer, **_) -> list[float]:
        asked = map(Question, prompts, answer)
        return [task.gold([one], [said]) for one, said in zip(asked, completions, strict=True)]

    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(task.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    validations, lora = _Validations(task, tokenizer), None
    if rank := task.values.get("model.lora_rank"):
        lora = LoraConfig("CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            **params,
            seed=seed,
            max_steps=task.values["steps"],
            per_device_train_batch_size=PROMPTS * RESPONSES,
            num_generations=RESPONSES,
            max_completion_length=task.response_tokens,
            disable_dropout=True,
            model_init_kwargs={"dtype": torch.float32, "device_map": None},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_list(list(map(asdict, questions(task, "train"))))
        trainer = GRPOTrainer(
            task.model,
            reward,
            config,
            rows,
            processing_class=tokenizer,
            peft_config=lora,
            callbacks=[validations],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.save_model(folder)
        return {"validations": validations.found, "test": tested(task, folder)}


def seconds(trial: dict) -> float:
    """Of a trial that no pruner watches, and that therefore validates only at its end."""
    return trial["validations"][-1]["training"] + trial["validations"][-1]["validating"]


def search(name: str) -> list[dict]:
    """Each trial, with what it cost and the validation score that it competes with."""
    rates, trials = _LORA_RATES if "model.lora_rank" in task_named(name).values else _RATES, []

    def objective(trial: optuna.Trial) -> float:
        trial.suggest_float("learning_rate", *rates, log=True)
        trial.suggest_float("beta", *_BETAS, log=True)
        found = run(name, trial.params, seed=0)
        score = found["validations"][-1]["score"]
        trials.append(found | {"seconds": seconds(found), "score": score})
        return score

    sampler = optuna.samplers.TPESampler(seed=0)
    optuna.create_study(direction="maximize", sampler=sampler).optimize(objective, TRIALS)
    return trials


def pruned(trials: list[dict]) -> list[dict]:
    """The same trials under Optuna's median pruner, replayed from their recorded validations."""
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner())
    replayed = []
    for found in trials:
        trial, validating, cut = study.ask(), 0.0, False
        for quarter, seen in enumerate(found["validations"], 1):
            trial.report(seen["score"], quarter)
            validating += seen["validating"]
            if cut := quarter < _VALIDATIONS and trial.should_prune():
                break
        state = optuna.trial.TrialState.PRUNED if cut else None
        study.tell(trial, None if cut else seen["score"], state)
        score = None if cut else seen["score"]
        replayed.append(found | {"seconds": seen["training"] + validating, "score": score})
    return replayed
