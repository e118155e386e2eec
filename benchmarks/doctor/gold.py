"""Runs of our own trainer, labelled by a held-out score that is left out of their logs."""

import json
import random
import tempfile
from itertools import pairwise
from pathlib import Path

import autotune

_COMMON = (
    "task=arithmetic tracking=[] watchdog.mode=off algorithm=grpo steps=120 actor.lr=2e-4 "
    "rollout.n=4 eval.every_steps=10 eval.prompts=400 checkpoint.save_model=false"
)
# What is changed in mid-run, and the range of its new value. The first does no harm.
_HARMS = (
    ("actor.lr", 2e-4, 5e-4),
    ("actor.lr", 1.5e-3, 4e-3),
    ("actor.entropy_coef", 0.15, 0.5),
    ("kl.coef", 0.7, 3.0),
)
_LOGGED = ("step", "reward", "kl", "entropy", "response_tokens", "policy_loss", "grad_norm", "lr")
_LABELS = ((0.7, "collapsed"), (0.2, "degraded"), (0.1, "unclear"), (0.0, "healthy"))
"""By the share of the best held-out score, over two validations, that is lost at the end."""


def write_log(seed: int, path: Path) -> dict:
    """Train the run of this seed, write its log to `path`, and return its label."""
    rng = random.Random(seed)
    key, low, high = _HARMS[seed % len(_HARMS)]
    change = f"{rng.choice((40, 50, 60))}:{key}={rng.uniform(low, high):.2g}"
    own = [f"seed={seed}", f"data.batch_size={rng.choice((2, 4, 8))}", f'changes=["{change}"]']
    with tempfile.TemporaryDirectory() as folder:
        autotune.train(None, [*_COMMON.split(), *own], out=Path(folder, "run"), progress=False)
        lines = Path(folder, "run", "metrics.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))
    logged = ({name: row[name] for name in _LOGGED if name in row} for row in rows[1:])
    path.write_text("".join(json.dumps(row) + "\n" for row in logged))
    levels = [(a + b) / 2 for a, b in pairwise(row["score"] for row in rows if "score" in row)]
    lost = 1 - levels[-1] / max(levels)
    label = next(label for least, label in _LABELS if lost >= least)
    return {"seed": seed, "run": " ".join(own), "label": label, "gold_lost": round(lost, 2)}
