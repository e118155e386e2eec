"""A run's signals as curves, thinned without losing a spike."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Panel:
    signal: str
    title: str
    band: tuple[float | None, float | None] | None = None
    """The range that is usually healthy; `None` for an open end."""
    log: bool = False
    main: bool = False
    """Main panels are shown at once and get more points; the others unfold."""


PANELS = (
    Panel("reward", "Training reward", main=True),
    Panel("score", "Score", main=True),
    Panel("kl", "Reference KL", band=(0.02, 0.08), main=True),
    Panel("entropy", "Entropy", main=True),
    Panel("lr", "Learning rate", log=True, main=True),
    Panel("kl_coef", "KL coefficient", log=True, main=True),
    Panel("forgetting", "Forgetting: perplexity on unseen text, × the start's"),
    Panel("update_kl", "Update KL", log=True),
    Panel("grad_norm", "Gradient norm", log=True),
    Panel("response_tokens", "Response tokens"),
    Panel("repetition", "Repetition"),
    Panel("diversity", "Diversity"),
    Panel("truncated", "Share cut off"),
    Panel("reward_variance", "Reward variance", band=(None, 2)),
    Panel("value_loss", "Value loss", band=(None, 0.5)),
    Panel("explained_variance", "Explained variance", band=(0.8, None)),
    Panel("policy_loss", "Policy loss"),
    Panel("clip_fraction", "Share clipped"),
    Panel("monitor_score", "Independent score"),
    Panel("perplexity", "Perplexity"),
    Panel("unscored", "Share unscored in validation"),
    Panel("engine_kl", "Engine KL"),
    Panel("summed_kl", "Reference KL, summed over the response"),
    Panel("summed_entropy", "Entropy, summed over the response"),
    Panel("critic_grad_norm", "Critic's gradient norm", log=True),
    Panel("host_memory_gb", "Host memory, GB"),
    Panel("step_seconds", "Seconds a step"),
)
SIGNALS = tuple(panel.signal for panel in PANELS)
_NAMED = {
    "reward/": "Reward component: ",
    "val_reward/": "Reward component in validation: ",
    "score/": "Validation: ",
    "pass@": "pass@",
}
Series = tuple[Sequence[int], Sequence[float]]
"""Steps, and the value at each."""

_WEIGHT_OF_MAIN = 2
_FEWEST_POINTS, _MOST_POINTS = 16, 2000


@dataclass(frozen=True)
class Curve:
    steps: list[int]
    values: list[float]
    broken: list[int]
    """Steps at which the value was not finite."""


def thin(values: NDArray[np.float64], most: int) -> NDArray[np.intp]:
    """Indices of at most `most` points: both ends, and each stretch's lowest and highest."""
    if len(values) <= most:
        return np.arange(len(values))
    stretches = (most - 2) // 2
    width = -(-len(values) // stretches)
    padded = np.append(values, [values[-1]] * (-len(values) % width)).reshape(-1, width)
    starts = np.arange(len(padded)) * width
    extremes = [starts + padded.argmin(axis=1), starts + padded.argmax(axis=1)]
    return np.unique(np.concatenate([[0, len(values) - 1], *extremes]))


def panels_of(signals: Iterable[str]) -> list[Panel]:
    """The fixed panels, and one for each reward component, validation set and pass rate."""
    in_order = sorted(set(signals), key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    named = [
        Panel(signal, title + signal.removeprefix(prefix))
        for prefix, title in _NAMED.items()
        for signal in in_order
        if signal.startswith(prefix)
    ]
    return [*(p for p in PANELS if p.main), *named, *(p for p in PANELS if not p.main)]


def log_panels(signals: Collection[str], cited: Sequence[str]) -> list[Panel]:
    """The cited signals first. Another trainer's log gets no bands, which are for our own runs."""
    panels = [replace(panel, band=None) for panel in panels_of(signals)]
    return sorted(panels, key=lambda p: cited.index(p.signal) if p.signal in cited else len(cited))


def curves_of(series: Mapping[str, Series], points: int) -> dict[str, Curve]:
    """Thin a trial's series, to about `points` points among them all."""
    panels = panels_of(series)
    weights = {p.signal: _WEIGHT_OF_MAIN if p.main else 1 for p in panels if p.signal in series}
    share = points // max(sum(weights.values()), 1)
    return {name: _curve(series[name], share * weight) for name, weight in weights.items()}


def _curve(series: Series, most: int) -> Curve:
    most = min(max(most, _FEWEST_POINTS), _MOST_POINTS)
    steps, values = series[0], np.fromiter(series[1], np.float64)
    finite = np.isfinite(values)
    broken, kept = np.flatnonzero(~finite), np.flatnonzero(finite)[thin(values[finite], most)]
    return Curve(
        [steps[at] for at in kept.tolist()],
        [float(f"{value:.6g}") for value in values[kept].tolist()],
        [steps[at] for at in broken[:: max(1, 4 * len(broken) // most)]],
    )
