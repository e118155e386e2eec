"""Two real Ray workers. Starting them is slow, so each pair serves several tests, in order."""

import ipaddress
import os
import signal
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import ray
import torch
from transformers import AutoModelForCausalLM

from autotune.cluster.connection import ray_cluster
from tests.episodes.test_learning import DIGITS
from tests.learner.support import make_config, make_learner, tensors, train
from tests.parallel.support import BARE_GRADIENT, assert_matches_one_worker, worker_pids
from trainer.build import build_learner
from trainer.errors import InputError, WorkerLost

VALUES = {
    **BARE_GRADIENT,
    # Five prompts and this budget give the workers unequal numbers of micro-batches.
    "data.batch_size": 5,
    "model.max_tokens": 40,
    "kl.placement": "both",
    "kl.controller": "adaptive",
    "reward.normalize": True,
}


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(cpus=2):
        yield


@pytest.fixture(scope="module", params=["ddp", "fsdp2"])
def pair(request, cluster):
    learner = build_learner(make_config({**VALUES, "workers": 2, "strategy": request.param}))
    yield learner
    learner.close()


def test_evaluation_equals_one_workers(pair):
    ours, expected = pair.evaluate("val"), make_learner(VALUES).evaluate("val")
    assert (ours.rewards, ours.samples) == (expected.rewards, expected.samples)
    assert ours.perplexity == pytest.approx(expected.perplexity, rel=1e-4)
    assert pair.rescore({1: expected.samples[1].response}) == (expected.rewards[1],)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_gradients_and_signals_equal_one_workers(pair, algorithm, tmp_path):
    assert_matches_one_worker(pair, VALUES, algorithm, tmp_path)


def test_every_worker_rolls_back(pair, tmp_path):
    good, before, step = pair.snapshot(), pair.evaluate("val"), pair.policy_step
    pair.set_knobs(replace(pair.knobs, lr=0.5))
    train(pair, 2)
    assert pair.evaluate("val").score < before.score
    pair.save(tmp_path, good)
    pair.restore(pair.load_snapshot(tmp_path))
    assert (pair.evaluate("val"), pair.policy_step) == (before, step)
    assert pair.reference_intact()


def test_a_step_is_undone_from_the_weights_alone(pair):
    batch, whole, light = pair.collect(), pair.snapshot(), pair.snapshot(weights_only=True)
    pair.set_knobs(replace(pair.knobs, lr=0.5))
    too_far = pair.update(batch, measure_kl=True).update_kl
    pair.restore(light)
    retried = pair.update(batch, measure_kl=True).update_kl
    pair.restore(whole)
    assert retried == pytest.approx(pair.update(batch, measure_kl=True).update_kl, rel=1e-2)
    assert too_far > 10 * retried


def test_the_saved_model_is_whole(pair, tmp_path):
    pair.save(tmp_path / "state")
    pair.save_model(tmp_path / "model")
    one = make_learner(VALUES)
    one.load(tmp_path / "state")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model").parameters()
    assert all(map(torch.equal, saved, tensors(one, "policy/weight").values()))
    saved = pair.evaluate("val")
    train(pair, 1)
    pair.load_model(tmp_path / "model", 7)
    assert (pair.evaluate("val"), pair.policy_step) == (saved, 7)


def test_bad_input_reaches_the_caller_and_spares_the_workers(pair, tmp_path):
    with pytest.raises(InputError, match="incomplete or damaged"):
        pair.load(tmp_path)
    assert train(pair, 1)[0].grad_norm > 0


def test_workers_free_what_the_caller_dropped(pair):
    for _ in range(3):
        pair.snapshot()
    pair.take_notices()
    counts = [actor.__ray_call__.remote(lambda w: len(w._kept)) for actor in pair._pool.actors]
    assert ray.get(counts) == [0, 0]


def test_workers_listen_on_loopback_only(pair):
    sockets = [one for pid in worker_pids(pair) for one in psutil.Process(pid).net_connections()]
    hosts = {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"}
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts)


def test_a_lost_worker_is_noticed_and_none_is_left_behind(pair, request):
    """The last test of each pair: one is killed and the other frozen."""
    pids = worker_pids(pair)
    killed = request.node.callspec.params["pair"] == "ddp"
    pair._pool._limits = pair._pool._limits.model_copy(update={"heartbeat_s": 5})
    os.kill(pids[1], signal.SIGKILL if killed else signal.SIGSTOP)

    with pytest.raises(WorkerLost, match="Worker 1 died" if killed else "Worker 1 did not answer"):
        train(pair, 1)

    with pytest.raises(WorkerLost):
        pair.collect()
    deadline = time.monotonic() + 60
    while any(map(psutil.pid_exists, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(psutil.pid_exists, pids))


def test_more_workers_than_cores_are_refused(cluster):
    with pytest.raises(InputError, match="`workers` is 3, but there is room for 2"):
        build_learner(make_config({"workers": 3}))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_episodes_and_demonstrations_equal_one_workers(cluster, strategy, tmp_path):
    values = VALUES | DIGITS | {"data.demonstration_column": "answer", "rollout.max_turns": 2}
    values |= {"rollout.n": 2}
    with closing(build_learner(make_config(values | {"workers": 2, "strategy": strategy}))) as many:
        assert_matches_one_worker(many, values, "ppo", tmp_path)
