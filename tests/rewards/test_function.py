import math
import subprocess
import sys

import psutil
import pytest

from autotune.config.loading import load_run_config
from tests.data.support import example, read
from trainer.data.examples import Prompt
from trainer.errors import InputError
from trainer.rewards.function import FunctionScorer, check_functions
from trainer.rewards.pool import FunctionPool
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
    return values, scores.failures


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
        ("class score:\n def __init__(self, size): ...", "'size'.*make an instance"),
        ("def score(text): ...", "cannot be called with the keywords"),
    ],
)
def test_an_unusable_file_is_refused_at_once(tmp_path, source, message):
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(InputError, match=message):
        FunctionScorer(f"{tmp_path}/r.py:score", "reward.function", {}, 1)


def test_a_function_stuck_in_c_does_not_outlive_a_killed_trainer(tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, re, subprocess\n"
        "def compute_score(solution_str):\n"
        "    subprocess.Popen(['sh', '-c', f'echo {os.getpid()}; sleep 99'])\n"
        "    re.match('(a+)+$', 'a' * 99 + 'b')"
    )
    script = (
        "from trainer.rewards.function import FunctionScorer as F\n"
        "from tests.data.support import example, read\n"
        f"F({str(tmp_path / 'r.py')!r}, '', {{}}, 99)([example('q')], [''])"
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


def test_a_schedulers_signal_spares_the_function_but_not_what_it_starts(tmp_path):
    source = (
        "import multiprocessing, os, signal, subprocess, time\n"
        "def score(solution_str):\n"
        "    os.kill(os.getpid(), getattr(signal, solution_str))\n"
        "    ready = multiprocessing.Event()\n"
        "    fork = multiprocessing.Process(target=lambda: (ready.set(), time.sleep(99)))\n"
        "    fork.start(), ready.wait(), fork.terminate(), fork.join()\n"
        "    (program := subprocess.Popen(['sleep', '99'])).terminate()\n"
        "    return program.wait() + fork.exitcode"
    )
    names = ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT"]
    assert scorer_of(tmp_path, source)([example("q")] * 4, names) == [-30] * 4


def scorer_of(tmp_path, source, workers=1, timeout_s=30):
    (tmp_path / "mine.py").write_text(source)
    pool = FunctionPool(workers)
    return FunctionScorer(f"{tmp_path}/mine.py:score", "reward.function", {}, timeout_s, pool)


def test_rows_on_one_line_of_a_file_are_different_prompts(tmp_path):
    (tmp_path / "rows.json").write_text('[{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c"}]')
    prompts = [one for one in read(tmp_path / "rows.json").train for _ in range(2)]
    source = "def score(prompts, completions): return [len(prompts) / (p != 'b') for p in prompts]"
    outcomes = scorer_of(tmp_path, source)(prompts, ["x"] * 6)
    # The prompts beside the one that fails are called again with both of their responses.
    assert outcomes[:2] + outcomes[4:] == [2, 2, 2, 2]


def test_extra_keys_become_components(tmp_path):
    scorer = scorer_of(tmp_path, "def score(solution_str): return eval(solution_str)")
    reward = Reward((Part("it", scorer, 2, "mine"),))
    responses = ["dict(score=1, acc=True, pred='7')", "3", "dict(score=0, mine=5)"]
    scores = reward.score([example("q")] * 3, responses)
    assert scores.values == (2, 6, 0)
    assert scores.components == ({"mine": 1, "acc": 1}, {"mine": 3}, {"mine": 0, "mine.mine": 5})


def test_workers_run_side_by_side_and_a_hung_one_spares_the_rest(tmp_path):
    source = (
        "import os, pathlib, time\n"
        "def score(solution_str):\n"
        f"    here = pathlib.Path({str(tmp_path)!r})\n"
        "    (here / f'{os.getpid()}.pid').touch()\n"
        "    while len(list(here.glob('*.pid'))) < 3 or solution_str == 'hang': time.sleep(0.01)\n"
        "    return int(solution_str)"
    )
    reward = Reward((Part("it", scorer_of(tmp_path, source, workers=3, timeout_s=2)),))
    values, failures = score(reward, ["0", "hang", *"234567"])
    assert values == [0, None, 2, 3, 4, 5, 6, 7]
    assert "hung" in failures[1]


def test_a_reward_may_use_a_spawn_pool(tmp_path):
    source = (
        "import multiprocessing\n"
        "def double(text): return 2 * int(text)\n"
        "def score(solution_str):\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        return pool.apply(double, [solution_str])"
    )
    assert scorer_of(tmp_path, source)([example("q")], ["21"]) == [42]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    "text", ["c.strip()", "re.sub(' ', '', c)", "c[0]['content']"], ids=["str", "re", "messages"]
)
def test_trls_signature_gets_columns_and_the_form_that_it_reads(tmp_path, chat, text):
    source = (
        "import re\n"
        "async def score(prompts, completions, Solution, log_metric, **kwargs):\n"
        "    log_metric('batch', len(prompts))\n"
        "    rows = zip(completions, Solution, kwargs['n'])\n"
        f"    return [float({text} == s) * n for c, s, n in rows]"
    )
    prompts = [example(f"q{n}", chat=chat, columns={"Solution": "a", "n": n}) for n in (2, 3, 4)]
    scores = Reward((Part("it", scorer_of(tmp_path, source)),)).score(prompts, ["a", "b", "a"])
    assert (scores.values, scores.components) == ((2, 0, 4), ({"batch": 3},) * 3)


