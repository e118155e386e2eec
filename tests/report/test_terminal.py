import json
import math
import os
import pty
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from autotune.cli import report, sweep
from autotune.report import live, progress, summary
from autotune.report.live import live_view
from autotune.report.summary import print_summary, status_json
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident, Shift
from autotune.store.study_records import Comparison
from autotune.watchdog.rules import RULES, title_of
from tests.report.folders import add_trial, make_run, make_study, signals, varied_trials
from trainer.errors import InputError
from trainer.interface import Sample


def test_status_json_keeps_the_contract(tmp_path):
    trials = [{}, {"state": "pruned"}, {"state": "failed"}, {"state": "running"}, {"kl": math.nan}]
    status = json.loads(status_json(make_study(tmp_path, trials)), parse_constant=pytest.fail)
    states = [trial["state"] for trial in status["trials"]]
    assert states == ["complete", "pruned", "failed", "running", "complete"]
    assert status["best"] == status["trials"][0]
    assert {"number", "state", "params", "score", "healthy"} <= status["best"].keys()


def test_status_json_of_a_run(tmp_path):
    good = json.loads(status_json(make_run(tmp_path / "good")))
    assert good["trials"] == [good["best"]]
    assert good["result"]["status"] == "completed"
    assert json.loads(status_json(make_run(tmp_path / "bad", healthy=False)))["best"] is None


def test_status_imports_nothing_heavy(tmp_path):
    make_study(tmp_path, [{}])
    code = "from autotune.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", code, "status", tmp_path, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["best"]["number"] == 0
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "pydantic" in imported
    assert not imported & {"torch", "ray", "optuna", "mlflow", "pandas", "numpy", "plotly"}


def test_report_puts_several_folders_side_by_side(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "a")
    make_study(tmp_path / "b", [{}])
    report.command([Path("a"), Path("b"), tmp_path / "a"])
    assert "<h1>No clear winner. a is level with b" in Path("reports/a-vs-b.html").read_text()


@pytest.mark.parametrize(
    ("study", "page"), [("studies/a", "here/reports/a.html"), ("../far/a", "far/a/report.html")]
)
def test_a_sweeps_report_goes_where_its_study_is_kept(tmp_path, monkeypatch, study, page):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    sweep._conclude(make_study(Path(study), [{}]).path)
    assert list(tmp_path.rglob("*.html")) == [tmp_path / page]


def test_a_damaged_config_is_named(tmp_path):
    run = make_run(tmp_path)
    run.write_config("actor:\n\tlr: 1\n")
    with pytest.raises(InputError, match=r"config.yaml:2"):
        print_summary(run)


def test_markup_and_escapes_stay_text(tmp_path, capsys):
    reason = "[/bold] [red]:smile: \x1b[2J"
    print_summary(make_run(tmp_path, status="failed", reason=reason))
    out = capsys.readouterr().out
    assert "[/bold] [red]:smile:" in out
    assert "\x1b" not in out


def test_a_long_table_is_cut_but_keeps_the_best(tmp_path, capsys):
    print_summary(make_study(tmp_path, varied_trials(25, steps=2)))
    out = capsys.readouterr().out
    assert " best " in out.splitlines()[2]
    assert "5 more trials" in out


def test_plain_lines_tell_each_event_once_and_skip_old_news(tmp_path, capsys):
    study = make_study(tmp_path, [{"rollback": True}], asked=3)
    with live_view(study):
        add_trial(study, 1, rollback=True)
        add_trial(study, 2, state="failed")
    assert capsys.readouterr().out.splitlines() == [
        "trial 1, step 6: Reward fell from 0.61 to 0.08; rolled back (a fine film).",
        "trial 1 healthy: 12 steps, validation 0.800, KL 0.200, 1 intervention",
        "trial 2 failed: 1 step (out of memory)",
    ]


def test_what_decided_something_is_printed_and_counted_and_a_threshold_is_not(tmp_path, capsys):
    run = make_run(tmp_path, ended=False)
    events = [
        ("kl_high", "adjust", {"kl_coef": 0.0015}),
        ("entropy_low", "note", {}),
        ("kl_relaxed", "adjust", {"kl_coef": 0.001}),
        ("kl_unsteady", "adjust", {"lr": 1e-5}),
        ("user_set", "adjust", {"kl_coef": 0.1}),
        ("step_guard", "undo", {}),
        ("checkpoint", "note", {}),
    ]
    with live_view(run):
        for rule, action, knobs in events:
            run.append_incident(
                Incident(step=3, rule=rule, action=action, message=rule, knobs_after=knobs)
            )
    told = re.findall(r"^step 3: (\w+)", capsys.readouterr().out, re.M)
    assert told == ["kl_unsteady", "user_set", "step_guard", "checkpoint"]
    print_summary(run)
    deeds = f"undid 1 step (update size) and adjusted settings twice ({title_of('kl_unsteady')}, "
    assert deeds in capsys.readouterr().out
    assert [name for name in RULES if "_" in title_of(name)] == []


