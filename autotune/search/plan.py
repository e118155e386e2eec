"""What a sweep is going to do, settled and checked before any compute is spent."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.config import keys
from autotune.config.changes import KNOBS
from autotune.config.fingerprints import without_acceptance
from autotune.config.layers import parse_overrides
from autotune.config.loading import flatten, with_values
from autotune.config.run_config import RunConfig
from autotune.config.search_settings import MAX_TRIALS, Budget, SearchSettings
from autotune.config.search_space import SearchSpace
from autotune.judge.ranking import YOURS
from autotune.report.text import searched
from autotune.run.steering import with_changes
from autotune.search.jobs import step_at
from autotune.search.objective import Objective
from autotune.search.proposals import Params, grid, sampling
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Chosen, TrialRecord
from trainer.errors import InputError
from trainer.knobs import FIRST_TRY_LR
from trainer.section import Is

_DEFAULT_TRIALS = 8
_DEFAULT_VALIDATIONS = 4
_RATES = ("actor.lr", "critic.lr")
_SHARED = (Is.PATH, Is.PROBED, Is.REWARD, Is.PROMPTS, Is.SECRET, Is.FREE_ON_RESUME)


@dataclass(frozen=True)
class Plan:
    space: SearchSpace
    trials: int
    """The most that will run; a budget may allow fewer."""
    baselines: dict[str, RunConfig]
    budget: Budget | None
    confirm: bool
    earlier: tuple[TrialRecord, ...]
    tries: list[Chosen]

    @property
    def settings(self) -> SearchSettings:
        return self.space.settings

    @property
    def objective(self) -> Objective:
        return Objective(self.settings.objective)

    @property
    def configs(self) -> list[RunConfig]:
        """Between them they name every file that a trial can read."""
        if self.sweeps_inputs or "command" in self.space.parameters:
            return [*self.baselines.values(), *self.space.corners]
        return [self.space.base]

    @property
    def has_population(self) -> bool:
        return self.settings.scheduler in ("pbt", "pb2")

    @property
    def sweeps_inputs(self) -> bool:
        """Whether one trial's model or reward can be broken while another's is sound."""
        return any(keys.marked(key, Is.PATH, Is.PROBED) for key in self.space.parameters)

    @property
    def reruns(self) -> int:
        """The most runs that confirmation takes, the winner's settled values included."""
        if not self.confirm:
            return 0
        confirmation, base = self.settings.confirmation, self.space.base
        candidates = min(self.trials, confirmation.top + len(self.baselines))
        return (candidates + (base.watchdog.mode in ("auto", "table"))) * confirmation.seeds

    def rerun_steps(self, trial_steps: int) -> int:
        return self.reruns * (self.settings.confirmation.steps or trial_steps)

    def baseline_params(self, name: str) -> Params:
        flat = flatten(self.baselines[name])
        return {key: flat.get(key) for key in self.space.parameters}

    def config_of(self, trial: TrialRecord) -> RunConfig:
        swept = {key: value for key, value in trial.params.items() if key in self.space.parameters}
        config = self.baselines.get(trial.baseline or "") or self.space.config_for(swept)
        # A baseline keeps the rates that it began with, whatever it would be given today.
        rates = [key for key in _RATES if trial.baseline and trial.params.get(key) is not None]
        values: dict[str, object] = {key: trial.params[key] for key in rates}
        values |= {key: value for key, value in trial.params.items() if key not in swept}
        if config.eval.every_steps is None and config.epochs is None and not config.command:
            # Trials are compared at validations, so there must be one at each comparison.
            share = self._first_comparison()
            if share != 1 / _DEFAULT_VALIDATIONS:
                values["eval.every_steps"] = step_at(share, config.steps)
        config = with_values(config, values) if values else config
        return without_acceptance(with_changes(config, trial.changes))

    def describe(self, where: str) -> list[str]:
        settings = self.settings
        count = "As many trials as fit" if self.trials == MAX_TRIALS else f"{self.trials} trials"
        length = (
            f"{e} epochs" if (e := self.space.base.epochs) else f"{self.space.base.steps} steps"
        )
        lines = [f"{count} of {length}, {where}"]
        if first := list(self.baselines)[: self.trials]:
            lines.append(f"Baselines, which run first and to the end: {', '.join(first)}")
        if (sampled := self.trials - len(self.baselines)) > 0:
            # How many trials a budget affords is known only once some have run.
            how = sampling(settings, None if self.budget else sampled, len(self.earlier))
            lines.append(f"Values are {how}")
        if settings.scheduler != "none":
            fate = "take over from the leaders" if self.has_population else "are pruned"
            lines.append(f"Trials that fall behind {fate} ({settings.scheduler})")
        if self.budget:
            lines.append(f"Budget: {self.budget}")
        if settings.objective != "score":
            lines.append(f"Ranked by {settings.objective}")
        if settings.kl_budget:
            lines.append(f"KL budget: {settings.kl_budget:g}")
        if self.earlier:
            lines.append(f"Guided by the {len(self.earlier)} trials of {settings.start_from}")
        if self.confirm:
            lines.append(f"Then up to {self.reruns} runs on fresh seeds, to confirm the winner")
        lines += [f"Searching {key}: {searched(p)}" for key, p in self.space.parameters.items()]
        return lines + [f"Left out: {why}" for why in self.space.choices_that_cannot_run()]

    def _first_comparison(self) -> float:
        if self.has_population:
            return 1 / self.settings.population.generations
        pruning = self.settings.scheduler != "none"
        return self.settings.pruning.first_check if pruning else 1 / _DEFAULT_VALIDATIONS


