"""Comparing several workers with one."""

import os
from dataclasses import fields, replace

import pytest
import ray

from tests.learner.support import gradient, make_learner, relative_gap, train

# With no momentum and no clipping, Adam's first moment is the latest gradient itself.
BARE_GRADIENT = {
    f"{owner}.{key}": value
    for owner in ("actor", "critic")
    for key, value in {"betas": (0, 0.9), "max_grad_norm": 1e9}.items()
}


def worker_pids(learner):
    calls = [actor.__ray_call__.remote(lambda _: os.getpid()) for actor in learner._pool.actors]
    return ray.get(calls)


def assert_matches_one_worker(many, values, algorithm, folder):
    """One worker's checkpoint goes to the many, both take a step, and theirs comes back."""
    one, reader = make_learner(values), make_learner(values)
    train(one, 2)
    one.set_knobs(replace(one.knobs, algorithm=algorithm))
    one.save(folder / "one")
    many.load(folder / "one")
    rollouts = one.collect()
    assert rollouts.sequences.mask_BT.sum(1).unique().numel() > 1

    expected = one.update(rollouts, measure_kl=True)
    (signals,) = train(many, 1, measure_kl=True)

    many.save(folder / "many")
    reader.load(folder / "many")
    for owner in ("policy", "critic") if algorithm == "ppo" else ("policy",):
        gap = relative_gap(gradient(reader, owner), gradient(one, owner))
        print(f"{algorithm} {owner}: relative gap {gap:.1e}")
        assert gap < 1e-4
    for name in {field.name for field in fields(signals)} - {"step_seconds"}:
        assert getattr(signals, name) == pytest.approx(getattr(expected, name), abs=1e-3), name
    assert reader.collect().sequences.prompts == one.collect().sequences.prompts
