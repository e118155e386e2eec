import math

import pytest

from tests.data.support import example, read
from trainer.rewards.graders import Grader
from trainer.rewards.reward import Part, Reward

CASES = [
    ("exact", " 72\n", "72", 1),
    ("exact", "72", 72.0, 1),
    *(("exact", right, "72.0", 1) for right in ("72", "72.0")),
    ("exact", "b", ["a", "b"], 1),
    ("exact", "72.", "72", 0),
    ("gsm8k", "#### 5 no, #### 1,072", "1072", 1),
    ("gsm8k", "#### -3", "So.\n#### -3", 1),
    *(("gsm8k", wrong, "72", 0) for wrong in ("#### 72.", "#### 72.0", "#### $72", "####72", "72")),
    ("gsm8k", "#### 72" + " and" * 80, "72", 0),
    *(
        ("gsm8k_flexible", right, "1072", 1)
        for right in ("It is $1,072.", "1072.00 eggs", "9-1072")
    ),
    ("gsm8k_flexible", "a loss of -$5", "-5", 1),
    ("gsm8k_flexible", "72, or 73", "72", 0),
    ("gsm8k_flexible", "no idea", "72", 0),
    ("math", r"\boxed{1} or \boxed{\frac{1}{2}}", "0.5", 1),
    ("math", r"\boxed{\{1, 2\}}", r"\{2,1\}", 1),
    ("math", r"\boxed{2x+2}", r"so $\boxed{2(x+1)}$", 1),
    ("math_strict", r"\boxed{\dfrac12}", "0.5", 1),
    ("math_strict", r"\boxed{x = 5 \text{ cm}}", "5", 1),
    ("math_strict", r"\boxed{2x+2}", "2(x+1)", 0),
    ("math", r"\boxed{3}", "0.5", 0),
    ("math", r"0.5, or \boxed{0.5", "0.5", 0),
]


@pytest.mark.parametrize(("grader", "response", "truth", "score"), CASES)
def test_graders(grader, response, truth, score):
    assert Grader(grader)([example("q", truth)], [response]) == [score]


def test_the_flexible_grader_agrees_with_the_publishers_marks(shared):
    questions = read(shared / "gsm8k" / "model_solutions.jsonl").train
    marked = [(question, stored) for question in questions for stored in question.stored]
    ours = Grader("gsm8k_flexible")([q for q, _ in marked], [stored.text for _, stored in marked])
    agreed = sum(score == stored.score for score, (_, stored) in zip(ours, marked, strict=True))
    print(f"{agreed} of {len(marked)} agree")
    assert len(marked) == 5276
    assert agreed / len(marked) >= 0.99


def test_a_weighted_sum_fails_where_any_part_does():
    reward = Reward((Part("a", Grader("exact"), 2), Part("b", Grader("gsm8k_flexible"), -0.5)))
    scores = reward.score(
        [example("q", "7"), example("q", "7"), example("blank")], ["7", "so 7", "7"]
    )
    assert scores.values[:2] == (1.5, -0.5)
    assert math.isnan(scores.values[2])
    assert list(scores.failures.values()) == [
        "a has no ground truth on <blank> (prompt 'blank', response '7')"
    ]


@pytest.mark.parametrize(
    ("response", "score"),
    [("So.\nAnswer: $1,034$", 1), (r"It is \boxed{1034}", 1), ("Answer: 3\n\\boxed{1034}", -1)],
)
def test_dapo_scores_plus_or_minus_one(response, score):
    (found,) = Grader("dapo")([example("q", "1034")], [response])
    assert (found.score, found.extras) == (score, {"acc": score > 0})
