import math
import subprocess
import sys

import psutil
import pytest

from tests.data.support import example
from trainer.errors import InputError
from trainer.rewards.function import FunctionScorer
from trainer.rewards.reward import Part, Reward

FILE = """\
import asyncio, os, re, sys
from neighbour import BONUS

def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
    return {"score": scale * (solution_str == ground_truth) + extra_info["level"] + BONUS}

def obeys(solution_str):
    return eval(solution_str)

async def awaits(solution_str, **rest):
    return await eval(solution_str)

met = asyncio.Barrier(3)
"""


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "reward.py").write_text(FILE)
    (tmp_path / "neighbour.py").write_text("BONUS = 0.5")

    def build(name, timeout_s=30, **kwargs):
        scorer = FunctionScorer(f"{tmp_path}/reward.py{name}", "reward.function", kwargs, timeout_s)
        return Reward((Part("it", scorer),))

    return build


def score(reward, responses):
    scores = reward.score([example(f"q{row}") for row in range(len(responses))], responses)
    values = [None if math.isnan(value) else value for value in scores.values]
    return values, {failure.row: str(failure) for failure in scores.failures}


def test_verls_signature_with_its_default_name_and_keywords(reward):
    prompt = example("q", "yes", extra_info={"level": 10})
    assert reward("", scale=2).score([prompt] * 2, ["yes", "no"]).values == (12.5, 10.5)


def test_each_failure_names_its_sample_and_spares_the_others(reward):
    responses = [
        "1/0",
        "1",
        "float('nan')",
        "'1'",
        "None",
        "sys.exit(3)",
        "os._exit(7)",
        "True",
        "1e39",
    ]
    values, failures = score(reward(":obeys"), responses)
    assert values == [None, 1, None, None, None, None, None, 1, None]
    assert failures[0] == (
        "it raised ZeroDivisionError('division by zero') at line 8 "
        "on <q0> (prompt 'q0', response '1/0')"
    )
    causes = {
        2: "returned nan",
        3: "returned '1'",
        4: "returned None",
        5: "SystemExit",
        6: "exit code 7",
    }
    assert all(cause in failures[row] for row, cause in causes.items())


def test_a_call_that_hangs_in_c_is_ended(reward):
    function = reward(":obeys", timeout_s=1)
    values, failures = score(function, ["1", "re.match('(a+)+$', 'a' * 99 + 'b')", "3"])
    assert values == [1, None, 3]
    assert "reward.timeout_s=1" in failures[1]


def test_a_function_that_always_dies_is_given_up_on_for_one_batch(reward):
    function = reward(":obeys")
    _, failures = score(function, ["os._exit(1)"] * 50)
    assert sum("was not called" in failure for failure in failures.values()) == 48
    assert score(function, ["4"]) == ([4], {})


def test_async_calls_run_together_and_time_out_alone(reward):
    values, failures = score(
        reward(":awaits", timeout_s=1), [*["met.wait()"] * 3, "asyncio.sleep(99)"]
    )
    assert sorted(values[:3]) == [0, 1, 2]
    assert list(failures) == [3]
    assert "hung" in failures[3]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): ...", "has no function `score`; it defines other"),
        ("\nimport nowhere", "ModuleNotFoundError.* at line 2"),
        ("def score(:", "SyntaxError"),
        ("def score(completions): ...", "cannot be called with the keywords"),
    ],
)
def test_an_unusable_file_is_refused_at_once(tmp_path, source, message):
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(InputError, match=message):
        FunctionScorer(f"{tmp_path}/r.py:score", "reward.function", {}, 1)


def test_a_busy_function_does_not_outlive_a_killed_trainer(tmp_path):
    busy = "import os\ndef compute_score(solution_str):\n print(os.getpid())\n while True: pass"
    (tmp_path / "r.py").write_text(busy)
    script = (
        "from trainer.rewards.function import FunctionScorer as F\n"
        "from trainer.data.examples import Example\n"
        f"F({str(tmp_path / 'r.py')!r}, '', {{}}, 99)([Example(messages=(), origin='')], [''])"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as trainer:
        function = psutil.Process(int(trainer.stdout.readline()))
        trainer.kill()
        try:
            # The function shares this pipe, so its end is the end of the function.
            trainer.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            function.kill()
            pytest.fail("the reward function is still running")
