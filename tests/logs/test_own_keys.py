"""People's own names for their metrics, and lines that are not quite JSON."""

import json
import math

import pytest

from autotune.outside.logs.key_table import meaning
from trainer.errors import InputError


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("key", "signal"),
    [
        ("grpo_step", "step"),
        ("outerIter", "step"),
        ("avg_response_token_length", "response_tokens"),
        ("policy/mean_completion_len", "response_tokens"),
        ("num_turns/mean", "turns"),
        ("agent/tool_calls_per_episode", "tool_calls"),
        ("reference_kl", "kl"),
        ("warmup_steps", None),
        ("best_step", None),
        ("wall_step", None),
        ("decay_step", None),
        ("max_response_length", None),
        ("response_length_std", None),
        ("relative_response_length", None),
        ("val-aux/num_turns/mean", None),
        ("timing_s/agent_loop/tool_calls/mean", None),
        ("sequence_entropy", None),
    ],
)
def test_a_key_is_matched_by_its_words(key, signal):
    assert (meaning(key) or [None])[0] == signal


def test_the_outer_counter_is_the_step_and_the_match_is_shown(read):
    rows = [{"optimizer_step": 4 * n, "grpo_step": n, "reward": n / 20} for n in range(1, 13)]
    diagnosis = read(jsonl(rows))
    assert diagnosis.last_step == 12
    assert ("step", "grpo_step") in [(use.signal, use.key) for use in diagnosis.keys]


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [({"type": "rollout"}, {"type": "eval"}), ({"is_eval": False}, {"is_eval": True})],
)
def test_rows_marked_as_evaluation_are_validation(read, training, evaluation):
    rows = []
    for step in range(1, 10):
        rows += [{"step": step, "reward": 0.9, **evaluation}] * (step % 3 == 0)
        rows.append({"step": step, "reward": step / 20, **training})
    read(jsonl(rows))
    assert [r.reward for r in read.records if r.reward] == [n / 20 for n in range(1, 10)]
    assert [(r.step, r.score) for r in read.records if r.score] == [(3, 0.9), (6, 0.9), (9, 0.9)]


@pytest.mark.parametrize("word", ["nan", "-nan", "inf", "-inf"])
def test_a_bare_nan_is_read(read, word):
    lines = (f'{{"step": {n}, "reward": 0.5, "loss": {word if n > 6 else 1}}}\n' for n in range(9))
    diagnosis = read("".join(lines))
    assert (diagnosis.verdict, diagnosis.records) == ("collapsed", 9)
    assert not math.isfinite(read.records[-1].policy_loss)


def test_a_log_whose_end_cannot_be_read_is_not_called_healthy(read):
    text = jsonl({"step": n, "reward": n / 50} for n in range(1, 41))
    with pytest.raises(InputError, match="not valid JSON: 3, from line 41"):
        read(text + '{"step": 41, "reward": 0, "loss": <tensor>}\n' * 3)
