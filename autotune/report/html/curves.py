"""A run's signals as curves, thinned without losing a spike."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from trainer.signals import Signals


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
    Panel("score", "Validation score", main=True),
    Panel("kl", "Reference KL", band=(0.02, 0.08), main=True),
    Panel("entropy", "Entropy", band=(0.2, None), main=True),
    Panel("lr", "Learning rate", log=True, main=True),
    Panel("kl_coef", "KL coefficient", log=True, main=True),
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
    Panel("engine_kl", "Engine KL"),
    Panel("step_seconds", "Seconds a step"),
)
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
    padded = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(padded)) * width
    extremes = [starts + padded.argmin(axis=1), starts + padded.argmax(axis=1)]
    return np.unique(np.concatenate([[0, len(values) - 1], *extremes]))


def curves_of(metrics: Sequence[Signals], points: int) -> dict[str, Curve]:
    """The curve of each measured signal, with about `points` points among them all."""
    steps = np.array([signals.step for signals in metrics], dtype=np.int64)
    columns = {panel: list(map(attrgetter(panel.signal), metrics)) for panel in PANELS}
    columns = {panel: cells for panel, cells in columns.items() if cells.count(None) < len(cells)}
    weights = {panel: _WEIGHT_OF_MAIN if panel.main else 1 for panel in columns}
    share = points // max(sum(weights.values()), 1)
    return {
        panel.signal: _curve(steps, cells, share * weights[panel])
        for panel, cells in columns.items()
    }


def _curve(steps: NDArray[np.int64], cells: list[float | None], most: int) -> Curve:
    most = min(max(most, _FEWEST_POINTS), _MOST_POINTS)
    if None in cells:
        measured = [index for index, cell in enumerate(cells) if cell is not None]
        steps, cells = steps[measured], [cells[index] for index in measured]
    values = np.array(cells, dtype=np.float64)
    finite = np.isfinite(values)
    broken, steps, values = steps[~finite], steps[finite], values[finite]
    kept = thin(values, most)
    return Curve(
        steps[kept].tolist(),
        [float(f"{value:.6g}") for value in values[kept].tolist()],
        broken[:: max(1, 4 * len(broken) // most)].tolist(),
    )