def test_a_sweeps_lines_hold_no_note_and_its_highest_score_never_falls(tmp_path):
    study = make_study(tmp_path, [{"score": 0.82}, {"score": 0.8}, {"state": "running"}])
    study.run(2).append_incident(Incident(step=4, rule="entropy_low", action="note", message="."))
    close = Comparison(
        rival=0, score=0.8, rival_score=0.82, error=0.1, paired=True, decided_by="drift"
    )
    study.write_trial(study.read_trials()[1].model_copy(update={"comparison": close}))
    now = progress.Watcher(study).poll()
    assert now.overview.best.number == 1
    assert live._status(now) == "2 of 3 trials ended, highest score 0.820"
    line = live._run_line(now.running[0], now.overview)
    assert re.fullmatch(r"trial 2, step 12/12: reward \S+, last validation 0.800, KL \S+", line)


def test_a_runs_summary_fits_half_a_screen(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long = Sample("A long prompt. " * 99, "A long response. " * 99, 0.5)
    shift = Shift(prompts=9, before=long, after=long)
    run = make_run(tmp_path / "run", rollback=True, forgetting=1.2, fixed=shift, broke=shift)
    run.model_path.mkdir()
    monkeypatch.setattr(summary, "_PIPE_WIDTH", 100)
    print_summary(run)
    lines = capsys.readouterr().out.splitlines()
    labels = [found[1] for line in lines if (found := re.match(r"  (\w+)  ", line))]
    assert labels == ["Score", "Fixed", "Broke", "Cost", "Watchdog", "Settings"]
    assert len(lines) <= 24


def test_a_damaged_folder_cannot_fail_the_run(tmp_path, capsys):
    run = make_run(tmp_path, ended=False)
    run.metrics_path.write_text("not json\n")
    with live_view(run), live_view(RunFolder(tmp_path / "not yet")):
        pass
    assert capsys.readouterr() == ("", "")


def test_time_left_follows_the_pace(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    running = {"state": "running", "steps": 2, "config": {"steps": 10}}
    study = make_study(tmp_path, [{"steps": 10}, running], asked=4)
    watcher = progress.Watcher(study)
    assert watcher.poll().left_s is None
    for step in (3, 4, 5):
        study.run(1).append_metrics(signals(step, 10))
    clock[0] = 6.0
    assert watcher.poll().left_s == (5 + 2 * 10) * 2.0


NOISY_RUN = textwrap.dedent("""
    import os, subprocess, sys
    from pathlib import Path
    from autotune.report import live, quiet
    from autotune.store.study_folder import StudyFolder

    study = StudyFolder(Path(sys.argv[1]))
    with quiet.log_to(study.log_path), live.live_view(study):
        print("noise from Python")
        os.write(2, b"noise from C")
        subprocess.run(["sh", "-c", "echo noise from a child $HF_HUB_DISABLE_PROGRESS_BARS"])
        quiet.say("for [the] user")
    print("afterwards")
""")


def test_the_view_reaches_the_terminal_while_noise_goes_to_the_log(tmp_path):
    study = make_study(tmp_path, [{}, {"state": "running", "rollback": True}], asked=3)
    ours, theirs = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "80", "LANG": "C.UTF-8"}
    command = [sys.executable, "-c", NOISY_RUN, tmp_path]
    subprocess.run(command, stdout=theirs, stderr=theirs, env=environment, check=True)
    os.close(theirs)
    screen = b""
    while b"afterwards" not in screen:
        screen += os.read(ours, 65536)
    os.close(ours)
    shown = ["12/12", "0.800", "highest score 0.800", "for [the] user"]
    assert [text for text in shown if text not in screen.decode()] == []
    assert b"noise" not in screen
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", screen.decode()).splitlines()
    assert max(map(len, lines)) <= 80
    log = study.log_path.read_text()
    assert all(f"noise from {source}" in log for source in ("Python", "C", "a child 1"))
