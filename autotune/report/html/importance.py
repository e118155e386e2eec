"""How much each parameter decides which trials are the best."""

import warnings
from collections.abc import Sequence

from autotune.report.html.axes import Axis
from autotune.store.study_records import TrialRecord

_FEWEST_TRIALS = 5


def importance(axes: Sequence[Axis], trials: Sequence[TrialRecord]) -> dict[str, float]:
    """Shares that sum to 1, by Optuna's PED-ANOVA; empty where there is too little to go on."""
    placed = [
        (trial, {axis.key: axis.place(trial.params.get(axis.key)) for axis in axes})
        for trial in trials
        if trial.state != "running" and trial.baseline is None and not trial.superseded
    ]
    placed = [(trial, places) for trial, places in placed if None not in places.values()]
    scores = [t.merit for t, _ in placed if t.merit is not None and t.feasible]
    if len(axes) < 2 or len(placed) < _FEWEST_TRIALS or len(set(scores)) < 2:
        return {}

    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    distributions: dict[str, BaseDistribution] = {
        axis.key: FloatDistribution(0, 1)
        if axis.choices is None
        else CategoricalDistribution(sorted({place for place, _ in axis.ticks()}))
        for axis in axes
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize")
    optuna.logging.set_verbosity(verbosity)
    for trial, places in placed:
        # A ruined model's high score must not make its settings look good.
        value = trial.merit if trial.feasible and trial.merit is not None else min(scores) - 1
        study.add_trial(
            optuna.create_trial(params=places, distributions=distributions, value=value)
        )
    # The usual top tenth would be a single trial in a small study.
    top = min(max(0.1, 3 / len(placed)), len(scores) / len(placed), 0.5)
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=top)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
