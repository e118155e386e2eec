import json
import math
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.config.loading import dump_config, load_run_config
from autotune.outside.doctor.page import Curves
from autotune.report.html import write_report
from autotune.report.html.curves import curves_of, thin
from autotune.report.html.short_config import short_config
from autotune.report.html.trials import discarded
from autotune.store.run_records import Incident
from autotune.store.study_records import Comparison, Range
from tests.report.folders import add_rollouts, confirm, make_run, make_study, signals, varied_trials
from trainer.errors import InputError


def page_data(path):
    return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text(), re.S)[1])


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=300), st.integers(4, 60))
def test_thinning_keeps_the_ends_and_the_extremes(values, most):
    values = np.array(values)
    kept = thin(values, most)
    assert len(kept) <= most
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert (np.diff(kept) > 0).all()
    assert (values[kept].min(), values[kept].max()) == (values.min(), values.max())


def test_spikes_and_non_finite_steps_survive_thinning():
    odd = {137: 5.0, 480: -3.0, 700: math.nan, 911: 4.0}
    curves = Curves()
    for n in range(1, 1001):
        curves.add(signals(n, 1000, **({"kl": odd[n]} if n in odd else {})))
    curve = curves_of(curves, points=600)["kl"]
    assert len(curve.steps) < 100
    assert {(137, 5.0), (480, -3.0), (911, 4.0)} <= set(zip(curve.steps, curve.values, strict=True))
    assert curve.broken == [700]


def test_a_damaged_curve_is_named_and_the_rest_is_shown(tmp_path):
    study = make_study(tmp_path / "s", varied_trials(3))
    with study.run(1).metrics_path.open("a") as metrics:
        metrics.write("{not json\n")
    page = write_report(study, tmp_path / "r.html")
    assert "trials/001/metrics.jsonl" in page.read_text()
    assert [trial["last_step"] for trial in page_data(page)["trials"]] == [12] * 3


def test_the_command_ranks_parameters_without_importing_scikit_learn(tmp_path):
    study = make_study(tmp_path / "s", varied_trials(12))
    code = "from autotune.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", code, "report", study.path, "-o", "r.html"]
    imported = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stderr
    assert b"optuna.importance" in imported and b"sklearn.base" not in imported
    assert page_data(tmp_path / "r.html") == page_data(write_report(study, tmp_path / "in.html"))


def test_every_named_measure_has_a_curve(tmp_path):
    study = make_study(tmp_path / "s", [{}, {}])
    names = ["reward/format", "val_reward/format", "score/gsm8k", "pass@4", "pass@16"]
    named = dict.fromkeys([*names, "error/score/gsm8k"], 0.5)
    study.run(1).append_metrics(signals(13, 12, named=named, forgetting=1.2))
    data = page_data(write_report(study, tmp_path / "r.html"))
    assert [panel["signal"] for panel in data["panels"]][6:12] == [*names, "forgetting"]
    curves = data["trials"][1]["curves"]
    assert [curves[name]["values"] for name in [*names, "forgetting"]] == [[0.5]] * 5 + [[1.2]]
    assert "error/score/gsm8k" not in curves


def test_stretches_that_were_taken_back_are_merged():
    def incident(step, action, restored_to=None):
        return Incident(step=step, rule="r", action=action, message="", restored_to=restored_to)

    incidents = [incident(2, "undo"), incident(5, "adjust"), incident(9, "undo")]
    assert discarded([*incidents, incident(12, "rollback", 7)]) == [(1, 2), (7, 12)]


def test_axes_place_every_kind_of_range():
    assert Range(low=1e-6, high=1e-2, log=True).place(1e-5) == pytest.approx(0.25)
    assert Range(low=1, high=3).place(4) is None
    assert Range(choices=[64, 16]).place(16) == 0.25
    assert Range(choices=[[-1.0, 1.0], None]).place(None) == 0.75


