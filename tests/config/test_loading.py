import re

import numpy
import pytest

from autotune.config.loading import (
    differences,
    dry_run_text,
    dump_config,
    flatten,
    load_run_config,
    with_values,
)
from trainer.errors import InputError
from trainer.tasks.defaults import TASKS


def write(folder, text):
    folder.mkdir(exist_ok=True)
    path = folder / "run.yaml"
    path.write_text(text)
    return path


def test_precedence_is_task_preset_file_override(tmp_path):
    path = write(tmp_path, "task: sentiment\nkl: {target: 0.07, horizon: 99}")
    config = load_run_config(path, ["kl.horizon=50"], "conservative")
    assert config.actor.lr == TASKS["sentiment"]["actor.lr"]
    assert (config.kl.coef, config.kl.target, config.kl.horizon) == (0.002, 0.07, 50)
    assert config.kl.controller == "adaptive"


def test_overrides_are_read_as_a_shell_user_writes_them():
    config = load_run_config(
        None,
        [
            "watchdog.mode=off",
            "+kl_coef=1e-2",
            "reward.clip=[-1,1]",
            "tracking=[]",
            "seed=1",
            "seed=2",
        ],
    )
    assert (config.watchdog.mode, config.kl.coef, config.reward.clip) == ("off", 0.01, (-1, 1))
    assert (config.tracking, config.seed) == ((), 2)


def test_words_for_switches_and_exponents_are_read_by_the_type_of_their_key(tmp_path):
    text = "watchdog.mode: off\neval.greedy: yes\ndata.chat_template: no\nactor.lr: 1e-5\n"
    config = load_run_config(write(tmp_path, text + "data.system_prompt: no"))
    assert (config.watchdog.mode, config.actor.lr, config.data.system_prompt) == ("off", 1e-5, "no")
    assert (config.eval.greedy, config.data.chat_template) == (True, False)


def test_a_task_is_sized_for_the_device_that_is_named():
    on_cpu, on_gpu = (
        load_run_config({"task": "gsm8k", "model.device": d}) for d in ("cpu", "cuda")
    )
    assert on_cpu.data.batch_size < on_gpu.data.batch_size


def test_steps_in_a_higher_layer_replace_epochs(tmp_path):
    config = load_run_config(write(tmp_path, "epochs: 3"), ["steps=5"])
    assert (config.steps, config.epochs) == (5, None)


@pytest.mark.parametrize("task", TASKS)
def test_a_dumped_config_loads_as_itself(tmp_path, task):
    config = load_run_config(None, [f"task={task}", "watchdog.mode=off"], "aggressive")
    assert load_run_config(write(tmp_path, dump_config(config, tmp_path))) == config


def test_paths_start_at_the_file_and_are_dumped_relative(tmp_path):
    (tmp_path / "reward.py").touch()
    config = load_run_config(write(tmp_path, "reward.function: reward.py:score"))
    assert config.reward.function == f"{tmp_path}/reward.py:score"
    text = dump_config(config, tmp_path / "out")
    assert "../reward.py:score" in text
    assert str(tmp_path) not in text
    assert load_run_config(write(tmp_path / "out", text)) == config


def test_a_dry_run_is_a_config_that_ends_with_what_is_not_the_default(tmp_path):
    config = load_run_config({"steps": 3, "seed": 0, "data.system_prompt": "Be\nbrief. " * 30})
    text = dry_run_text(config)
    assert re.findall(r"(?m)^#   (\S+):", text) == ["steps", "data.system_prompt"]
    assert load_run_config(write(tmp_path, text)) == config


def test_differences_name_each_changed_key():
    config = load_run_config(None, ["steps=3"])
    changed = with_values(config, {"steps": 4})
    assert differences(flatten(config), flatten(changed)) == ["steps: 3 -> 4"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("actor.rl", "actor.lr"),
        ("actor_lr", "actor.lr"),
        ("kl.coeff", "kl.coef"),
        ("data.batchSize", "data.batch_size"),
        ("rollout.tempreature", "rollout.temperature"),
        ("rollout.max_tokens", "rollout.max_response_tokens"),
        ("temperature", "rollout.temperature"),
        ("learning_rate", "actor.lr"),
        ("actor.learning_rate", "actor.lr"),
        ("num_generations", "rollout.n"),
        ("beta", "kl.coef"),
        ("watchdog.mod", "watchdog.mode"),
        ("actor.max_lr_ratio", None),
        ("rollout.min_p", None),
        ("eval.batch_size", None),
        ("reward.path", None),
        ("actor.dropout", None),
        ("output_dir", None),
        ("model.quantization", None),
    ],
)
def test_a_suggestion_is_near_in_meaning_or_absent(typed, meant):
    with pytest.raises(InputError) as error:
        load_run_config({typed: 1})
    assert re.findall(r"did you mean `(.*?)`", str(error.value)) == [meant] * bool(meant)


def test_a_mapping_from_python_reads_as_a_file_does(tmp_path):
    settings = {"actor": {"lr": numpy.float32(0.5)}, "data.train": tmp_path, "kl_coef": 0.1}
    config = load_run_config(settings | {"reward.function": lambda solution_str, **_: 1.0})
    assert (config.actor.lr, config.data.train, config.kl.coef) == (0.5, str(tmp_path), 0.1)
    assert load_run_config(write(tmp_path / "out", dump_config(config, tmp_path / "out"))) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "steps: 3\nactor:\n  lrr: 1",
            r"run.yaml:3: `actor.lrr` is unknown; did you mean `actor.lr`",
        ),
        ("lr: 1", "did you mean `actor.lr` or `critic.lr`"),
        ("actor.lr: -1", r"run.yaml:1: `actor.lr` is -1: it should be greater than 0"),
        ("kl_coef: fast", "`kl_coef` is fast"),
        ("actor.lr: true", "not a switch"),
        ("actor.lr: nan", "finite"),
        ("model.path: ???", "fill in"),
        ("reward.function_kwargs.api_key: <hidden>", "put the real one back"),
        ("notify.webhook: [http://127.0.0.1/s3cret]", r"is \[<hidden>\]"),
        ("command: [train]\nkl.controller: hold", "only our own trainer"),
        ("task: sentimant", "choose one of"),
        ("actor: 3", "group of settings"),
        ("actor.lr: 1\nactor: {lr: 2}", "already set"),
        ("data.batch_size: 4\nactor.mini_batch_size: 8", "larger than `data.batch_size`"),
    ],
)
def test_errors_name_the_place_and_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_run_config(write(tmp_path, text))
