"""A pilot fed with made-up signals, and small real runs of `arithmetic`."""

import math
from contextlib import closing
from dataclasses import replace

from autotune.config.loading import load_run_config
from autotune.pilot.actions import CONFIG_KEYS, Abilities
from autotune.pilot.pilot import Pilot
from autotune.run.own_run import OwnRun
from autotune.run.supervisor import is_retried
from autotune.store.run_folder import RunFolder
from autotune.watchdog.config import WatchdogConfig
from trainer.knobs import Knobs
from trainer.signals import Signals

EVERYTHING = Abilities(frozenset(CONFIG_KEYS), rollback=True, undo=True)
COMPARING = replace(EVERYTHING, compare=True)


class Cockpit:
    """Does what a driver does to its knobs and restore points, and keeps the incidents."""

    def __init__(self, abilities=EVERYTHING, knobs=None, auto=False, total_steps=40, **settings):
        self.config = WatchdogConfig.model_validate(settings)
        self.pilot = Pilot(self.config, abilities, auto_lr=auto)
        self.knobs = knobs or Knobs(lr=1.0, kl_coef=0.01, kl_controller="adaptive", algorithm="ppo")
        self.step, self.total_steps, self.incidents = 0, total_steps, []
        self.points, self.tries, self.sizes = {0: self.knobs}, 0, []

    def observe(self, steps=1, setback=None, **signals):
        for _ in range(steps):
            verdicts = self.pilot.watch(self._next(signals), self.knobs)
            self._perform(self.pilot.respond(verdicts, self.knobs, list(self.points), setback))

    def train(self, size, steps=1, schedule=1.0, **signals):
        """`size` gives the update KL of a learning rate. Returns the last rate in force."""
        for _ in range(steps):
            now = self._next({"entropy": 1.0, **signals})
            self._perform(self.pilot.before_step(self.step, self.total_steps, self.knobs))
            while True:
                lr = self.knobs.lr * schedule
                tried = replace(now, lr=lr, update_kl=size(lr))
                actions = self.pilot.after_update(tried, self.knobs, list(self.points))
                self._perform(actions)
                if not is_retried(actions):
                    break
                self.tries += 1
            self.sizes.append(tried.update_kl)
        return lr

    def acts(self, rule=None):
        return [i for i in self.incidents if i.action != "note" and rule in (None, i.rule)]

    def _next(self, signals):
        self.points[self.step] = self.knobs
        self.step += 1
        return Signals(step=self.step, **signals)

    def _perform(self, actions):
        for action in actions:
            if action.kind == "rollback":
                self.knobs = self.points[action.restore_to]
                self.points = {at: k for at, k in self.points.items() if at <= action.restore_to}
            self.knobs = action.apply(self.knobs)
            self.incidents += [action.incident] * (not action.routine)


def square_law(natural):
    """A model on which that rate makes a step of 0.02, the target of a 40-step run."""
    return lambda lr: min(size := 0.02 * (lr / natural) ** 2, math.sqrt(size))


def small(**values):
    """A config from keys written with `__` for a dot."""
    base = {
        "task": "arithmetic",
        "steps": 12,
        "data.batch_size": 8,
        "rollout.n": 4,
        "eval.prompts": 64,
        "tracking": [],
        "checkpoint.save_model": False,
    }
    return load_run_config(None, base | {k.replace("__", "."): v for k, v in values.items()})


def make_learner(config, reward=None, monitor=False):
    """`reward(true values, responses)` replaces the task's reward."""
    from trainer.inputs.setup import prepare
    from trainer.learner import LocalLearner
    from trainer.rewards.reward import Part, Reward

    setup = true = prepare(config)
    if reward:

        def scorer(prompts, responses):
            return reward(true.reward.score(prompts, responses).values, responses)

        setup = replace(setup, reward=Reward((Part("reward", scorer),)))
    return LocalLearner(config, replace(setup, monitor=true.reward if monitor else None))


def open_small(config, path, learner=None):
    path.mkdir(parents=True, exist_ok=True)
    return OwnRun(config, RunFolder(path), lambda _: learner or make_learner(config))


def fly(config, path, learner=None, before_step=None):
    """Run to the end, from the folder's checkpoint if it has one."""
    with closing(open_small(config, path, learner)) as run:
        step = 0
        while True:
            if before_step:
                before_step(step + 1)
            if (signals := run.advance()) is None:
                break
            step = signals.step
        run.finish()
    return RunFolder(path)


def records(folder):
    """All that a run wrote, apart from times."""
    metrics = [repr(replace(signals, step_seconds=None)) for signals in folder.read_metrics()]
    result = folder.read_result().model_dump(exclude={"seconds"})
    return metrics, folder.read_incidents(), folder.read_samples(), result


def same_tensors(first, second):
    assert first.tensors
    return all(tensor.equal(second.tensors[name]) for name, tensor in first.tensors.items())