def test_the_report_finds_the_parameter_that_matters(tmp_path):
    study = make_study(tmp_path / "s", varied_trials(30, steps=4))
    view = page_data(write_report(study, tmp_path / "r.html"))["study"]
    assert next(iter(view["importance"])) == "actor.lr"
    *_, highest = view["stability"]["rows"]["actor.lr"]
    assert highest["label"] == "1.78e-4 to 0.001" and highest["unstable"] == highest["trials"] > 0


def test_a_shared_page_holds_no_secret_and_no_local_path(tmp_path):
    run = make_run(tmp_path / "run", config={"notify": {"webhook": "http://127.0.0.1/s3cret"}})
    add_rollouts(run, said="my api_key=s3cret42")
    page = write_report(run, tmp_path / "r.html").read_text()
    assert "seed: 3" in page
    assert "s3cret" not in page
    assert str(tmp_path) not in page
    command = ["sweep", "space.yaml", "steps=3", "outside.env.TOKEN=s3cret"]
    study = make_study(tmp_path / "s", [{}], command=command)
    page = write_report(study, tmp_path / "r.html").read_text()
    assert "autotune sweep space.yaml steps=3 " in page
    assert "outside.env.TOKEN=&lt;hidden&gt;" in page
    assert "s3cret" not in page


def test_long_text_and_many_incidents_are_cut_but_the_rollback_stays(tmp_path):
    run = make_run(tmp_path / "run", rollback=True, said="word " * 100_000 + "end")
    for _ in range(700):
        run.append_incident(Incident(step=1, rule="kl_low", action="note", message="low"))
    [trial] = page_data(write_report(run, tmp_path / "r.html"))["trials"]
    assert (trial["events"][-1]["kind"], trial["events_left_out"]) == ("rollback", 201)
    response = trial["moments"]["at the start"][0]["response"]
    assert len(response) < 5000
    assert response.endswith("end (start)")


@pytest.mark.parametrize(
    "settings",
    [
        ["task=sentiment", "preset=aggressive", "kl.target=0.05"],
        ["task=sentiment", "algorithm=grpo", "rollout.n=2", "rollout.stop=['a: b']"],
        ["model.path=some/model", "data.train=p.jsonl", "reward.function=r.py:f"],
    ],
)
def test_the_short_config_repeats_the_whole(tmp_path, settings):
    config = load_run_config(None, settings)
    (tmp_path / "best.yaml").write_text(dump_config(config, tmp_path))
    short = short_config(tmp_path / "best.yaml", ["actor.lr"])
    (tmp_path / "short.yaml").write_text(short.yaml)
    assert len(short.yaml.splitlines()) < 20
    assert "actor.lr=" in short.overrides
    assert load_run_config(None, shlex.split(short.overrides)) == config
    assert load_run_config(tmp_path / "short.yaml") == config


def test_each_trial_says_why_it_was_pruned_lost_or_won(tmp_path):
    unhealthy = {"score": 0.96, "healthy": False, "problems": ["its text is repetitive"]}
    study = make_study(
        tmp_path / "s", [{"score": 0.78}, {"score": 0.8}, {"state": "pruned"}, unhealthy]
    )
    tie = {"error": 0.03, "paired": True, "decided_by": "drift"}
    comparisons = [
        Comparison(rival=1, score=0.78, rival_score=0.8, **tie),
        Comparison(rival=0, score=0.8, rival_score=0.78, **tie),
        Comparison(rival=1, step=6, score=0.4, rival_score=0.6, error=0.02, paired=False),
    ]
    for trial, comparison in zip(study.read_trials(), comparisons, strict=False):
        study.write_trial(trial.model_copy(update={"comparison": comparison}))
    won, lost, pruned, barred = (
        trial["why"] for trial in page_data(write_report(study, tmp_path / "r.html"))["trials"]
    )
    assert re.match(r"Won: .*0.780.*within noise.*lowest KL won.*cannot win: .*1 unhealthy", won)
    assert re.match(r"Lost to trial 0: .*within noise", lost)
    assert re.match(r"Pruned at step 6: .*0.400, against trial 1's 0.600.*beyond noise", pruned)
    assert pruned.endswith("The best is trial 0.")
    assert barred == "It cannot win, whatever its score: its text is repetitive."


