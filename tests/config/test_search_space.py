import pytest

from autotune.config.from_python import as_files
from autotune.config.search_space import load_search_space
from autotune.config.shipped import shipped_spaces
from autotune.store.ranges import Range
from autotune.verbs.preflight import preflight
from trainer.errors import InputError


@pytest.fixture
def load(tmp_path):
    def load(parameters, base="{task: arithmetic}", more="", overrides=()):
        path = tmp_path / "space.yaml"
        path.write_text(f"base: {base}\n{more}\nparameters: {{{parameters}}}")
        return load_search_space(path, overrides)

    return load


@pytest.mark.parametrize("name", shipped_spaces())
def test_shipped_spaces_load_without_a_warning(name):
    assert preflight(load_search_space(shipped_spaces()[name])) == []


def test_ranges_take_their_type_from_the_key(load):
    space = load(
        "kl_coef: {low: 0, high: 1}, actor: {epochs: {low: 1, high: 4}}, "
        "reward.clip: [[-1, 1], null]"
    )
    assert space.parameters == {
        "kl.coef": Range(low=0.0, high=1.0),
        "actor.epochs": Range(low=1, high=4, integer=True),
        "reward.clip": Range(choices=[[-1, 1], None]),
    }


def test_sampled_values_beat_overrides_which_beat_the_base(load):
    overrides = ["steps=7", "kl.coef=0.5", "sampler=random", "confirmation.seeds=4"]
    space = load("kl.coef: [0.1, 0.2]", "{task: arithmetic, steps: 3}", overrides=overrides)
    config = space.config_for({"kl.coef": 0.2})
    assert (config.steps, config.kl.coef) == (7, 0.2)
    assert (space.settings.sampler, space.settings.confirmation.seeds) == ("random", 4)


def test_verls_clip_ratio_sweeps_both_clips(load):
    space = load("actor_rollout_ref.actor.clip_ratio: {low: 0.1, high: 0.3}")
    actor = space.config_for(dict.fromkeys(space.parameters, 0.15)).actor
    assert (actor.clip_low, actor.clip_high) == (0.15, 0.15)


def test_the_base_may_be_a_file(load, tmp_path):
    (tmp_path / "run.yaml").write_text("task: arithmetic\nsteps: 9")
    assert load("kl.coef: [0.1]", "run.yaml").base.steps == 9


def test_the_users_values_run_first_and_presets_differ_from_them(load):
    baselines = load("kl.coef: [0.1, 0.2]", "{task: arithmetic, kl.coef: 0.3}").baselines()
    coefs = [(name, config.kl.coef) for name, config in baselines.items()]
    assert coefs == [("yours", 0.3), ("conservative", 0.002), ("aggressive", 0.0005)]
    untuned = load("kl.coef: [0.1, 0.2]")
    assert next(iter(untuned.baselines().items())) == ("yours", untuned.base)


def test_a_base_that_only_runs_with_sampled_values_is_accepted(load):
    space = load("rollout.n: [2, 4]", "{task: sentiment, algorithm: grpo, rollout.n: 1}")
    assert {config.rollout.n for config in space.baselines().values()} <= {2, 4}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("actor.lrr: [1]", "space.yaml:3: `actor.lrr` is unknown; did you mean `actor.lr`"),
        ("actor.lr: {low: 1e-3, high: 1e-5}", "empty range"),
        ("actor.lr: []", "empty list"),
        ("actor.lr: {min: 1, max: 2}", "low, high"),
        ("kl.coef: {low: 0, high: 1, log: true}", "above 0"),
        ("actor.lr: {low: -1, high: 1}", "greater than 0"),
        ("actor.epochs: {low: 1.5, high: 3}", "whole number"),
        ("algorithm: [ppo, dpo]", "`algorithm` is dpo"),
        ("actor.lr: 1e-5", "belongs in `base`"),
        ("kl.coef: [1], kl_coef: [2]", "already swept"),
        ("data.batch_size: [2, 4], actor.mini_batch_size: [8]", "no combination"),
        ("", "nothing to sweep"),
    ],
)
def test_bad_parameters_are_refused(load, parameters, message):
    with pytest.raises(InputError, match=message):
        load(parameters)


@pytest.mark.parametrize(
    ("more", "message"),
    [("trails: 3", "did you mean `trials`"), ("steps: 3", "under `base`"), ("trials: 0", "is 0")],
)
def test_bad_search_settings_are_refused(load, more, message):
    with pytest.raises(InputError, match=message):
        load("kl.coef: [1]", more=more)


@pytest.mark.parametrize(
    ("base", "parameters", "warning"),
    [
        ("kl.controller: fixed", "target_kl: [0.1, 0.2]", "controller is fixed"),
        ("kl.horizon: 2000", "target_kl: [0.1, 0.2], kl.controller: [fixed, adaptive]", None),
        ("kl.controller: adaptive, kl.horizon: 1e5", "target_kl: [0.1]", "can move only"),
        ("kl.controller: adaptive, kl.horizon: 16", "target_kl: [0.1]", "run away"),
        ("algorithm: grpo, rollout.n: 2", "critic.lr: [1e-5]", "no critic"),
        ("algorithm: grpo, kl.placement: reward", "kl.coef: [0.1]", "unit size"),
        ("seed: 1", "reward.clip: [[-2, 2], null]", "would clip none"),
        ("seed: 1", "reward.clip: [[0, 0.8], null]", None),
        ("task: arithmetic", "reward.weights.grader: [1, 5]", "measures something else"),
        ("task: arithmetic", "data.train: [a.csv, b.csv]", "set data.val"),
        ("seed: 1", "rollout.temperature: [0.5, 1]", "set eval.greedy=true"),
        ("eval.greedy: true", "rollout.temperature: [0.5, 1]", None),
        ("eval.greedy: true", "eval.greedy: [true, false]", "measures something else"),
        ("seed: 1", "data.max_prompt_tokens: [64, 512]", "keep it fixed"),
        ("data.val: c.csv", "data.train: [a.csv, b.csv]", None),
    ],
)
def test_preflight_warns_of_knobs_that_cannot_matter(load, base, parameters, warning):
    warnings = preflight(load(parameters, f"{{steps: 40, {base}}}"), rewards=(0, 1))
    assert [warning in line for line in warnings] == ([True] if warning else [])


def test_a_space_from_python_may_hold_tuples_and_functions():
    rewards = (lambda solution_str: 0.0, lambda solution_str: 1.0)
    parameters = {"actor": {"lr": {"low": 1e-5, "high": 1e-3}}, "reward.function": rewards}
    given = {"base": {"steps": 3}, "parameters": parameters, "trials": 4}
    space = load_search_space(as_files(given))
    assert space.parameters["actor.lr"] == Range(low=1e-5, high=1e-3)
    assert len({config.reward.function for config in space.corners}) == 2
    assert (space.base.steps, space.settings.trials) == (3, 4)
