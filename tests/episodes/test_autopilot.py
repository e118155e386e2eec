"""Whole runs of the `calculator` task, sound and troubled."""

import json

from autotune.config.loading import load_run_config
from autotune.outside.doctor.doctor import diagnose
from autotune.outside.doctor.words import headline
from tests.episodes.support import learner_for, named
from tests.pilot.support import fly
from trainer.inputs.probe import probe
from trainer.inputs.setup import model_folder
from trainer.tasks.calculator import examples

SMALL = {"task": "calculator", "steps": 16, "data.batch_size": 8, "eval.prompts": 64}
SMALL |= {"tracking": [], "checkpoint.save_model": False}


def warned(folder):
    return {one.rule: one for one in folder.read_incidents() if one.severity != "note"}


def test_the_model_learns_to_use_its_tool(tmp_path):
    config = load_run_config(None, SMALL)
    assert "tool calls" in "\n".join(probe(config).lines)
    folder = fly(config, tmp_path)
    result, last = folder.read_result(), folder.read_metrics()[-1]
    assert result.healthy and result.initial_test_score < 0.35 and result.test_score > 0.7
    assert last.tool_calls > 0.8 and last.response_tokens < 17
    assert not {"invalid_reward", "reward_changed", "degenerate_text"} & warned(folder).keys()
    best = [one for one in folder.read_rollouts() if one.pick == "best"][-1]
    assert [one["role"] for one in best.messages] == ["user", "assistant", "tool", "assistant"]
    assert best.messages[1]["tool_calls"][0]["function"]["name"] == "calculate"


def test_a_tool_that_starts_failing_pauses_learning_and_costs_no_model(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTAGE", str(outage := tmp_path / "outage"))
    values = {"rollout.tools": named("calculate"), "steps": 26, "eval.every_steps": 4}

    def before_step(step):
        outage.touch() if 13 <= step < 19 else outage.unlink(missing_ok=True)

    folder = fly(load_run_config(None, SMALL | values), tmp_path / "run", before_step=before_step)
    found = warned(folder)
    assert found["invalid_reward"].step == 13 and "worked before" in found["invalid_reward"].message
    assert found["tool_errors_rising"].onset_step == 13
    during = [one for one in folder.read_incidents() if 13 <= one.step <= 19]
    assert "rollback" not in [one.action for one in during]
    assert [one.update_kl for one in folder.read_metrics()[13:19]] == [0] * 6
    assert folder.read_result().test_score > 0.7


def test_a_model_that_gives_up_its_tool_is_told_so(tmp_path):
    values = {"reward.function": named("hurried")[0], "steps": 30, "actor.lr": 5e-5}
    folder = fly(load_run_config(None, SMALL | values), tmp_path)
    found = warned(folder)
    assert "the number of tool calls fell" in found["tool_calls_falling"].message.lower()
    assert not {"invalid_reward", "tool_errors_rising"} & found.keys()
    assert "tool calls fell" in headline(diagnose(tmp_path))


def test_a_demonstration_may_be_a_conversation_whose_calls_are_made_afresh(tmp_path):
    def row(example):
        function = {"name": "calculate", "arguments": {"expression": example.plain}}
        shown = [{"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}]
        shown += [{"role": "tool", "content": "stale"}]
        shown += [{"role": "assistant", "content": example.ground_truth}]
        return {"prompt": example.plain, "answer": example.ground_truth, "shown": json.dumps(shown)}

    model = str(model_folder(load_run_config(None, SMALL)))
    values = SMALL | {"data.demonstration_column": "shown", "rollout.n": 2, "actor.lr": 1e-3}
    learner = learner_for(model, tmp_path, values, list(map(row, examples().train[:400])))
    first = learner.collect()
    lesson = next(iter(first.lessons.values()))
    assert [one.content for one in lesson.messages[1:]] == [lesson.prompt.ground_truth] * 2
    steps = [learner.update(first), *(learner.update(learner.collect()) for _ in range(9))]
    assert steps[0].taught > 0.4 > steps[-1].taught and steps[-1].tool_calls > 0.6
