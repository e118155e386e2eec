"""`train --from`."""

from contextlib import closing
from dataclasses import replace

import pytest
from safetensors.torch import load_file

import autotune
from autotune.config.loading import load_run_config
from autotune.drivers.opening import open_run
from autotune.exporting import export
from autotune.store.run_folder import RunFolder

SMALL = ["task=arithmetic", "data.batch_size=8", "rollout.n=4", "eval.prompts=64", "tracking=[]"]
SMALL += ["eval.every_steps=10", "actor.lr=1e-2", "kl.controller=adaptive"]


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
    assert both.model_dump(exclude={"seconds"}) == whole.model_dump(exclude={"seconds"})
    assert metrics(tmp_path / "rest") == metrics(tmp_path / "whole")
    assert same_model(tmp_path / "rest/model", tmp_path / "whole/model")
    assert "with its optimizer's state" in said(tmp_path / "rest") and metrics(first) == before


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
