"""Small search spaces on `arithmetic`."""

import json

from autotune.config.search_space import load_search_space
from autotune.search.plan import make_plan
from autotune.store.study_records import TrialRecord

BASE = {
    "task": "arithmetic",
    "algorithm": "grpo",
    "steps": 8,
    "data.batch_size": 8,
    "eval.prompts": 64,
    "tracking": [],
}
RATES = {"actor.lr": {"low": 1e-5, "high": 3e-3, "log": True}}


def write_space(folder, parameters=RATES, base=None, **settings):
    path = folder / "space.yaml"
    document = {"base": BASE | (base or {}), "baselines": [], **settings, "parameters": parameters}
    path.write_text(json.dumps(document))
    return path


def space_of(folder, *args, **options):
    return load_search_space(write_space(folder, *args, **options))


def plan_of(folder, *args, confirm=False, **options):
    return make_plan(space_of(folder, *args, **options), confirm=confirm)


def trial(number, score=None, **fields):
    """A finished, healthy trial, unless `fields` say otherwise."""
    usual = {"state": "complete", "params": {}, "healthy": True, "feasible": True}
    return TrialRecord(number=number, score=score, **usual | fields)
