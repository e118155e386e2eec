"""Runs on several Ray workers that each need workers of their own. Takes a few minutes."""

from contextlib import closing

import pytest
import ray
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from autotune.cluster.connection import ray_cluster
from autotune.config.loading import load_run_config
from autotune.store.run_folder import RunFolder
from autotune.verbs.opening import open_run
from tests.learner.support import make_config, make_learner, train
from tests.parallel.support import BARE_GRADIENT, assert_matches_one_worker
from trainer.build import build_learner
from trainer.errors import WorkerLost


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cluster(cpus=3):
        yield


def in_workers(learner, function):
    return ray.get([actor.__ray_call__.remote(function) for actor in learner._pool.actors])


@pytest.mark.parametrize(("strategy", "algorithm"), [("ddp", "grpo"), ("fsdp2", "ppo")])
def test_two_workers_learn_and_roll_back_from_a_collapse(strategy, algorithm, tmp_path):
    values = {"task": "arithmetic", "steps": 70, "workers": 2, "kl.placement": "loss"}
    config = load_run_config(None, {**values, "strategy": strategy, "algorithm": algorithm})
    folder = RunFolder(tmp_path)

    def ruin(worker):
        for weight in worker._learner.models.policy.named_parameters().values():
            weight.detach().mul_(0.1)

    with closing(open_run(config, folder)) as run:
        for _ in range(25):
            run.advance()
        in_workers(run._learner, ruin)
        while run.advance():
            pass
        result = run.finish()

    rollbacks = [one for one in folder.read_incidents() if one.action == "rollback"]
    print(result.initial_test_score, result.test_score, [one.message for one in rollbacks])
    assert rollbacks[0].restored_to <= 25 < rollbacks[0].step
    assert (result.status, result.healthy) == ("completed", True)
    assert result.test_score > result.initial_test_score + 0.2


def test_three_shards_with_every_memory_saver_and_an_idle_worker(tmp_path):
    values = {
        **BARE_GRADIENT,
        "model.lora_rank": 2,
        "model.gradient_checkpointing": True,
        "critic.shared": True,
        "actor.entropy_coef": 0.01,
        # The second mini-batch has two responses for three workers.
        "rollout.n": 2,
        "data.batch_size": 7,
        "actor.mini_batch_size": 6,
        "actor.lr": 1e-4,
    }
    many = {"workers": 3, "strategy": "fsdp2", "parallel.offload": True}
    with closing(build_learner(make_config(values | many))) as learner:
        assert_matches_one_worker(learner, values, "ppo", tmp_path)
        learner.save_model(tmp_path / "model")
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


REWARD = """
import os, time

def compute_score(solution_str, **_):
    while os.path.exists(__file__ + ".hang"):
        time.sleep(0.1)
    return len(solution_str) + 10
"""


def test_the_users_reward_runs_on_the_workers_and_a_stuck_step_is_ended(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    values = {"reward.function": f"{tmp_path}/reward.py", "reward.timeout_s": 600, "workers": 2}
    with closing(build_learner(make_config(values))) as learner:
        assert train(learner, 1)[0].reward_min >= 10
        learner._pool._limits = learner._pool._limits.model_copy(update={"timeout_s": 3})
        (tmp_path / "reward.py.hang").touch()
        with pytest.raises(WorkerLost, match="did not finish `collect` within 3 s"):
            learner.collect()
    (tmp_path / "reward.py.hang").unlink()


def test_an_error_in_one_worker_is_raised_as_itself():
    def sabotage(worker):
        if worker._learner._layout.group.rank == 1:
            worker._learner.models.policy.sample = lambda *_, **__: 1 / 0

    with closing(build_learner(make_config({"workers": 2}))) as learner:
        in_workers(learner, sabotage)
        with pytest.raises(ZeroDivisionError):
            learner.collect()


def test_workers_that_find_no_room_give_up():
    taken = ray.util.placement_group([{"CPU": 3}])
    ray.get(taken.ready())
    with pytest.raises(WorkerLost, match="no room for 2 workers within 2 s"):
        build_learner(make_config({"workers": 2, "parallel.placement_timeout_s": 2}))
    ray.util.remove_placement_group(taken)


def test_fsdp2_gathers_in_bfloat16_and_keeps_float32(tmp_path):
    values = {"model.dtype": "bfloat16", **BARE_GRADIENT}
    with closing(build_learner(make_config({**values, "workers": 2, "strategy": "fsdp2"}))) as pair:
        (signals,), (expected,) = train(pair, 1), train(make_learner(values), 1)
        pair.save_model(tmp_path)

        def gathered_dtypes(worker):
            models = worker._learner.models
            with models.layout.whole(models.policy.backbone):
                return {str(weight.dtype) for weight in models.policy.backbone.parameters()}

        assert in_workers(pair, gathered_dtypes) == [{"torch.bfloat16"}] * 2
    assert signals.grad_norm == pytest.approx(expected.grad_norm, rel=0.3)
    saved = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    assert saved.dtype == torch.float32 and not saved.equal(saved.bfloat16().float())
