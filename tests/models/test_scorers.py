"""Critics and classifiers give what the model's own forward pass does, a row at a time."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from tests.models.tiny import assert_same_gradients, disturb, gradients, random_sequences, rows_of
from trainer.errors import InputError
from trainer.models.classifier import Classifier
from trainer.models.config import ModelConfig
from trainer.models.critic import Critic
from trainer.sequences import Sequences

SEQUENCES = random_sequences([(5, [3, 1, 6]), (2, [4])])
PAD = 2
ROWS = [(5, 6, 7, 8, 9), (4,), (5, 6, 7, 8, 9), (9, PAD, 8, PAD, PAD), tuple(range(10, 40))]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("name", ["neox", "gpt2-tied", "qwen2", "opt"])
def test_critic_has_the_models_values_and_gradients(tiny, name, lora_rank):
    critic = Critic(ModelConfig(lora_rank=lora_rank), tiny(name))
    assert not critic(SEQUENCES).any()
    weights = {name: p for name, p in critic.named_parameters() if p.requires_grad}
    assert all(("lora_" in name) == bool(lora_rank) for name in weights if "head" not in name)
    disturb(weights.values())
    states = [
        critic.backbone.model(torch.tensor([prompt + response[:-1]]))[0][0, len(prompt) - 1 :]
        for prompt, response in rows_of(SEQUENCES)
    ]
    ours, theirs = critic(SEQUENCES), critic.head(torch.cat(states))
    assert_close(ours, theirs)
    pair = gradients(ours.square().sum(), weights), gradients(theirs.square().sum(), weights)
    assert_same_gradients(weights, *pair)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_critic_from_a_reward_model_starts_at_its_scores(tiny, sharded):
    path = tiny("llama", classifier=True, num_labels=1)
    critic, scorer = Critic(ModelConfig(), path, sharded=sharded), Classifier(ModelConfig(), path)
    sequences = Sequences(((3, 4),), torch.tensor([[5, 6]]), torch.tensor([[True, True]]))
    scores = scorer.logits([(3, 4), (3, 4, 5)])[:, 0]
    assert_close(critic(sequences), scores)
    disturb(critic.parameters())
    assert_close(scorer.logits([(3, 4), (3, 4, 5)])[:, 0], scores)


def test_an_encoder_cannot_be_a_critic(tiny):
    with pytest.raises(InputError, match="encoder"):
        Critic(ModelConfig(), tiny("distilbert", classifier=True))


@pytest.mark.parametrize("settings", [{}, {"max_tokens": 6}, {"fast_path": False}])
@pytest.mark.parametrize(
    ("name", "pad", "packed"),
    [
        ("distilbert", 0, True),
        ("bert", 0, False),
        ("neox", None, True),
        ("gpt2-tied", PAD, True),
        ("qwen2", PAD, True),
        ("sliding-window", None, False),
    ],
)
def test_classifier_scores_each_row_as_if_alone(tiny, name, pad, packed, settings):
    path = tiny(name, classifier=True, num_labels=3, pad_token_id=pad)
    classifier = Classifier(ModelConfig(**settings), path)
    assert bool(classifier._trunk) == (packed and "fast_path" not in settings)
    own = AutoModelForSequenceClassification.from_pretrained(path)
    expected = torch.cat([own(torch.tensor([row])).logits for row in ROWS])
    assert_close(classifier.logits(ROWS), expected)
    assert classifier.logits([]).shape == (0, 3)


@pytest.mark.parametrize("name", ["distilbert", "qwen2"])
def test_classifier_in_bfloat16(tiny, name):
    path = tiny(name, classifier=True, num_labels=1)
    half, exact = (Classifier(ModelConfig(dtype=dtype), path) for dtype in ("bfloat16", "auto"))
    assert half._trunk
    assert_close(half.logits(ROWS), exact.logits(ROWS), rtol=0, atol=0.05)
