"""The fixed monitoring table. Each row reports a breach; the pilot decides what that is worth."""

import math
from collections.abc import Callable
from functools import partial

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.history import History
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Rule

Row = Callable[[History, WatchdogConfig], Verdict | None]

_MUST_BE_FINITE = ("kl", "entropy", "policy_loss", "update_kl")
_PEAK_CHECKS = 16


def kl_high(history: History, config: WatchdogConfig) -> Verdict | None:
    kl, table = _checked(history, "kl", config), config.table
    if kl is None or kl <= min(table.kl_elevated, table.kl_high):
        return None
    rule = "kl_high" if kl > table.kl_high else "kl_elevated"
    seen = f"mean KL was {kl:.3g}, above {getattr(table, rule):g}"
    return _breach(rule, history, seen, kl=kl)


def kl_runaway(history: History, config: WatchdogConfig) -> Verdict | None:
    kl, table = _checked(history, "kl", config), config.table
    if kl is None or kl <= table.kl_runaway:
        return None
    checks = 0
    while checks < 2 * table.kl_runaway_checks:
        mean = history["kl"].mean(table.check_steps, skip=checks * table.check_steps)
        if mean is None or mean <= table.kl_runaway:
            break
        checks += 1
    if checks < table.kl_runaway_checks:
        return None
    seen = f"KL stayed above {table.kl_runaway:g} for {checks} checks, and is {kl:.3g}"
    return _breach("kl_runaway", history, seen, kl=kl, checks=checks)


def kl_critical(history: History, config: WatchdogConfig) -> Verdict | None:
    for name in _MUST_BE_FINITE:
        value = getattr(history.latest, name)
        if value is not None and not math.isfinite(value):
            return _breach("kl_critical", history, f"{name} is not finite", **{name: value})
    kl, limit = _checked(history, "kl", config), config.table.kl_critical
    if kl is None or kl <= limit:
        return None
    seen = f"mean KL was {kl:.3g}, above {limit:g}"
    return _breach("kl_critical", history, seen, _onset(history, "kl", config), kl=kl)


def kl_low(history: History, config: WatchdogConfig) -> Verdict | None:
    kl, limit = _checked(history, "kl", config), config.table.kl_low
    if kl is None or kl >= limit or not _warmed_up(history, config):
        return None
    return _breach("kl_low", history, f"mean KL was {kl:.3g}, below {limit:g}", kl=kl)


def kl_unsteady(history: History, config: WatchdogConfig) -> Verdict | None:
    kl, table = _checked(history, "kl", config), config.table
    if kl is None or kl <= table.kl_unsteady:
        return None
    gaps = [value - kl for value in history["kl"].last(table.check_steps)]
    spread = math.hypot(*gaps) / math.sqrt(len(gaps))
    if spread <= table.kl_unsteady_spread:
        return None
    seen = f"mean KL was {kl:.3g}, and it varied by {spread:.2g} between steps"
    return _breach("kl_unsteady", history, seen, kl=kl, spread=spread)


def kl_variance(history: History, config: WatchdogConfig) -> Verdict | None:
    variance, limit = _checked(history, "kl_variance", config), config.table.kl_variance
    if variance is None or variance <= limit:
        return None
    seen = f"the variance of KL between responses was {variance:.3g}, above {limit:g}"
    return _breach("kl_variance", history, seen, kl_variance=variance)


def entropy_low(history: History, config: WatchdogConfig) -> Verdict | None:
    entropy, table = _checked(history, "entropy", config), config.table
    if entropy is None or entropy >= max(table.entropy_note, table.entropy_low):
        return None
    limit = table.entropy_low if entropy < table.entropy_low else table.entropy_note
    seen = f"entropy was {entropy:.3g}, below {limit:g}"
    return _breach("entropy_low", history, seen, entropy=entropy)


def entropy_collapse(history: History, config: WatchdogConfig) -> Verdict | None:
    entropy, table = _checked(history, "entropy", config), config.table
    if entropy is None or entropy >= table.collapse_entropy:
        return None
    kl = history["kl"].mean(table.check_steps)
    if kl is None or kl <= table.kl_high:
        return None
    seen = f"KL was {kl:.3g} with entropy {entropy:.2g}"
    onset = _onset(history, "entropy", config)
    return _breach("collapse", history, seen, onset, kl=kl, entropy=entropy)


def reward_collapse(history: History, config: WatchdogConfig) -> Verdict | None:
    if _checked(history, "reward", config) is None:
        return None
    size, track = config.table.check_steps, history["reward"]
    skips = range(0, min(len(track) - size + 1, _PEAK_CHECKS * size), size)
    means = [track.mean(size, skip) or 0.0 for skip in skips]
    if len(means) < 3:
        return None
    now, peak = max(means[:2]), max(means[2:])
    if peak - now <= config.table.collapse_fall * abs(peak):
        return None
    seen = f"reward fell from {peak:.3g} and stayed at or under {now:.3g} for two checks"
    return _breach("collapse", history, seen, track.steps[-2 * size], peak=peak, reward=now)


def reward_variance(history: History, config: WatchdogConfig) -> Verdict | None:
    variance, limit = _checked(history, "reward_variance", config), config.table.reward_variance
    if variance is None or variance <= limit:
        return None
    seen = f"the variance of the raw reward was {variance:.3g}, above {limit:g}"
    onset = _onset(history, "reward_variance", config)
    return _breach("reward_variance", history, seen, onset, reward_variance=variance)


