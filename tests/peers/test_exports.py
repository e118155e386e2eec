"""Our keys and exports against verl's own Hydra configs, and TRL's own config class."""

import importlib.util
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from autotune.config.loading import load_run_config
from autotune.config.verl.key_table import ALIASES, NOTHING
from autotune.config.yaml_files import dump_yaml
from autotune.outside.command.placeholders import Filler
from autotune.outside.trl.export import to_trl
from autotune.outside.verl.export import overrides, to_verl
from autotune.outside.verl.launch_script import read_launch

ROOT = Path(__file__).parents[2]
CONFIGS = Path(importlib.util.find_spec("verl").origin).parent / "trainer" / "config"
GRPO = {"algorithm": "grpo", "rollout.n": 4, "kl.placement": "loss"}
RUNS = {
    "ppo": {"kl.controller": "adaptive", "kl.placement": "both", "kl.loss_estimator": "k3+"},
    "grpo": GRPO | {"epochs": 2, "model.lora_rank": 8, "model.target_modules": ["q_proj"]},
    "dapo": GRPO
    | {
        "kl.coef": 0,
        "advantage.filter_groups": True,
        "actor.clip_high": 0.28,
        "actor.mini_batch_size": 8,
        "actor.lr_schedule": "cosine",
        "actor.lr_warmup_ratio": 0.1,
        "actor.min_lr_ratio": 0.1,
        "reward.overlong_buffer_tokens": 64,
        "rollout.engine": "vllm",
    },
    "gspo": GRPO
    | {
        "algorithm": "rloo",
        "actor.loss": "gspo",
        "rollout": {"top_p": 0.9, "top_k": 20},
        "eval.n": 4,
        "data.val": {"a": "a.parquet", "b": "b.parquet"},
        "data.chat_template_kwargs": {"enable_thinking": False},
    },
    "cispo": GRPO | {"actor.loss": "cispo", "model.adapter": "adapter", "model.lora_rank": 8},
    "awkward text": GRPO
    | {
        "model.path": "007",
        "data.train": ["my data/it's, a=b.parquet", "~/données [1].parquet", "a\\"],
        "data.val": "${oc.env:HOME}\\${x}\\'",
        "reward.function": "r.py:true",
        "reward.function_kwargs": {"weights": [1, 0.5], "mode": "a b"},
        "reward.model": "org/model",
    },
}


def composed(arguments):
    with initialize_config_dir(str(CONFIGS), version_base=None):
        return compose("ppo_trainer", list(arguments))


def value_at(config, key):
    value = OmegaConf.select(config, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


@pytest.mark.parametrize("name", RUNS)
def test_the_verl_export_composes_and_every_value_arrives(name):
    settings = to_verl(load_run_config(None, RUNS[name])).settings
    config = composed(overrides(settings))
    assert {key: value_at(config, key) for key in settings} == settings


def test_the_tables_defaults_are_verls():
    config = composed([])
    defaults = {alias.verl: alias.default for alias in ALIASES if alias.default is not NOTHING}
    assert {key: value_at(config, key) for key in defaults} == defaults


def test_a_launch_script_gives_all_that_verls_whole_config_would(tmp_path, monkeypatch):
    """A default of verl's that differs from ours, and that the table forgets, shows up here."""
    from autotune.cli import init
    from autotune.config.loading import flatten
    from autotune.config.search_space import load_search_space
    from autotune.outside.export import in_effect

    monkeypatch.chdir(tmp_path)
    Path("run.sh").write_text("python3 -m verl.trainer.main_ppo algorithm.use_kl_in_reward=true")
    Path("whole.yaml").write_text(OmegaConf.to_yaml(composed(["algorithm.use_kl_in_reward=true"])))
    assert read_launch(Path("run.sh")).settings
    init.command(script=Path("run.sh"))
    ours = flatten(load_search_space(Path("search_space.yaml")).base)
    whole = load_run_config(Path("whole.yaml"))
    differing = {k for k, v in flatten(whole).items() if v != ours[k] and in_effect(whole, k)}
    assert differing == {
        # verl's placeholders
        *("model.path", "critic.path", "data.train", "data.val", "data.prompt_column"),
        # where and how fast it runs
        *("workers", "tracking", "model.compile", "model.max_tokens"),
    }


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("_generated_*")), ids=lambda path: path.stem)
def test_each_of_verls_whole_configs_loads(path):
    config = load_run_config(path)
    assert (config.algorithm, config.data.batch_size, config.kl.coef) == ("ppo", 1024, 0)


def test_the_verl_example_composes_when_it_resumes(tmp_path):
    run = load_run_config(ROOT / "examples" / "verl_run.yaml", ["actor.lr=5e-7"])
    filler = Filler(run, tmp_path, tmp_path / "2", tmp_path / "1" / "global_step_10")
    config = composed(filler.arguments(run.outside.resume_command)[3:])
    assert config.trainer.resume_from_path == str(tmp_path / "1" / "global_step_10")
    assert config.actor_rollout_ref.actor.optim.lr == 5e-7
    assert config.actor_rollout_ref.actor.checkpoint.load_contents == ["model", "optimizer"]


@pytest.mark.parametrize("name", RUNS)
def test_the_trl_export_builds_a_config_from_a_file_and_from_arguments(name, tmp_path):
    from trl import GRPOConfig, TrlParser

    run = load_run_config(None, RUNS[name] | {"model.device": "cpu"})
    (tmp_path / "trl.yaml").write_text(dump_yaml(to_trl(run).settings))
    for given in (
        ["--config", str(tmp_path / "trl.yaml")],
        Filler(run).arguments(["{trl_arguments}"]),
    ):
        (config,) = TrlParser(GRPOConfig).parse_args_and_config(
            [*given, f"--output_dir={tmp_path}"]
        )
        assert (config.learning_rate, config.beta) == (run.actor.lr, run.kl.coef)
        assert config.generation_batch_size == run.data.batch_size * config.num_generations
        assert config.get_warmup_steps(100) == 100 * run.actor.lr_warmup_ratio
