import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from autotune.config.loading import load_run_config
from tests.data.support import example, write_jsonl
from trainer.data.config import DataConfig
from trainer.data.encoding import Encoder
from trainer.errors import InputError
from trainer.inputs.check import check_inputs
from trainer.inputs.setup import prepare
from trainer.inputs.sources import reward_config
from trainer.tasks import arithmetic_model, sentiment


def config(*overrides):
    return load_run_config(None, ["task=arithmetic", *overrides])


def own_data(tmp_path, rows):
    return f"data.train={write_jsonl(tmp_path / 'own.jsonl', rows)}"


def test_the_users_reward_replaces_the_tasks_and_several_are_summed(tmp_path):
    (tmp_path / "r.py").write_text("def compute_score(solution_str): return len(solution_str)")
    function = f"reward.function={tmp_path}/r.py"

    def score(*overrides):
        setup = prepare(config(*overrides))
        prompt = next(one for one in setup.val if len(one.ground_truth) == 3)
        return setup.reward.score([prompt], [prompt.ground_truth]).values[0]

    assert score() == 1
    assert score(function) == 3
    assert score(function, "reward.grader=exact", "reward.weights.function=0.5") == 2.5
    (tmp_path / "r.py").write_text("def compute_score(solution_str): return -1")
    assert score(function) == -1
    assert reward_config(load_run_config(None, ["task=sentiment", function]), ()).model is None


def test_without_a_task_the_data_source_picks_the_grader():
    bare = load_run_config(None, [])
    assert reward_config(bare, [example("q", data_source="openai/gsm8k")]).grader == "gsm8k"
    assert reward_config(bare, [example("q", data_source="lighteval/MATH")]).grader == "math"
    with pytest.raises(InputError, match="no reward"):
        reward_config(bare, [example("q")])


def test_trials_share_their_prompts_until_a_file_changes(tmp_path):
    data = own_data(tmp_path, [{"prompt": f"{n}+1=", "answer": n + 1} for n in range(20)])
    first = prepare(config(data))
    assert prepare(config(data, "seed=3", "data.batch_size=4")).train is first.train
    own_data(tmp_path, [{"prompt": f"{n}+1=", "answer": n + 1} for n in range(40)])
    assert (len(first.train), len(prepare(config(data)).train)) == (14, 28)


def test_long_prompts_are_counted(tmp_path):
    rows = [{"prompt": "x" * n + "end", "answer": 1} for n in range(20)]
    settings = own_data(tmp_path, rows), "data.max_prompt_tokens=20"
    filtered = prepare(config(*settings))
    assert filtered.notices[0].startswith("Left out 2 of 20 training prompts longer than")
    assert "own.jsonl:19, with 21" in filtered.notices[0]
    cut = prepare(config(*settings, "data.long_prompts=truncate"))
    prompts = (*cut.train, *cut.val, *cut.test)
    assert len(prompts) == 20
    assert all(len(one.tokens) <= 20 and one.text.endswith("end") for one in prompts)
    with pytest.raises(InputError, match="2 of 20"):
        prepare(config(*settings, "data.long_prompts=error"))


def test_the_chat_template_and_the_system_prompt():
    tokenizer = AutoTokenizer.from_pretrained(arithmetic_model.model_folder())
    tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )

    def text(**settings):
        (prompt,), _ = Encoder(tokenizer, DataConfig(**settings)).prompts([example("Hi")], "")
        assert tokenizer.decode(list(prompt.tokens)) == prompt.text
        return prompt.text

    assert text() == "<user>Hi<assistant>"
    assert text(system_prompt="Be kind.") == "<system>Be kind.<user>Hi<assistant>"
    assert text(chat_template=False) == "Hi"


@pytest.mark.parametrize(
    ("response", "logprobs", "tokens", "ended"),
    [
        ("12", None, 3, True),
        ("12", [-1] * 3, 3, True),
        ("12", [-1] * 2, 2, False),
        ("12345", [-1] * 6, 4, False),
        ("", None, 1, True),
    ],
)
def test_stored_responses_are_closed_and_cut_for_replay(
    tmp_path, response, logprobs, tokens, ended
):
    rows = [{"prompt": str(n), "responses": [response], "logprobs": [logprobs]} for n in range(9)]
    setup = prepare(config(own_data(tmp_path, rows), "rollout.engine=replay"))
    (stored,) = setup.train[0].stored
    assert (len(stored.tokens), stored.ended) == (tokens, ended)
    assert stored.logprobs == (logprobs and (-1,) * tokens)
    assert setup.decode([stored.tokens]) == [response[:4]]


@pytest.mark.parametrize("count", [1, 9])
def test_logprobs_of_another_tokenizer_are_refused(tmp_path, count):
    rows = [{"prompt": str(n), "response": "123456", "logprobs": [-1] * count} for n in range(9)]
    with pytest.raises(InputError, match=rf"own.jsonl:\d: {count} log-probabilities"):
        prepare(config(own_data(tmp_path, rows), "rollout.engine=replay"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.path={}/none", "model.path: .* does not exist"),
        ("critic.path={}", "critic.path: .* no config.json"),
        ("reward.model={}/own.jsonl", "reward.model: .* is a file"),
        ("data.val={}/none.csv", "data.val: .* does not exist"),
        ("reward.function={}/none.py:score", "reward.function: .* does not exist"),
        ("reward.monitor={}/none.py", "reward.monitor: .* does not exist"),
        ("data.answer_column=blank", r"own.jsonl:1: no ground truth.*9 of 9"),
        ("reward.weights.model=2", "nothing to weigh"),
        ("reward.judge.model=m", "reward.judge.url is not"),
        ("rollout.engine=replay", "needs stored responses"),
        ("rollout.engine=vllm", "needs vLLM, which is not installed"),
    ],
)
def test_check_inputs(tmp_path, monkeypatch, override, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    data = own_data(tmp_path, [{"prompt": str(n), "answer": n, "blank": ""} for n in range(9)])
    with pytest.raises(InputError, match=message):
        check_inputs(config(data, override.format(tmp_path)))


def test_checking_imports_no_torch():
    script = (
        "import sys; from trainer.config import TrainerConfig; import trainer.tasks.defaults;"
        "from trainer.inputs.check import check_inputs;"
        "check_inputs(TrainerConfig(task='arithmetic')); assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_racing_builders_make_one_model_and_see_it_whole(tmp_path, monkeypatch):
    builds = []

    def build(folder):
        builds.append(folder)
        folder.mkdir()
        time.sleep(0.2)
        (folder / "done").touch()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(arithmetic_model, "_build", build)
    with ThreadPoolExecutor(4) as pool:
        whole = pool.map(lambda _: (arithmetic_model.model_folder() / "done").exists(), range(4))
    assert list(whole) == [True] * 4
    assert len(builds) == 1


def test_sentiment_has_hundreds_of_openings_of_unequal_length():
    openings = {one.key for one in sentiment.examples().train}
    assert len(openings) > 500
    assert len({len(opening.split()) for opening in openings}) > 4
