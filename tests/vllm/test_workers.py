"""Two Ray workers, each with a real vLLM engine of its own."""

from contextlib import closing
from dataclasses import replace

import pytest

from autotune.cluster.connection import ray_cluster
from tests.learner.support import make_config, train
from trainer.build import build_learner


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cluster(cpus=2):
        yield


@pytest.mark.parametrize("strategy", ["fsdp2", "ddp"])
@pytest.mark.parametrize("lora_rank", [0, 4], ids=["full", "lora"])
def test_both_engines_follow_updates_and_an_undo(strategy, lora_rank):
    settings = {"algorithm": "grpo", "rollout.engine": "vllm", "workers": 2, "strategy": strategy}
    settings |= {"model.lora_rank": lora_rank, "actor.lr": 5e-3 if lora_rank else 1e-3}
    with closing(build_learner(make_config(settings))) as learner:
        steps = train(learner, 3, measure_kl=True)
        before = learner.snapshot(weights_only=True)
        learner.set_knobs(replace(learner.knobs, lr=0.1))
        steps += train(learner, 2, measure_kl=True)
        learner.restore(before)
        steps += train(learner, 1, measure_kl=True)

    print(f"largest engine KL: {max(signals.engine_kl for signals in steps):.1e}")
    # Half of each batch comes from each engine. One that missed an update would be as far off as
    # the update moved the policy.
    assert all(signals.engine_kl < 1e-6 for signals in steps)
    assert max(signals.update_kl for signals in steps[:3]) > 1e-3
    assert steps[3].update_kl > 0.1