def test_a_loser_is_set_against_the_winner_and_not_the_top_scorer(tmp_path):
    scores = [0.78, 0.8, 0.79, 0.5]
    study = make_study(tmp_path / "s", [{"score": score} for score in scores])
    trials = study.read_trials()
    for trial, rival in zip(trials, [trials[1], trials[2], trials[1], trials[1]], strict=True):
        seen = Comparison(
            rival=rival.number,
            score=trial.score,
            rival_score=rival.score,
            error=0.03,
            paired=True,
            decided_by="drift" if trial.score > 0.5 else "score",
        )
        study.write_trial(trial.model_copy(update={"comparison": seen}))
    _, *losers = page_data(write_report(study, tmp_path / "r.html"))["trials"]
    for loser, score in zip(losers, scores[1:], strict=True):
        start = f"Lost to trial 0: its validation score was {score:.3f}, against trial 0's 0.780."
        assert loser["why"].startswith(start)
        assert set(re.findall(r"trial (\d)", loser["why"])) == {"0"}
    assert losers[0]["why"].endswith("the lowest KL won.")
    assert "beyond noise" in losers[2]["why"]
    confirm(study, {0: 0.7, 1: 0.8}, winner=1)
    first, _, third, _ = page_data(write_report(study, tmp_path / "r.html"))["trials"]
    assert first["why"].startswith("Lost to trial 1: on fresh seeds, its mean test score was 0.700")
    assert third["why"].endswith("against trial 1's 0.800. It was not rerun on fresh seeds.")


def run_at(path, rates, **result):
    run = make_run(path, steps=0, lr=3.4e-5, **result)
    for step, rate in enumerate(rates, start=1):
        run.append_metrics(signals(step, len(rates), lr=rate))
    return page_data(write_report(run, path / "r.html"))["trials"][0]


@pytest.mark.parametrize(
    ("rates", "settled", "shown"),
    [
        ([3.4e-5] * 3, None, None),
        ([3.4e-5, 1.4e-6, 3.4e-5], None, ["3.4e-5", "in force 1.4e-6 to 3.4e-5"]),
        ([1e-6] * 3, None, ["3.4e-5", "in force 1e-6"]),
        ([3.4e-5, 1e-5], 1e-5, ["3.4e-5", "settled at 1e-5", "in force 1e-5 to 3.4e-5"]),
        # A release stored the ceiling as settled, which no step was taken at.
        ([1.5e-5, 6e-6], 1.6e-5, ["3.4e-5", "in force 6e-6 to 1.5e-5"]),
    ],
)
def test_a_rate_that_moved_is_never_shown_as_untouched(tmp_path, rates, settled, shown):
    trial = run_at(tmp_path, rates, settled={"actor.lr": settled} if settled else {})
    assert trial["settings"].get("actor.lr") == shown


def test_a_torn_last_line_is_read_past(tmp_path):
    run = make_run(tmp_path / "run", ended=False)
    with run.metrics_path.open("a") as file:
        file.write('{"step": 13, "rew')
    assert page_data(write_report(run, tmp_path / "r.html"))["trials"][0]["last_step"] == 12


@pytest.mark.parametrize("out", ["", "config.yaml", "config.yaml/r.html"])
def test_a_bad_output_path_is_refused_and_nothing_is_lost(tmp_path, out):
    run = make_run(tmp_path)
    config = run.config_path.read_text()
    with pytest.raises(InputError, match=re.escape(str(tmp_path / out))):
        write_report(run, tmp_path / out)
    assert run.config_path.read_text() == config