def test_none_does_not_apply_and_a_raising_batch_loses_only_its_cause(tmp_path):
    scorer = scorer_of(tmp_path, "def score(completions, **_): return list(map(eval, completions))")
    responses = ["None", "2", "1/0", "4"]
    prompts = [example("a"), example("a"), example("b"), example("b")]
    both = Reward((Part("it", scorer), Part("other", lambda _, texts: [10] * len(texts))))
    assert str(both.score(prompts, responses).values) == "(10.0, 12.0, nan, 14.0)"
    alone = Reward((Part("it", scorer),)).score(prompts, responses)
    assert [(row, line[:16]) for row, line in alone.failures.items()] == [
        (0, "it returned None"),
        (2, "it raised ZeroDi"),
    ]


def test_a_missing_column_or_a_stray_keyword_is_refused_before_the_run(tmp_path):
    (tmp_path / "r.py").write_text("def score(completions, level): ...")
    specs, rows = [f"{tmp_path}/r.py:score"], [example("q", columns={"Level": 1})]
    with pytest.raises(InputError, match="needs `level`, but the columns are `Level`"):
        check_functions(specs, "reward.function", (), rows)
    with pytest.raises(InputError, match=r"function_kwargs\.scale is no parameter of `score`"):
        check_functions(specs, "reward.function", ("level", "scale"), rows)


def test_a_class_is_made_once_and_called(tmp_path):
    source = (
        "class score:\n"
        "    calls = 0\n"
        "    def __call__(self, completions, **kwargs):\n"
        "        self.calls += 1\n"
        "        return [self.calls] * len(completions)"
    )
    scorer = scorer_of(tmp_path, source)
    assert [scorer([example("q")], ["a"]) for _ in range(2)] == [[1], [2]]


@pytest.mark.parametrize("init", [None, "", "from .graders import score"])
def test_a_file_in_a_package_imports_its_neighbours(tmp_path, init):
    (package := tmp_path / "graders").mkdir()
    (package / "graders.py").write_text("from .text import N\ndef score(solution_str): return N")
    (package / "text.py").write_text("N = 7")
    if init is not None:
        (package / "__init__.py").write_text(init)
    scorer = FunctionScorer(f"{package}/graders.py:score", "reward.function", {}, 30)
    assert scorer([example("q")], ["a"]) == [7]


@pytest.mark.parametrize(
    ("result", "extras"),
    [
        ("right", {}),
        ("numpy.array(right)", {}),
        (
            "dict(rewards=right, scores=[9], extra_logs=dict(a=2, b=numpy.ones(1)))",
            {"a": 2, "b": 1},
        ),
    ],
)
def test_openrlhfs_signature_gets_the_prompt_as_the_model_read_it(tmp_path, result, extras):
    source = (
        "import numpy\n"
        "def score(queries, prompts, labels, **kwargs):\n"
        "    assert set(prompts) == {'<user>q<bot>'}\n"
        "    right = [float(q == p + a) for q, p, a in zip(queries, prompts, labels)]\n"
        f"    return {result}"
    )
    asked = example("q").messages
    prompt = Prompt(messages=asked, origin="", ground_truth="4", text="<user>q<bot>", tokens=())
    scores = Reward((Part("it", scorer_of(tmp_path, source)),)).score([prompt] * 2, ["4", "5"])
    assert (scores.values, scores.components) == ((1, 0), (extras,) * 2)


def test_trainer_state_follows_training_and_stands_still_for_held_out_prompts(tmp_path):
    from trainer.build import build_learner

    (tmp_path / "r.py").write_text(
        "def compute_score(completions, trainer_state):\n"
        "    assert trainer_state.epoch < 1\n"
        "    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)"
    )
    settings = ["task=arithmetic", "steps=4", "data.batch_size=2", "eval.prompts=4"]
    learner = build_learner(load_run_config(None, [*settings, f"reward.function={tmp_path}/r.py"]))
    for share in (0, 0.25, 0.5):
        batch = learner.collect()
        assert learner.update(batch).reward == share
        assert learner.rescore_extremes(batch) == (share, share)
        assert learner.evaluate("val").score == 1
    learner.close()


@pytest.mark.parametrize("most", [1, 2])
def test_a_batch_that_is_too_slow_is_named_and_loses_nothing(tmp_path, most, caplog):
    source = (
        "import time\n"
        "def score(completions):\n"
        f"    time.sleep(99 * (len(completions) > {most}))\n"
        "    return list(map(int, completions))"
    )
    scorer = scorer_of(tmp_path, source, timeout_s=0.5)
    prompts = [example(text) for text in "aabbcc"]
    assert scorer(prompts, list("123456")) == [1, 2, 3, 4, 5, 6]
    assert "`score` outlasted reward.timeout_s on 6 responses" in caplog.text
