"""A real learned reward, with no independent score to go by."""

from tests.pilot.support import fly, small


def test_sentiment_is_held_back_before_it_forgets_too_much(tmp_path):
    """With no watchdog, this run passes the limit halfway, and ends at about 1.55."""
    limit = {"watchdog__health__max_forgetting": 1.2, "eval__prompts": 32, "eval__every_steps": 20}
    batch = {"data__batch_size": 16, "rollout__n": 1}
    folder = fly(small(task="sentiment", steps=20, seed=100, **limit, **batch), tmp_path)
    result = folder.read_result()
    assert (result.reward_kind, result.healthy) == ("learned", True)
    assert 1.05 < result.forgetting <= 1.2
    assert any("held back" in sentence for sentence in result.advice)
