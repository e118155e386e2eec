"""A pilot fed with made-up signals, and small real runs of `arithmetic`."""

from contextlib import closing
from dataclasses import replace

from autotune.config.loading import load_run_config
from autotune.drivers.native.run import OwnRun
from autotune.pilot.actions import CONFIG_KEYS, Abilities
from autotune.pilot.pilot import Pilot
from autotune.store.run_folder import RunFolder
from autotune.watchdog.config import WatchdogConfig
from trainer.knobs import Knobs
from trainer.signals import Signals

EVERYTHING = Abilities(frozenset(CONFIG_KEYS), rollback=True, undo=True)


class Cockpit:
    """Does what a driver does to its knobs and restore points, and keeps the incidents."""

    def __init__(self, abilities=EVERYTHING, knobs=None, **settings):
        self.config = WatchdogConfig.model_validate(settings)
        self.pilot = Pilot(self.config, abilities)
        self.knobs = knobs or Knobs(lr=1.0, kl_coef=0.01, kl_controller="adaptive", algorithm="ppo")
        self.step, self.incidents, self.examine = 0, [], None
        self.points = {0: self.knobs}

    def observe(self, steps=1, **signals):
        for _ in range(steps):
            now = self._next(signals)
            self._perform(self.pilot.observe(now, self.knobs, list(self.points), self.examine))

    def guard(self, update_kl, policy_step=1000, **signals):
        now = self._next({"update_kl": update_kl, "policy_step": policy_step, **signals})
        self._perform(self.pilot.guard(now, self.knobs, list(self.points)))

    def screen(self, steps=1, rescore=None, **signals):
        for _ in range(steps):
            now = self._next({"reward_min": 0.0, "reward_max": 1.0, **signals})
            self._perform(self.pilot.screen(now, self.knobs, rescore))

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
            self.incidents.append(action.incident)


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
