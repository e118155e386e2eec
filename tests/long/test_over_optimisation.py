"""A real learned reward, pushed hard, with no independent score to go by."""

from autotune.config.loading import load_run_config
from tests.pilot.support import fly


def test_the_aggressive_preset_gains_without_ruining_the_model(tmp_path):
    """Left to itself, it reached 0.95 with five times the perplexity on unrelated English."""
    values = {"task": "sentiment", "preset": "aggressive", "seed": 100, "tracking": []}
    folder = fly(load_run_config(None, values), tmp_path)
    result = folder.read_result()
    assert (result.reward_kind, result.healthy, result.learned) == ("learned", True, True)
    assert 1 < result.forgetting < 2
    assert "over_optimisation" in {incident.rule for incident in folder.read_incidents()}
