"""What release 0.1.0 wrote into its folders and configs, and today's settings no longer hold."""

from collections.abc import Collection, Mapping

_RETIRED = {
    "guard": "momentum cut_above cut_by undo_above rollback_above deepest_cut climb_below climb_by "
    "max_retries",
    "gate": "sigmas min_jump rescore_steps outlier_ranges max_invalid",
    "recovery": "probation_steps cooldown_steps lr_factor drift_factor drift_min_coef min_coef "
    "max_coef_factor",
    "snapshots": "max_time_share timed_above_gb",
    "health": "return_sigmas",
    "detectors": "falling_share collapse_share entropy_factor length_factor kl_factor "
    "gradient_factor negative_kl engine_kl repetition diversity stalled_steps",
}
RETIRED = frozenset(
    f"watchdog.{section}.{name}" for section, names in _RETIRED.items() for name in names.split()
)
FORMER_DEFAULTS: dict[str, object] = {
    "algorithm": "ppo",
    "actor.lr": 1e-6,
    "actor.epochs": 1,
    "rollout.engine": "native",
    "watchdog.guard.target_kl": 0.005,
}


def written_by_release(keys: Collection[str]) -> bool:
    """A release lists every key that it has, where a person lists those that they care about."""
    return len(RETIRED.intersection(keys)) > len(RETIRED) / 2


def same_defaults(stored: Mapping[str, object], wanted: Mapping[str, object]) -> bool:
    """Whether a folder agrees with a config on the keys whose defaults have changed."""
    return all(stored.get(key) == wanted[key] for key in FORMER_DEFAULTS)