def reward_hacking(history: History, config: WatchdogConfig) -> Verdict | None:
    reward, size = _checked(history, "reward", config), config.table.check_steps
    if reward is None or reward <= min(config.table.reward_hacking, history["reward"].first):
        return None
    for name in ("repetition", "diversity"):
        now = history[name].mean(size)
        if now is not None and is_degenerate(name, history[name].first, now, config):
            seen = (
                f"reward reached {reward:.3g} while {name} went from "
                f"{history[name].first:.2f} to {now:.2f}"
            )
            onset = _onset(history, name, config)
            return _breach("reward_hacking", history, seen, onset, reward=reward, **{name: now})
    return None


def reward_flat(history: History, config: WatchdogConfig) -> Verdict | None:
    span, track = config.table.reward_flat_checks * config.table.check_steps, history["reward"]
    if _checked(history, "reward", config) is None or len(track) % span:
        return None
    now, before = track.mean(span), track.mean(span, skip=span)
    if now is None or before is None or now > before:
        return None
    seen = f"reward stopped rising: {before:.3g}, then {now:.3g} over {span} steps"
    return _breach("reward_flat", history, seen, before=before, reward=now)


def critic_unfit(history: History, config: WatchdogConfig) -> Verdict | None:
    loss, table = _checked(history, "value_loss", config), config.table
    if loss is None or not _warmed_up(history, config):
        return None
    if loss > table.value_loss:
        seen = f"value loss was {loss:.3g}, above {table.value_loss:g}"
        return _breach("critic_unfit", history, seen, value_loss=loss)
    explained = history["explained_variance"].mean(table.check_steps)
    if explained is None or explained >= table.explained_variance:
        return None
    seen = f"explained variance was {explained:.2g}, below {table.explained_variance:g}"
    return _breach("critic_unfit", history, seen, explained_variance=explained)


def critic_diverged(history: History, config: WatchdogConfig) -> Verdict | None:
    latest = history.latest.value_loss
    if latest is not None and not math.isfinite(latest):
        return _breach("critic_diverged", history, "value loss is not finite", value_loss=latest)
    if _checked(history, "value_loss", config) is None:
        return None
    # The lower of the last two, so that neither one spike nor a loss on its way down counts.
    loss = min(history["value_loss"].last(2))
    span = _PEAK_CHECKS * config.table.check_steps
    lowest = min(history["value_loss"].last(span))
    # A critic that predicts a constant loses about the reward's variance, and that is no fault.
    ordinary = max(history["reward_variance"].last(span), default=config.table.value_loss)
    if loss <= config.table.critic_diverged_factor * max(lowest, ordinary):
        return None
    seen = f"the critic diverged: its loss grew from {lowest:.3g} to {loss:.3g}"
    onset = _onset(history, "value_loss", config)
    return _breach("critic_diverged", history, seen, onset, value_loss=loss, lowest=lowest)


def perplexity(history: History, config: WatchdogConfig) -> Verdict | None:
    now, track = history.latest.perplexity, history["perplexity"]
    if now is None or len(track) < 2 or not now > config.table.perplexity_factor * track.first:
        return None
    seen = f"validation perplexity rose from {track.first:.3g} to {now:.3g}"
    onset = track.steps[-2] + 1
    return _breach("perplexity", history, seen, onset, start=track.first, perplexity=now)


# The table's last row, `out_of_memory`, belongs to the trainer: it retries in every mode.
ROWS: tuple[Row, ...] = (
    kl_critical,
    entropy_collapse,
    reward_collapse,
    reward_variance,
    reward_hacking,
    perplexity,
    critic_diverged,
    kl_runaway,
    kl_high,
    kl_low,
    kl_unsteady,
    kl_variance,
    entropy_low,
    reward_flat,
    critic_unfit,
)


def table_rules(config: WatchdogConfig) -> list[Rule]:
    """The rows, gravest first."""
    return [partial(_apply, row, config) for row in ROWS]


def is_degenerate(measure: str, start: float, now: float, config: WatchdogConfig) -> bool:
    """Whether `repetition` or `diversity` has moved far enough from the starting model's."""
    if measure == "repetition":
        return now > start + config.detectors.repetition
    return now < start * config.detectors.diversity


def _apply(row: Row, config: WatchdogConfig, history: History) -> Verdict | None:
    return row(history, config)


def _checked(history: History, name: str, config: WatchdogConfig) -> float | None:
    """A signal's mean over the check that the newest record completes, if it completes one."""
    track, size = history[name], config.table.check_steps
    count = len(track.steps)
    if not count or count % size or track.steps[-1] != history.latest.step:
        return None
    return track.mean(size)


def _onset(history: History, name: str, config: WatchdogConfig) -> int:
    return history[name].steps[-config.table.check_steps]


def _warmed_up(history: History, config: WatchdogConfig) -> bool:
    return history.latest.step > config.table.warmup_steps


def _breach(
    rule: str, history: History, seen: str, onset: int | None = None, /, **evidence: float
) -> Verdict:
    return Verdict(rule, history.latest.step, "note", seen, evidence, onset)
