"""Each estimator and loss raises the held-out score under the watchdog, on one worker and two."""

from contextlib import closing
from pathlib import Path

import pytest

from autotune.cluster.connection import ray_cluster
from autotune.config.loading import load_run_config
from autotune.store.run_folder import RunFolder
from autotune.verbs.opening import open_run
from tests.learner.support import make_config, make_learner, train
from tests.parallel.support import BARE_GRADIENT, assert_matches_one_worker
from trainer.build import build_learner

EXAMPLES = Path(__file__).parents[2] / "examples"
# With one update a step, every loss has the same gradient.
SEVERAL_UPDATES = {"algorithm": "grpo", "actor.mini_batch_size": 8}
RECIPES = {
    "rloo": {"algorithm": "rloo"},
    "reinforce++": {"algorithm": "reinforce++"},
    "reinforce++-baseline": {"algorithm": "reinforce++-baseline"},
    "gspo": SEVERAL_UPDATES
    | {"actor.loss": "gspo", "actor.loss_aggregation": "seq-mean-token-mean"},
    "cispo": SEVERAL_UPDATES | {"actor.loss": "cispo"},
    "own": SEVERAL_UPDATES
    | {
        "algorithm": f"{EXAMPLES}/own_advantage.py:median_baseline",
        "actor.loss": f"{EXAMPLES}/own_loss.py:gated",
    },
}


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(cpus=2):
        yield


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("workers", [1, 2], ids=["one", "two"])
def test_it_raises_the_held_out_score(recipe, workers, tmp_path, request):
    if workers > 1:
        request.getfixturevalue("cluster")
    values = {"task": "arithmetic", "workers": workers, **RECIPES[recipe]}
    with closing(open_run(load_run_config(None, values), RunFolder(tmp_path))) as run:
        while run.advance():
            pass
        result = run.finish()
    print(f"{recipe} on {workers}: {result.initial_test_score:.3f} to {result.test_score:.3f}")
    assert result.healthy
    assert result.test_score > result.initial_test_score + 3 * result.test_score_error


def test_shards_match_one_worker_with_an_adapter_and_a_loss_over_responses(cluster, tmp_path):
    first = make_learner({"model.lora_rank": 2})
    train(first, 2)
    first.save_model(tmp_path / "adapter")
    values = BARE_GRADIENT | {
        "model.adapter": str(tmp_path / "adapter"),
        "algorithm": "rloo",
        "actor.loss": "gspo",
        "actor.epochs": 2,
        "actor.lr": 1e-4,
        "model.max_tokens": 40,
    }
    many = make_config(values | {"workers": 2, "strategy": "fsdp2"})
    with closing(build_learner(many)) as learner:
        assert_matches_one_worker(learner, values, "rloo", tmp_path)
