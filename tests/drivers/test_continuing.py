"""`train --from`, and the settings that a run hands on."""

import json
import re
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from safetensors.torch import load_file

import autotune
from autotune.config.loading import flatten, load_run_config
from autotune.config.presets import PRESETS
from autotune.config.yaml_files import parse_yaml
from autotune.run.loop import TrainingLoop
from autotune.store.checkpoints import Checkpoints
from autotune.store.run_folder import RunFolder
from autotune.verbs import steer
from autotune.verbs.exporting import export
from autotune.verbs.opening import open_run
from tests.compat.surface import cli
from tests.drivers.support import CutOff
from tests.models.test_export import nudge
from trainer.inputs.setup import model_folder, prepare

SMALL = ["task=arithmetic", "data.batch_size=8", "rollout.n=4", "eval.prompts=64", "tracking=[]"]
SMALL += ["eval.every_steps=10", "actor.lr=1e-2", "kl.controller=adaptive"]
SMALL += ["watchdog.guard.target_kl=0.005"]  # Unset, it depends on the length of the run.


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    autotune.train(None, [*SMALL, "steps=20"], out=out)
    return out


def metrics(path):
    return [repr(replace(one, step_seconds=None)) for one in RunFolder(path).read_metrics()]


def said(path):
    return next(one.message for one in RunFolder(path).read_incidents() if one.rule == "continued")


def same_model(first, second):
    one, other = (load_file(path / "model.safetensors") for path in (first, second))
    return all(tensor.equal(other[name]) for name, tensor in one.items())


def test_twenty_steps_and_twenty_more_equal_forty(first, tmp_path):
    before = metrics(first)
    whole = autotune.train(None, [*SMALL, "steps=40"], out=tmp_path / "whole")
    for _ in range(2):  # The second time, it has finished.
        both = autotune.train(None, ["steps=40"], out=tmp_path / "rest", start_from=first)
    own = {"seconds", "path"}
    assert both.model_dump(exclude=own) == whole.model_dump(exclude=own)
    assert metrics(tmp_path / "rest") == metrics(tmp_path / "whole")
    assert same_model(tmp_path / "rest/model", tmp_path / "whole/model")
    assert "with its optimizer's state" in said(tmp_path / "rest") and metrics(first) == before


def test_a_finished_run_keeps_only_the_snapshots_of_its_start_and_its_best(first):
    best = RunFolder(first).checkpoints.read().best.step
    kept = {path.name for path in first.glob("checkpoint/snapshot-*")}
    assert best and kept == {"snapshot-0", f"snapshot-{best}"}


def test_the_terminal_tells_and_counts_only_the_new_runs_steps(first, tmp_path):
    printed = cli("train", "--from", first, "steps=22", "--out", tmp_path)
    assert printed.lower().count("went on from step 20") == 1
    assert min(map(int, re.findall(r"(?m)^step (\d+): ", printed))) == 20
    assert re.search(r"Cost +2 steps in .*, after the earlier run's 20", printed)
    took = RunFolder(tmp_path).read_origin().seconds
    assert took == RunFolder(first).checkpoints.read().seconds


def test_a_changed_knob_takes_effect_at_once(first, tmp_path):
    autotune.train(None, ["steps=21", "actor.lr=1e-5"], out=tmp_path, start_from=first)
    assert RunFolder(tmp_path).read_metrics()[21].lr == 1e-5


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [("model", [], "optimizer, any critic"), ("", ["eval.prompts=32"], "curves start afresh")],
)
def test_it_says_what_was_not_kept_and_keeps_the_reference(first, tmp_path, part, changes, words):
    result = autotune.train(None, ["steps=22", *changes], out=tmp_path, start_from=first / part)
    last, records = RunFolder(first).read_metrics()[-1], RunFolder(tmp_path).read_metrics()
    assert [one.step for one in records] == [0, 20, 21, 22] and words in said(tmp_path)
    assert records[2].kl > last.kl / 4 and records[2].lr < 5e-3
    assert result.healthy and result.score > result.initial_score


