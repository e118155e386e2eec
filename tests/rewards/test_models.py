import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from autotune.cli.reward import command as reward_train
from tests.data.support import example, write_jsonl
from trainer.data.examples import StoredResponse
from trainer.errors import InputError
from trainer.models.config import ModelConfig
from trainer.rewards.classifier import ClassifierScorer
from trainer.rewards.pairs import accuracy
from trainer.tasks.arithmetic_model import model_folder

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def classifier(folder, labels, template=None):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        model_folder(), id2label=dict(enumerate(labels))
    )
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    tokenizer.chat_template = template
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text: model(**tokenizer(text, return_tensors="pt")).logits[0].detach()


def scorer(folder, label=None, max_tokens=None):
    return ClassifierScorer(str(folder), "reward.model", ModelConfig(), label, max_tokens)


def test_one_output_is_the_score_through_the_models_own_template(tmp_path):
    logits = classifier(tmp_path, ["score"], TEMPLATE)
    expected = [float(logits(f"<user>Hi<assistant>{text}")) for text in ("a", "long one")]
    assert scorer(tmp_path)([example("Hi")] * 2, ["a", "long one"]) == pytest.approx(
        expected, abs=1e-4
    )


def test_classes_give_a_probability(tmp_path):
    chances = classifier(tmp_path, ["rude", "kind", "dull"])("Hi there").softmax(0)
    assert scorer(tmp_path, "Kind")([example("Hi")], ["there"]) == pytest.approx(
        [float(chances[1])], abs=1e-5
    )
    with pytest.raises(InputError, match="rude, kind, dull"):
        scorer(tmp_path)


def test_a_long_prompt_is_cut_and_the_response_kept(tmp_path):
    logits = classifier(tmp_path, ["score"])
    scores = scorer(tmp_path, max_tokens=8)([example("x" * 50 + "abc")] * 2, [" good", " poor"])
    assert scores == pytest.approx([float(logits("abc good")), float(logits("abc poor"))], abs=1e-4)


def test_a_language_model_is_no_reward_model():
    with pytest.raises(InputError, match="not a sequence classifier"):
        scorer(model_folder())


def test_accuracy_counts_ties_half_and_its_error_by_prompt():
    stored = (StoredResponse("a", 1), StoredResponse("b", 0), StoredResponse("c", 0))
    found = accuracy([example(name, stored=stored) for name in "pq"], [[2, 1, 1], [1, 1, 2]])
    assert (found.share, found.pairs, found.prompts) == (0.625, 4, 2)
    assert found.error == pytest.approx((2 * 0.75**2) ** 0.5 / 4)
    assert accuracy([example(name, stored=stored) for name in "pq"], [[2, 1, 1]] * 2).error > 0.1


def test_reward_train_learns_a_preference_that_holds_on_new_prompts(tmp_path, capsys):
    rng = random.Random(0)
    pairs = [
        {
            "prompt": f"Q{n}:",
            "chosen": f"{rng.randrange(99)} yes",
            "rejected": f"{rng.randrange(99)} nah",
        }
        for n in range(60)
    ]
    source = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    reward_train(str(source), str(model_folder()), tmp_path / "rm", lr=3e-3)

    assert "Held-out accuracy: 1.000" in capsys.readouterr().out
    good, bad = scorer(tmp_path / "rm")([example("New:")] * 2, ["5 yes", "5 nah"])
    assert good > bad
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "rm").num_labels == 1


def test_reward_train_needs_pairs(tmp_path):
    source = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "a"}])
    with pytest.raises(InputError, match="no preference pair"):
        reward_train(str(source), str(model_folder()), tmp_path / "rm")
    assert not (tmp_path / "rm").exists()
