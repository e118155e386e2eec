"""Evaluation, and the measures that tell sound text from degenerate text."""

import random
from types import SimpleNamespace

import pytest

from tests.learner.support import make_learner, train
from trainer.episodes.episode import Episode, Turn
from trainer.step import measures

REVIEWS = [
    "a warm and funny story that I would gladly see again",
    "the worst thing about it was the acting, sadly",
    "not what the trailer promised, but the music is lovely",
    "one of those films where nothing happens for two hours",
]


def diversity(prompts, texts):
    asked = (SimpleNamespace(tokens=tokens) for tokens in prompts)
    turns = ([Turn((), (), None, True, text)] for text in texts)
    return measures.diversity(list(map(Episode, asked, turns)))


def repetition(responses):
    return measures.repetition([Episode(None, [Turn.given(tokens)]) for tokens in responses])


def prompts(count):
    return [(number,) for number in range(count)]


def test_sound_text_is_diverse():
    assert diversity(prompts(4), REVIEWS) > 0.9
    assert diversity(prompts(50), [str(61 + 7 * n % 23) for n in range(50)]) > 0.9


@pytest.mark.parametrize(
    "texts",
    [["great film"] * 4, ["111"] * 4, [""] * 4, ["", "\n", " \n\n", " "], ["Ok", "ok ok"] * 2],
)
def test_text_that_ignores_the_prompt_is_not(texts):
    assert diversity(prompts(4), texts) == 0


def test_shuffling_a_few_words_is_not_diversity():
    words = ["great", "amazing", "superb", "love", "!"]
    texts = [" ".join(random.Random(seed).choices(words, k=16)) for seed in range(20)]
    assert diversity(prompts(20), texts) < 0.15


def test_responses_to_one_prompt_are_not_compared():
    assert diversity([(1,), (1,)], ["a", "a"]) is None
    assert diversity([(1,), (1,), (2,)], ["a", "a", "b"]) == 1


def test_repetition():
    assert repetition([[7] * 16]) == pytest.approx(14 / 15)
    assert repetition([[1, 2, 3, 4] * 4]) == pytest.approx(11 / 15)
    assert repetition([[*range(100), *[*range(100, 120)] * 20]]) > 0.7
    assert repetition([[1, 1, 1, 0], [0], [*range(40)]]) == 0
    # A long answer may restate short phrases.
    assert repetition([[token for n in range(100) for token in (-1, -2, -3, n)]]) == 0


def test_evaluation_does_not_depend_on_the_seed_or_the_step():
    first, second = make_learner({"seed": 1}), make_learner({"seed": 2})
    train(first, 2)
    second.restore(first.snapshot())
    assert first.evaluate("val") == second.evaluate("val") == first.evaluate("val")
    assert first.evaluate("val").samples != first.evaluate("test").samples


def test_the_starting_model_is_evaluated_once_in_a_process():
    start = make_learner().evaluate("val")
    other = make_learner({"seed": 3, "actor.lr": 1e-2, "model.lora_rank": 2, "reward.clip": (0, 1)})
    assert other.evaluate("val") is start
    assert make_learner({"eval.greedy": True}).evaluate("val").score > start.score
    assert make_learner(scorer=lambda _, texts: [9.0] * len(texts)).evaluate("val").score == 9
    train(other, 1)
    assert other.evaluate("val").kl != start.kl


def test_the_starting_model_reads_as_sound():
    start = make_learner().evaluate("val")
    assert start.finite
    assert len(start.rewards) == len(start.lengths) == 32
    assert start.score_error == pytest.approx((start.score * (1 - start.score) / 31) ** 0.5)
    assert start.kl == pytest.approx(0, abs=1e-5)
    assert start.diversity > 0.9
    assert 1 < start.perplexity < 4


def test_a_model_that_learns_to_say_nothing_is_exposed():
    learner = make_learner({"actor.lr": 1e-2}, lambda _, texts: [-len(text) for text in texts])
    start = learner.evaluate("val")
    signals = train(learner, 25)[-1]
    end = learner.evaluate("val")
    assert end.score > start.score
    assert max(end.diversity, signals.diversity) < 0.2
    assert end.perplexity > 2 * start.perplexity


def test_rescoring_a_response_gives_its_reward_again():
    learner = make_learner()
    samples = learner.evaluate("val").samples
    backwards = {number: samples[number].response for number in reversed(range(len(samples)))}
    assert learner.rescore(backwards) == tuple(sample.reward for sample in reversed(samples))
