"""Our graders against verl's, and one reward file under a real `GRPOTrainer` and here."""

import random
import runpy

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from verl.utils.reward_score import default_compute_score

from tests.data.support import example, write_jsonl
from trainer.config import TrainerConfig
from trainer.inputs.setup import prepare
from trainer.rewards.graders import Grader
from trainer.rewards.reward import Part, Reward
from trainer.tasks.arithmetic_model import model_folder

ANSWERS = (
    *("7", "-3", "1,034", "1034", "0.5", ".5", "1/2", "07/2", "72.", "x", "2x+2", "(1, 2)", ""),
    *(r"\frac12", r"\frac{1}{2}", r"\dfrac1{2}", r"\sqrt3", r"\sqrt{3}", r"\frac", r"\{1\}"),
)
NOISE = (
    *(" ", "$", "x=", "abc = ", ".", "\n", "{", "}", ",", "a ", " degrees", " ways", '"', "\\\\"),
    *(r"\!", r"\left", r"\right", r"^\circ", r"\%", r"\$", r"\text{ cm}", r"\text{m}", r"\sqrt"),
    *(r"\frac", r"\textbf{7}", r"\text{7}", r"\overline{7}", r"\mbox{}", r"\boxed{7}", "{,}"),
)
FORMS = (
    *("#### @", "####@", r"\boxed{@}", r"$\boxed @$", r"\fbox{@}", r"\boxed{@", "@"),
    *("Answer: @", "answer :$@$", "**Answer:** @", r"Answer: \boxed{@}"),
)
SOURCES = ("openai/gsm8k", "lighteval/MATH", "HuggingFaceH4/MATH-500", "math_dapo", "aime2024")


@pytest.mark.parametrize("source", SOURCES)
def test_the_graders_agree_with_verls(source):
    rng = random.Random(source)

    def noisy(answer):
        before, after = (rng.choices(NOISE, k=rng.choice((0, 0, 0, 1, 2))) for _ in "ba")
        return "".join([*before, answer, *after])

    def response(truth):
        answers = [
            noisy(rng.choice((truth, rng.choice(ANSWERS)))) for _ in range(rng.randint(1, 2))
        ]
        text = "\n".join(rng.choice(FORMS).replace("@", answer) for answer in answers)
        return f"Let me see. {text}" + rng.choice(("", "", "\n" + "so " * rng.randrange(120)))

    # verl's own files hold GSM8K's answers as bare numbers.
    plain = source == "openai/gsm8k"
    cores = rng.choices(("7", "-3", "1034") if plain else ANSWERS, k=20_000)
    truths = [core if plain or rng.random() < 0.7 else noisy(core) for core in cores]
    responses = list(map(response, cores))
    prompts = [example("q", truth, data_source=source) for truth in truths]
    ours = Reward((Part("it", Grader("auto")),)).score(prompts, responses).values
    theirs = [default_compute_score(source, *pair) for pair in zip(responses, truths, strict=True)]
    theirs = [one["score"] if isinstance(one, dict) else one for one in theirs]
    assert [
        row for row in zip(responses, truths, ours, theirs, strict=True) if row[2] != row[3]
    ] == []
    assert 0.02 < ours.count(1) / len(ours) < 0.9


REWARDS = """\
def text(turns):
    return turns if isinstance(turns, str) else turns[-1]["content"]

def right(completions, solution, task, **kwargs):
    rows = zip(completions, solution, task)
    return [float(text(c) == s) if t == "sum" else None for c, s, t in rows]

async def shape(prompts, completions, **kwargs):
    rows = zip(prompts, completions, kwargs["Level"])
    return [len(text(p)) + len(c) * level if level else None for p, c, level in rows]

def brevity(completion_ids, task, **kwargs):
    return [-len(ids) if t == "sum" else None for ids, t in zip(completion_ids, task)]
"""
NAMES, WEIGHTS = ("right", "shape", "brevity"), [2.0, 0.25, 0.1]


@pytest.mark.parametrize("chat", [False, True])
def test_one_reward_file_gives_the_same_rewards_under_trl_and_here(tmp_path, chat):
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{n}+11="}] if chat else f"{n}+11=",
            "solution": str(n + 11),
            "task": "sum" if n % 2 else "other",
            "Level": n % 3,
        }
        for n in range(10, 34)
    ]
    tokenizer, seen = AutoTokenizer.from_pretrained(model_folder()), []
    tokenizer.chat_template = "{{ messages[-1].content }}"

    class Watched(GRPOTrainer):
        def _calculate_rewards(self, inputs, prompts, completions, completion_ids):
            found = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
            seen.extend(zip(inputs, completion_ids, found.tolist(), strict=True))
            return found

    functions = runpy.run_path(str(tmp_path / "rewards.py"))
    arguments = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=1,
        per_device_train_batch_size=96,
        num_generations=4,
        max_completion_length=4,
        reward_weights=WEIGHTS,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    trainer = Watched(
        str(model_folder()),
        [functions[name] for name in NAMES],
        arguments,
        Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.train()

    reward = {
        "function": [f"{tmp_path}/rewards.py:{name}" for name in NAMES],
        "weights": {"function": WEIGHTS},
    }
    data = {"train": str(write_jsonl(tmp_path / "rows.jsonl", rows))}
    rollout = {"max_response_tokens": 4}
    setup = prepare(TrainerConfig(task="arithmetic", data=data, reward=reward, rollout=rollout))
    by_solution = {one.ground_truth: one for one in (*setup.train, *setup.val, *setup.test)}
    # A stray byte that is no character comes back from text as other tokens.
    texts = setup.decode([ids for _, ids, _ in seen])
    kept = [(*one, text) for one, text in zip(seen, texts, strict=True) if text.isascii()]
    ours = setup.reward.score(
        [by_solution[one[0]["solution"]] for one in kept], [one[3] for one in kept]
    )
    theirs = torch.tensor([one[2] for one in kept])
    assert len(kept) > 80
    components = torch.tensor([[one.get(n, torch.nan) for n in NAMES] for one in ours.components])
    torch.testing.assert_close(components, theirs, equal_nan=True)
    totals = (theirs * torch.tensor(WEIGHTS)).nansum(1).where(~theirs.isnan().all(1), torch.nan)
    torch.testing.assert_close(torch.tensor(ours.values), totals, equal_nan=True)
    assert totals.isnan().any()
