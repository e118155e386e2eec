import itertools
import subprocess
import sys
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from transformers import AutoConfig, AutoTokenizer

from autotune.config.loading import load_run_config
from tests.data.support import example, write_jsonl
from trainer import progress
from trainer.config import TrainerConfig
from trainer.data.config import DataConfig
from trainer.data.encoding import Encoder
from trainer.errors import InputError
from trainer.inputs.check import check_inputs
from trainer.inputs.context import context_tokens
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
    assert reward_config(load_run_config(None, ["task=sentiment", function])).model is None


def bare_config(*overrides):
    return load_run_config(None, [f"model.path={arithmetic_model.model_folder()}", *overrides])


def test_without_a_task_each_rows_data_source_picks_its_grader(tmp_path):
    answers = {"openai/gsm8k": "#### 7", "lighteval/MATH": r"\boxed{7}", "aime24": "Answer: 7"}
    rows = [
        {"prompt": f"{s} {n}", "answer": 7, "data_source": s} for s in answers for n in range(40)
    ]
    mixed = bare_config(own_data(tmp_path, rows))
    check_inputs(mixed)
    setup = prepare(mixed)
    prompts = [next(p for p in setup.val if p.held_out_set == source) for source in answers]
    assert setup.reward.score(prompts, list(answers.values())).values == (1, 1, 1)
    wrong = setup.reward.score(prompts, ["7"] * 3)
    assert (wrong.values, wrong.components) == ((0, 0, -1), ({"acc": 0},) * 3)
    unknown = own_data(tmp_path, [*rows, {"prompt": "?", "answer": 1, "data_source": "taco"}])
    with pytest.raises(InputError, match=r"no reward for the data_source `taco` .*jsonl:121"):
        check_inputs(bare_config(unknown))


def test_several_validation_sets_keep_their_names(tmp_path):
    for name, count in (("easy", 40), ("hard", 6)):
        (tmp_path / name).mkdir()
        rows = [{"prompt": f"{name} {n}", "answer": n} for n in range(count)]
        write_jsonl(tmp_path / name / "test.jsonl", rows)
    easy, hard = tmp_path / "easy/test.jsonl", tmp_path / "hard/test.jsonl"

    def sets(*overrides):
        return Counter((one.held_out_set, one.plain[:4]) for one in prepare(config(*overrides)).val)

    assert sets(f"data.val=[{easy}, {hard}]") == {("easy", "easy"): 40, ("hard", "hard"): 6}
    named = sets(f"data.val.a={easy}", f"data.val.b={hard}", "eval.prompts=10")
    assert named == {("a", "easy"): 10, ("b", "hard"): 6}
    assert sets(f"data.val={easy}") == {("", "easy"): 40}


def test_many_prompts_are_kept_in_little_more_than_their_text(tmp_path):
    count, rows = 5000, [{"prompt": f"{n:0175}", "answer": n} for n in range(5000)]
    prepare(config())
    many = config(own_data(tmp_path, rows))
    tracemalloc.start()
    setup = prepare(many)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(setup.train[count // 2].tokens) == 175
    assert kept / count < 1000


def test_slow_work_reports_progress_and_quick_work_does_not(monkeypatch, caplog):
    monkeypatch.setattr(progress.logger, "handlers", [])  # as before any command has run
    monkeypatch.setattr(progress.logger, "propagate", True)
    caplog.set_level("INFO", progress.logger.name)
    assert list(progress.tracked(range(99), "Counting", "sheep")) == list(range(99))
    assert not caplog.messages
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    list(progress.tracked(range(9), "Counting", "sheep", 9))
    assert caplog.messages == ["Counting: 1 of 9 sheep", "Counting: 6 of 9 sheep"]


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "context"),
    [
        ("gpt2", {"n_positions": 32}, 32),
        ("llama", {"max_position_embeddings": 32}, 32),
        ("qwen2", {"max_position_embeddings": 32, "rope_parameters": YARN}, 64),
        ("mpt", {"max_seq_len": 32}, 32),
        ("bloom", {}, 48),
        ("gemma3", {"text_config": {"max_position_embeddings": 32}}, 32),
    ],
)
def test_the_context_of_each_kind_of_position_encoding(kind, settings, context):
    tokenizer = SimpleNamespace(model_max_length=48)
    assert context_tokens(AutoConfig.for_model(kind, **settings), tokenizer) == context


def test_prompts_past_a_rotary_models_context_are_caught(tmp_path):
    rows = [{"prompt": "x" * n, "answer": 1} for n in (*range(1, 20), 2046, 2048, 3000)]
    settings = own_data(tmp_path, rows), "data.max_prompt_tokens=4000"
    left_out, tight = prepare(config(*settings)).notices
    assert "Left out 2 of 22 training prompts past the model's context of 2048" in left_out
    assert tight.startswith("1 training prompts leave less than")
    with pytest.raises(InputError, match="context of 2048"):
        prepare(config(*settings, "data.long_prompts=error"))


def test_a_list_of_functions_and_callables_with_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.cache.FROM_PYTHON", tmp_path)
    (tmp_path / "r.py").write_text(
        "def ids(completion_ids, **_): return list(map(len, completion_ids))"
    )
    bonus = 10
    functions = [
        f"{tmp_path}/r.py:ids",
        lambda solution_str: {"score": bonus, "chars": len(solution_str)},
    ]
    reward = {"function": functions, "weights": {"function": [2, 0.5]}}
    given = TrainerConfig(task="arithmetic", reward=reward, rollout={"max_response_tokens": 4})
    assert given == TrainerConfig.model_validate_json(given.model_dump_json())
    check_inputs(given)
    setup = prepare(given)
    scores = setup.reward.score(setup.val[:2], ["12", "1234"])
    assert scores.values == (11, 13)
    assert scores.components[0] == {"ids": 3, "function": 10, "chars": 2}
    with pytest.raises(ValueError, match=r"has 1 weights, but `reward\.function` names 2"):
        TrainerConfig(reward={**reward, "weights": {"function": [1]}})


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
        "{% if enable_thinking is false %}<think></think>{% endif %}"
    )

    def text(**settings):
        (prompt,) = Encoder(tokenizer, DataConfig(**settings)).prompts([example("Hi")])
        assert tokenizer.decode(list(prompt.tokens)) == prompt.text
        return prompt.text

    assert text() == "<user>Hi<assistant>"
    assert text(system_prompt="Be kind.") == "<system>Be kind.<user>Hi<assistant>"
    assert text(chat_template=False) == "Hi"
    assert text(chat_template_kwargs={"enable_thinking": False}).endswith("<think></think>")
    misspelt = DataConfig(chat_template_kwargs={"enable_thinking": False, "thinkng": False})
    (notice,) = Encoder(tokenizer, misspelt).unused_arguments()
    assert "thinkng has no effect" in notice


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

    def build(folder, *_):
        builds.append(folder)
        folder.mkdir()
        time.sleep(0.2)
        (folder / "done").touch()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("trainer.tasks.tiny_llama._build", build)
    with ThreadPoolExecutor(4) as pool:
        whole = pool.map(lambda _: (arithmetic_model.model_folder() / "done").exists(), range(4))
    assert list(whole) == [True] * 4
    assert len(builds) == 1


def test_sentiment_has_hundreds_of_openings_of_unequal_length():
    openings = {one.key for one in sentiment.examples().train}
    assert len(openings) > 500
    assert len({len(opening.split()) for opening in openings}) > 4
