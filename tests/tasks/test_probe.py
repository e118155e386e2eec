import math
import re

import pytest

from autotune.config.loading import load_run_config
from tests.data.support import write_jsonl
from trainer.errors import InputError
from trainer.inputs.probe import probe
from trainer.inputs.setup import Setup


def run(*overrides):
    return probe(load_run_config(None, ["task=arithmetic", *overrides]))


def returning(tmp_path, expression):
    path = tmp_path / "r.py"
    path.write_text(f"def compute_score(solution_str, ground_truth):\n    return {expression}")
    return f"reward.function={path}"


def test_a_sound_task():
    found = run()
    assert found.rewards == (0, 1)
    text = "\n".join(found.lines)
    assert "cut off" not in text and "same reward" not in text
    # Rewards of 0 and 1 near a quarter have a spread of about 0.43.
    gain = float(re.search(r"a gain under about (\S+)", text)[1])
    assert gain == pytest.approx(2.8 * 0.43 * math.sqrt(2 / 256), rel=0.25)
    assert all(
        part in text for part in ("256 validation", "The model reads '", "exact grader reads")
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["rollout.max_response_tokens=1"], "raise rollout.max_response_tokens"),
        (["reward.grader=gsm8k"], "looks for `####`"),
        (["reward.weights.grader=0"], "every weight"),
    ],
)
def test_a_constant_reward_stops_with_its_cause(overrides, cause):
    with pytest.raises(InputError, match=cause):
        run(*overrides)


def test_the_user_may_insist(tmp_path):
    constant = returning(tmp_path, "0.5")
    with pytest.raises(InputError, match=r"(?s)score 0.5.*ignores the response.*allow_constant"):
        run(constant)
    assert "is constant" in run(constant, "reward.allow_constant=true").lines[-1]


def test_a_rare_reward_is_not_taken_for_a_constant_one(tmp_path):
    rare = returning(tmp_path, "next(calls) == 200\nimport itertools\ncalls = itertools.count()")
    found = run(rare, "rollout.max_response_tokens=2")
    assert found.rewards == (0, 1)
    text = "\n".join(found.lines)
    assert "cut off at rollout.max_response_tokens=2" in text and "the same reward" in text


def test_replay_may_start_from_a_model_that_never_scores(tmp_path):
    rows = [
        {"prompt": f"{n}=", "answer": "yes", "chosen": "yes", "rejected": "no"} for n in range(20)
    ]
    data = f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', rows)}"
    assert run(data, "rollout.engine=replay").rewards == (0, 0)


def unknown_answers(tmp_path, answer="yes"):
    rows = [{"prompt": f"{n}+11=", "answer": answer} for n in range(10, 30)]
    return f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}"


def test_a_right_answer_that_the_model_never_gives_is_no_reason_to_refuse(tmp_path):
    data = unknown_answers(tmp_path)
    assert "A right answer would score 1" in run(data).lines[-2]
    for broken in ("rollout.max_response_tokens=2", returning(tmp_path, "solution_str is None")):
        with pytest.raises(InputError, match="is constant"):
            run(data, broken)


def test_a_right_answer_is_also_tried_in_the_models_own_format(tmp_path, monkeypatch):
    decode = Setup.decode
    monkeypatch.setattr(
        Setup, "decode", lambda *given: [re.sub(r"^\d+$", r"<\g<0>>", t) for t in decode(*given)]
    )
    tagged = returning(tmp_path, "solution_str == f'<{ground_truth}>'")
    found = run(unknown_answers(tmp_path), tagged, "rollout.max_response_tokens=5")
    assert "A right answer would score 1" in found.lines[-1]


@pytest.mark.parametrize("reply", ["solution_str[6:]", "solution_str[6] + solution_str[7:]"])
def test_a_function_that_expects_the_prompt_is_given_its_setting(tmp_path, reply):
    function = returning(tmp_path, f"{reply} == ground_truth")
    with pytest.raises(InputError, match=r"set reward\.with_prompt=true"):
        run(function)
    assert run(function, "reward.with_prompt=true").rewards == (0, 1)


def test_none_for_a_wrong_answer_is_reported_as_none(tmp_path):
    with pytest.raises(InputError, match=r"could not be scored.* returned None") as refusal:
        run(returning(tmp_path, "1 if solution_str == ground_truth else None"))
    assert "is constant" not in str(refusal.value)


def test_components_that_never_vary_are_named(tmp_path):
    (tmp_path / "r.py").write_text(
        "def tags(solution_str): return dict(score=0, chars=len(solution_str), fixed=2)\n"
        "def code(completions): return [None] * len(completions)"
    )
    functions = f"reward.function=[{tmp_path}/r.py:tags, {tmp_path}/r.py:code]"
    text = "\n".join(run("reward.grader=exact", functions).lines)
    named = dict(re.findall(r"reward/(\w+) never varies: it is (\w+)", text))
    assert named.items() >= {"tags": "0", "code": "None", "fixed": "2"}.items()
    assert "grader" not in named


def test_failures_are_shown_with_their_sample(tmp_path):
    with pytest.raises(InputError, match=r"none of .* KeyError.* arithmetic prompt \d+ \(prompt"):
        run(returning(tmp_path, "{}['x']"))
    some = run(returning(tmp_path, "len(solution_str) / (solution_str != ground_truth)"))
    assert "could not be scored. The first: the reward function raised ZeroDiv" in some.lines[-1]


def test_cautions(tmp_path):
    assert "makes all of these rewards equal" in run("reward.clip=[1, 2]").lines[-1]
    by_prompt = run(returning(tmp_path, "int(ground_truth)"), "algorithm=grpo")
    assert "GRPO learns nothing" in by_prompt.lines[-1]