def make_plan(
    space: SearchSpace, *, confirm: bool = False, tries: Sequence[str] = (), yours: bool = True
) -> Plan:
    """A study that release 0.1.0 began may have no `yours`, and goes on without."""
    settings = space.settings
    baselines = {
        name: config if name == YOURS else _with_rates(space, config)
        for name, config in space.baselines().items()
        if yours or name != YOURS
    }
    budget = Budget.parse(settings.budget) if settings.budget else None
    trials = settings.trials or (MAX_TRIALS if budget else _DEFAULT_TRIALS)
    if settings.sampler == "grid":
        points = len(baselines) + len(grid(space))
        trials = min(settings.trials or MAX_TRIALS, points)
    chosen = [_chosen(space, text) for text in tries]
    plan = Plan(space, trials, baselines, budget, confirm, _earlier_trials(space), chosen)
    if plan.has_population:
        _check_population(plan)
    return plan


def _with_rates(space: SearchSpace, baseline: RunConfig, *, auto: bool = True) -> RunConfig:
    """For each swept learning rate that nothing sets, a preset gets `auto` or the range's middle.

    The default rate suits a model of billions of weights. On another a preset would learn nothing,
    and beating it would show nothing.
    """
    rates = {
        key: space.parameters[key].at(0.5)
        for key in _RATES
        if key in space.parameters and not space.sets(key)
    }
    if "actor.lr" in rates and auto and baseline.can_tune_lr:
        rates["actor.lr"] = "auto"
    return with_values(baseline, rates) if rates else baseline


def _chosen(space: SearchSpace, text: str) -> Chosen:
    """From `--try 'KEY=VALUE KEY=VALUE'`. A swept key that it leaves out has the base's value."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--try {text!r}: {error}") from None
    if not words:
        raise InputError("--try needs settings, such as 'actor.lr=3e-5 kl.coef=0.01'")
    values = parse_overrides(words)
    auto = with_values(space.base, {"actor.lr": FIRST_TRY_LR} | values).can_tune_lr
    base, swept = _with_rates(space, space.base, auto=auto), space.parameters
    before, after = flatten(base), flatten(with_values(base, values))
    params = {key: v for key, v in after.items() if key in swept or v != before.get(key)}
    for key in params.keys() - swept.keys():
        held_out = key.startswith(("eval.", "data.")) and key != "data.batch_size"
        if held_out or keys.marked(key, *_SHARED):
            raise InputError(
                f"--try cannot change `{key}`, which all the trials of a study share; change it in "
                "the base, in a new study"
            )
    return Chosen(params=params)


def _earlier_trials(space: SearchSpace) -> tuple[TrialRecord, ...]:
    if (source := space.settings.start_from) is None:
        return ()
    folder = StudyFolder(Path(source))
    shared = folder.read_manifest().parameters.keys() & space.parameters.keys()
    if not shared:
        raise InputError(f"start_from: {source} swept none of this space's parameters")
    return tuple(
        trial for trial in folder.read_trials() if trial.state != "running" and not trial.superseded
    )


def _check_population(plan: Plan) -> None:
    name, space = f"scheduler {plan.settings.scheduler}", plan.space
    if space.base.command:
        raise InputError(f"{name} copies checkpoints between runs, which a `command` cannot do")
    if not KNOBS.keys() & space.parameters.keys():
        raise InputError(
            f"{name} needs a parameter that can change during a run: {', '.join(KNOBS)}"
        )
    if (rates := space.parameters.get("actor.lr")) and "auto" in rates.extremes:
        raise InputError(f"{name} changes rates during a run, so `auto` cannot be one of them")
    if clash := {"steps", "epochs", "eval.every_steps"} & space.parameters.keys():
        raise InputError(f"{name} compares runs step for step, so {min(clash)} cannot be swept")
    if plan.settings.trials is None and plan.budget:
        raise InputError(f"{name} needs `trials`, the size of the population and the baselines")
    if plan.trials - len(plan.baselines) < 2:
        raise InputError(
            f"{name} needs two trials beside the {len(plan.baselines)} baselines; raise --trials"
        )