@pytest.mark.parametrize(
    ("changes", "words"),
    [([], "give steps=40"), (["steps=30", "model.lora_rank=4"], "keeps the reference")],
)
def test_what_cannot_go_on_is_refused_before_anything_is_written(first, tmp_path, changes, words):
    with pytest.raises(autotune.InputError, match=words):
        autotune.train(None, changes, out=tmp_path / "new", start_from=first)
    assert not (tmp_path / "new").exists()


def test_an_interrupted_runs_model_is_exported_from_its_checkpoint(first, tmp_path):
    config = load_run_config(None, [*SMALL, "steps=40"])
    with closing(open_run(config, RunFolder(tmp_path / "run"))) as run:
        for _ in range(20):
            run.advance()
        run.checkpoint()
    _, notes = export(tmp_path / "run", "model", tmp_path / "model")
    assert same_model(tmp_path / "model", first / "model") and "step 20" in " ".join(notes)


TINY = ["task=arithmetic", "algorithm=grpo", "data.batch_size=4", "rollout.n=4", "tracking=[]"]
TINY += ["actor.mini_batch_size=null", "eval.prompts=8", "actor.lr=1e-4", "steps=2"]


def tiny_run(out, *settings):
    autotune.train(None, [*TINY, *settings], out=out)
    return out


def go_on(origin, out, *settings, **options):
    autotune.train(None, settings, out=out, start_from=origin, **options)
    return RunFolder(out).read_metrics()[-1]


@pytest.fixture(scope="module")
def scheduled(tmp_path_factory):
    changes = '["1:actor.lr=1e-6", "1:kl.coef=0.5", "2:actor.lr=1e-7"]'
    return tiny_run(
        tmp_path_factory.mktemp("scheduled"), f"changes={changes}", "kl.controller=fixed"
    )


@pytest.mark.parametrize("part", ["", "model"])
def test_an_override_wins_though_it_is_the_value_that_the_origin_began_with(
    scheduled, tmp_path, part
):
    last = go_on(scheduled / part, tmp_path, "steps=3", "actor.lr=1e-4")
    assert (last.lr, last.kl_coef) == (1e-4, 0.5)


def test_a_preset_takes_effect_on_a_saved_config_and_with_from(scheduled, tmp_path):
    saved = scheduled / "config.yaml"
    for name, preset in PRESETS.items():
        assert preset.items() <= flatten(load_run_config(saved, preset=name)).items()
    assert load_run_config(saved, ["kl.coef=0.3"], "balanced").kl.coef == 0.3
    assert load_run_config({"kl.coef": 0.3}, preset="balanced").kl.coef == 0.3
    last = go_on(scheduled, tmp_path, "steps=3", preset="conservative")
    assert last.kl_coef == PRESETS["conservative"]["kl.coef"]


def test_a_new_critic_starts_beside_the_model(scheduled, tmp_path):
    last = go_on(scheduled, tmp_path, "steps=3", "algorithm=ppo", "critic.warmup_steps=0")
    assert last.value_loss is not None and "from its model alone" in said(tmp_path)


def cut_off(monkeypatch, owner, method):
    def fail(*_, **__):
        monkeypatch.undo()
        raise CutOff

    monkeypatch.setattr(owner, method, fail)
    return pytest.raises(CutOff)


def test_the_same_command_resumes_without_its_origin_and_no_other_does(
    scheduled, tmp_path, monkeypatch
):
    origin, out = shutil.copytree(scheduled, tmp_path / "a"), tmp_path / "b"
    asked = "steps=3", "actor.lr=2e-5"
    with cut_off(monkeypatch, TrainingLoop, "advance"):
        go_on(origin, out, *asked)
    moved = origin.rename(tmp_path / "archive")
    with pytest.raises(autotune.InputError, match=r"also given `actor\.lr`"):
        go_on(origin, out, "steps=3")
    with pytest.raises(autotune.InputError, match="other settings"):
        go_on(origin, out, "steps=3", "actor.lr=3e-5")
    last = go_on(origin, out, *asked)
    assert (last.step, last.lr) == (3, 2e-5) and go_on(moved, out, *asked) == last
    for other in (tiny_run(origin), out):
        with pytest.raises(autotune.InputError, match="is not that one"):
            go_on(other, out, *asked)


