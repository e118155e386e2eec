"""The three kinds of trainer behind one face: each can run well, collapse, or be cut off."""

import json
from contextlib import closing, suppress
from dataclasses import dataclass

from autotune.config.loading import dump_config
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Steering
from autotune.verbs import steer
from autotune.verbs.opening import open_run
from tests.outside.test_supervisor import RESUMES, config_of
from tests.pilot.support import fly, make_learner, small


class CutOff(BaseException):
    """As abrupt as a kill: nothing of ours handles it."""


@dataclass
class Ran:
    folder: RunFolder
    lr: float | None = None
    """The learning rate that the trainer itself ended with."""
    score: float | None = None
    """Of the model that was left, measured without the supervisor."""

    @property
    def result(self):
        return self.folder.read_result()

    def incidents(self, action):
        return [one for one in self.folder.read_incidents() if one.action == action]


def native(path, settings, collapse=False, cut_off=False, stop_at=None):
    config = small(steps=32, checkpoint__every_steps=5, **settings)
    learner = make_learner(config)
    RunFolder(path).write_config(dump_config(config, path))

    def before_step(step):
        if cut_off and step == 13:
            raise CutOff
        if step - 1 == stop_at:
            steer.stop(path, None)
        if collapse and step == 20:
            state = learner.snapshot()
            for tensor in state.tensors.values():
                tensor.mul_(0.1)
            learner.restore(state)

    with suppress(CutOff):
        fly(config, path, learner, before_step)
    return Ran(RunFolder(path), learner.knobs.lr, learner.evaluate("val").score)


def grpo_trainer(path, adapters=None, **changes):
    from trl import GRPOConfig

    from examples import trl_grpo

    quiet = {"output_dir": str(path), "disable_tqdm": True, "save_strategy": "no"}
    return trl_grpo.build_trainer(GRPOConfig(**trl_grpo.DEFAULTS | quiet | changes), adapters)


def before_steps(trainer, work):
    """Calls `work(steps taken, model)` between steps, where the step guard cannot see it."""
    from transformers import TrainerCallback

    class Between(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            work(state.global_step, model)

    trainer.add_callback(Between())
    return trainer


def ruin(model):
    for weight in model.parameters():
        weight.data.mul_(0.3)


def trl_score(trainer):
    return trainer.evaluate() and trainer.state.log_history[-1]["eval_reward"]


def trl(path, settings, collapse=False, cut_off=False, stop_at=None):
    from autotune import AutopilotCallback

    def work(step, model):
        if cut_off and step == 12:
            raise CutOff
        if step == stop_at:
            folder.append_steering(Steering(at=0, stop=True))
        if collapse and step == 20:
            ruin(model)

    folder = RunFolder(path / "autotune")
    sizes = {"max_steps": 32, "per_device_train_batch_size": 64, "save_strategy": "steps"}
    trainer = before_steps(grpo_trainer(path, **sizes), work)
    callback = AutopilotCallback(trainer, settings)
    trainer.add_callback(callback)
    with suppress(CutOff):
        trainer.train(resume_from_checkpoint=any(path.glob("checkpoint-*")))
    callback.close()
    lr = trainer.optimizer.param_groups[0]["lr"]
    return Ran(folder, lr, trl_score(trainer))


def command(path, settings, collapse=False, cut_off=False, stop_at=None):
    rate = 1.6e-3 if collapse else 1e-3
    config = config_of(**RESUMES, **settings, **{"actor.lr": rate, "steps": 40})
    folder = RunFolder(path)
    with closing(open_run(config, folder)) as run:
        for signals in iter(run.advance, None):
            if cut_off and signals.step == 12:
                return Ran(folder)
            if signals.step == stop_at:
                steer.stop(path, None)
        run.finish()
    last = max(path.glob("trainer/*/launch.json"))
    lr = float(json.loads(last.read_text())["lr"])
    if not (folder.model_path / "weights").exists():
        return Ran(folder, lr)
    step = int((folder.model_path / "weights").read_text())
    return Ran(folder, lr, 0.02 if lr > 1e-3 and step >= 20 else min(0.2 + 0.04 * step, 0.9))
