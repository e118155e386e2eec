import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from autotune.cluster.machine import Node
from autotune.config.changes import parse_changes
from autotune.config.search_settings import Budget
from autotune.search.budget import check_budget
from autotune.search.placement import Placement, place
from autotune.search.plan import make_plan
from autotune.search.ray_tune.actor import TrialActor
from benchmarks.speed.random_model import QWEN_SHAPE
from tests.search.support import plan_of, space_of
from trainer.errors import InputError
from trainer.footprint import GB
from trainer.models.config import GPU_SHARE_VARIABLE
from trainer.tasks.defaults import DEVICE_DEFAULTS

LAPTOP = [Node(8, 0, 32 * GB)]
SERVER = [Node(32, 4, 256 * GB)]


@pytest.mark.parametrize(
    ("nodes", "base", "resources", "runs", "expected"),
    [
        (LAPTOP, {}, {}, 20, Placement(1, 0, 8)),
        (LAPTOP, {}, {}, 2, Placement(4, 0, 2)),
        (LAPTOP, {}, {"cpus": 3}, 20, Placement(3, 0, 2)),
        (LAPTOP, {"workers": 2}, {"concurrent": 2}, 20, Placement(2, 0, 2)),
        ([Node(8, 0, 5 * GB)], {}, {}, 20, Placement(4, 0, 2)),
        (SERVER, {}, {}, 20, Placement(8, 1, 4)),
        (SERVER, {}, {"gpus": 0.3}, 20, Placement(2, 0.3, 12)),
        (SERVER, {"model.device": "cpu"}, {}, 4, Placement(8, 0, 4)),
        (SERVER * 2, {"workers": 8}, {}, 20, Placement(8, 1, 1)),
        (SERVER * 2, {"command": ["train", "{actor.lr}"]}, {"gpus": 3}, 9, Placement(32, 3, 2)),
    ],
)
def test_the_machine_is_divided(tmp_path, nodes, base, resources, runs, expected):
    assert place(space_of(tmp_path, base=base, resources=resources), nodes, runs) == expected


@pytest.mark.parametrize(
    ("nodes", "base", "resources", "message"),
    [
        (LAPTOP, {"model.device": "cuda"}, {}, "cannot fit this machine"),
        (LAPTOP * 2, {}, {"cpus": 9}, "cannot fit the cluster's 2 nodes"),
        (SERVER, {"workers": 8}, {}, "needs 8 worker"),
        (SERVER, {}, {"gpus": 2}, "set workers=2"),
        (SERVER, {"workers": 2}, {"gpus": 0.5}, "cannot share a GPU"),
    ],
)
def test_a_trial_that_could_never_start_is_refused(tmp_path, nodes, base, resources, message):
    with pytest.raises(InputError, match=message):
        place(space_of(tmp_path, base=base, resources=resources), nodes, 8)


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("500", Budget(500, "steps")),
        ("2e3 steps", Budget(2000, "steps")),
        ("90min", Budget(1.5, "hours")),
        ("6H", Budget(6, "hours")),
        ("48 GPU-hours", Budget(48, "gpu-hours")),
    ],
)
def test_budgets_are_read(text, budget):
    assert Budget.parse(text) == budget


@pytest.mark.parametrize("text", ["", "0", "-3h", "1e999", "3 days", "h"])
def test_what_is_no_budget_is_refused(text):
    with pytest.raises(InputError, match="is not a budget"):
        Budget.parse(text)


def test_a_choice_that_can_never_run_is_named(tmp_path):
    space = space_of(tmp_path, {"watchdog.mode": ["auto", "off"]}, {"actor.lr": "auto"})
    (why,) = space.choices_that_cannot_run()
    assert why.startswith("watchdog.mode=off, since `actor.lr: auto`")


@pytest.mark.parametrize(("mode", "kind"), [("auto", str), ("observe", float)])
def test_a_chosen_trial_without_a_rate_gets_one_that_its_mode_allows(tmp_path, mode, kind):
    own = {"task": None, "model.path": "gpt2", "data.train": "a.csv", "reward.grader": "exact"}
    (chosen,) = make_plan(space_of(tmp_path, base=own), tries=[f"watchdog.mode={mode}"]).tries
    assert isinstance(chosen.params["actor.lr"], kind)


@pytest.mark.parametrize(
    ("trials", "how"),
    [
        (3, "spread evenly (Sobol)"),
        (4, "spread evenly (Sobol) for 3 trials, then guided by the results so far (gp)"),
    ],
)
def test_a_sampler_is_named_only_if_it_gets_a_trial(tmp_path, trials, how):
    assert f"Values are {how}" in plan_of(tmp_path, trials=trials, baselines=[]).describe("here")


def test_a_budget_must_leave_room_for_a_trial_and_its_confirmation(tmp_path):
    check_budget(plan_of(tmp_path, budget=20), None)
    with pytest.raises(InputError, match="one trial takes 8, and --confirm keeps 72 more"):
        check_budget(plan_of(tmp_path, budget=20, confirm=True), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": {"rollout.n": [2, 4]}}, "needs a parameter that can change"),
        ({"parameters": {"steps": [8, 16], "kl.coef": [0, 1]}}, "steps cannot be swept"),
        ({"base": {"command": ["train", "{actor.lr}"]}}, "which a `command` cannot do"),
        ({"trials": 1}, "needs two trials"),
        ({"parameters": {"actor.lr": ["auto", 1e-3]}}, "`auto` cannot be one of them"),
    ],
)
def test_population_training_refuses_what_it_cannot_do(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, scheduler="pbt", **options)


@pytest.mark.parametrize("text", ["actor.lr=1", "3:steps=9", "3:actor.lr=0", "3:actor.epochs=1.5"])
def test_a_bad_change_is_refused(text):
    with pytest.raises(ValueError):
        parse_changes([text])


def test_trials_are_planned_with_their_snapshots(tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps({**QWEN_SHAPE, "dtype": "bfloat16"}))
    (model / "model.safetensors").touch()
    space = space_of(tmp_path, base={"model.path": str(model), "algorithm": "grpo"})
    # 6 GB of state: a copy for undo, one on its way to disk, the model as read, and the process.
    short_of_memory = place(space, [Node(32, 8, 64 * GB)], 20)
    assert short_of_memory.slots == 4 and "14.9 GB of memory" in str(short_of_memory)
    short_of_disk = place(space, SERVER, 20, disk_bytes=200e9)
    assert short_of_disk.slots == 2 and "88.3 GB of disk" in str(short_of_disk)


def test_a_head_nodes_cpu_sizes_are_not_sent_to_gpus(tmp_path):
    toy = {"task": "gsm8k", "model.path": DEVICE_DEFAULTS["gsm8k"]["cpu"]["model.path"]}
    with pytest.raises(InputError, match=r"model\.device=cuda"):
        place(space_of(tmp_path, base=toy), SERVER, 8)
    meant = space_of(tmp_path, base={"task": "gsm8k", "model.device": "cuda"})
    assert meant.base.model.path == "Qwen/Qwen2.5-0.5B-Instruct"


@pytest.mark.parametrize(("gpus", "visible", "share"), [(0, "", "1"), (0.25, "0", "0.25")])
def test_a_trial_sees_only_its_share_of_the_gpus(gpus, visible, share):
    with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": "0", GPU_SHARE_VARIABLE: "1"}):
        TrialActor.setup(SimpleNamespace(), {"bundles": [{"CPU": 1, "GPU": gpus}]})
        assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
        assert os.environ[GPU_SHARE_VARIABLE] == share
