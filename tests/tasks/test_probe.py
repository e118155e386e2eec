import math

import pytest

from autotune.config.loading import load_run_config
from tests.data.support import write_jsonl
from trainer.errors import InputError
from trainer.inputs.probe import probe


def run(*overrides):
    return probe(load_run_config(None, ["task=arithmetic", *overrides]))


def returning(tmp_path, expression):
    path = tmp_path / "r.py"
    path.write_text(f"def compute_score(solution_str, ground_truth):\n    return {expression}")
    return f"reward.function={path}"


def test_a_sound_task():
    found = run()
    assert found.rewards == (0, 1)
    assert found.truncated < 0.1
    assert found.no_signal_groups < 0.9
    # Rewards of 0 and 1 near a quarter have a spread of about 0.43.
    assert found.detectable_gain == pytest.approx(2.8 * 0.43 * math.sqrt(2 / 256), rel=0.25)
    text = "\n".join(found.lines)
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
    assert run(rare).rewards == (0, 1)


def test_replay_may_start_from_a_model_that_never_scores(tmp_path):
    rows = [
        {"prompt": f"{n}=", "answer": "yes", "chosen": "yes", "rejected": "no"} for n in range(20)
    ]
    data = f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', rows)}"
    assert run(data, "rollout.engine=replay").rewards == (0, 0)
    with pytest.raises(InputError, match="no answer is right"):
        run(data)


def test_failures_are_shown_with_their_sample(tmp_path):
    with pytest.raises(InputError, match=r"none of .* KeyError.* arithmetic prompt \d+ \(prompt"):
        run(returning(tmp_path, "{}['x']"))
    some = run(returning(tmp_path, "len(solution_str) / (solution_str != ground_truth)"))
    assert "could not be scored. The first: the reward function raised ZeroDiv" in some.lines[-1]


def test_cautions(tmp_path):
    assert "makes all of these rewards equal" in run("reward.clip=[1, 2]").lines[-1]
    by_prompt = run(returning(tmp_path, "int(ground_truth)"), "algorithm=grpo")
    assert "GRPO learns nothing" in by_prompt.lines[-1]