@pytest.mark.parametrize(
    ("owner", "method"), [(RunFolder, "append_samples"), (Checkpoints, "replace_state")]
)
def test_a_kill_while_copying_loses_nothing(scheduled, tmp_path, monkeypatch, owner, method):
    with cut_off(monkeypatch, owner, method):
        go_on(scheduled, tmp_path, "steps=3")
    with pytest.raises(autotune.InputError, match="start it again with its --from"):
        autotune.train(tmp_path / "config.yaml", out=tmp_path)
    go_on(scheduled, tmp_path, "steps=3")
    assert metrics(tmp_path)[:-1] == metrics(scheduled)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_starting_model_may_move_but_not_change(tmp_path, rank):
    base = shutil.copytree(model_folder(load_run_config(None, TINY)), tmp_path / "base")
    origin = tiny_run(tmp_path / "a", f"model.path={base}", f"model.lora_rank={rank}")
    moved = shutil.copytree(base, tmp_path / "moved")
    nudge(base)
    for part in ("", "model"):
        with pytest.raises(autotune.InputError, match="not the model that the run started from"):
            go_on(origin / part, tmp_path / "b", "steps=3")
    assert not (tmp_path / "b").exists()
    assert go_on(origin, tmp_path / "b", "steps=3", f"model.path={moved}").step == 3


def write_sums(path, numbers):
    rows = (json.dumps({"prompt": f"{n}+11=", "answer": str(n + 11)}) for n in numbers)
    path.write_text("\n".join(rows))
    return f"data.train={path}"


def prompts(run):
    """Its training prompts, and its held-out ones."""
    setup = prepare(load_run_config(run / "config.yaml"))
    return {one.plain for one in setup.train}, {one.plain for one in (*setup.val, *setup.test)}


@pytest.mark.parametrize("way", ["checkpoint", "model", "unrecorded", "model.path", "in place"])
def test_held_out_prompts_stay_held_out_on_other_data(tmp_path, way):
    data = write_sums(tmp_path / "sums.jsonl", range(10, 70))
    settings = data, "eval.prompts=4", "data.batch_size=26"
    old, new = tiny_run(tmp_path / "a", *settings), tmp_path / "b"
    trained, held = prompts(old)
    other = write_sums(tmp_path / "other.jsonl", range(30, 80)), "eval.prompts=6"
    if way == "model.path":
        tiny_run(new, *other, f"model.path={old / 'model'}")
    elif way == "in place":
        (old / "result.json").unlink()
        write_sums(tmp_path / "sums.jsonl", range(30, 80))
        new = tiny_run(old, *settings, "accept_changes=new_scores")
    else:
        for name in (".prompts.npz", ".autotune") if way == "unrecorded" else ():
            (old / "model" / name).unlink()
        go_on(old / ("checkpoint" if way == "checkpoint" else "model"), new, "steps=3", *other)
    now_trained, now_held = prompts(new)
    assert len(now_held) >= 8 and not now_held & trained and not now_trained & held


def test_what_set_changed_is_exported_and_repeated(tmp_path):
    config, folder = load_run_config(None, [*TINY, "steps=4"]), RunFolder(tmp_path / "run")
    asked = ["actor.lr=3e-5", "kl.coef=0.25", "kl.controller=fixed", "reward.clip=[0,0.5]"]

    def exported(target):
        return export(folder.path, target, None)[0]

    with closing(open_run(config, folder)) as run:
        run.advance()
        steer.set_knobs(folder.path, None, asked)
        run.advance()
        run.checkpoint()
        paused = parse_yaml(exported("trl"), "")
        assert (paused["learning_rate"], paused["beta"]) == (3e-5, 0.25)
        while run.advance():
            pass
        run.finish()
    assert parse_yaml(exported("trl"), "") == paused
    (tmp_path / "again.yaml").write_text(exported("autotune"))
    autotune.train(tmp_path / "again.yaml", out=tmp_path / "again")
    assert metrics(tmp_path / "again") == metrics(folder.path)
    assert same_model(tmp_path / "again/model", folder.model_path)


def test_another_trainer_gets_the_values_that_changes_had_come_to(scheduled):
    settings = parse_yaml(export(scheduled, "trl", None)[0], "")
    assert (settings["learning_rate"], settings["beta"]) == (1e-6, 0.5)
