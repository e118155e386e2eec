import json
import shlex
import signal
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from autotune.cli.doctor import command
from tests.logs.samples import ONSET, healthy, run, verl_console
from tests.logs.test_endings import DONE, OOM, TRACEBACK
from trainer.errors import InputError

MAIN = "from autotune.cli.main import main; main()"


@pytest.fixture
def doctor(tmp_path):
    def doctor(text, *options):
        (tmp_path / "train.log").write_text(text)
        app = typer.Typer()
        app.command()(command)
        return CliRunner().invoke(app, [str(tmp_path / "train.log"), *options])

    return doctor


def test_json_keeps_the_contract_and_torch_is_never_imported(tmp_path):
    (tmp_path / "train.log").write_text(verl_console(run()))
    arguments = [sys.executable, "-X", "importtime", "-c", MAIN, "doctor", "train.log", "--json"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    answer = json.loads(done.stdout)
    assert done.returncode == 3
    assert (answer["format"], answer["records"], answer["ended"]) == ("verl-console", 60, "unknown")
    assert (answer["verdict"], answer["onset_step"], answer["last_good_step"]) == (
        "collapsed",
        41,
        40,
    )
    [alarm] = [finding for finding in answer["findings"] if finding["severity"] == "alarm"]
    assert (alarm["rule"], alarm["step"]) == ("collapse", answer["alarm_step"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "autotune.outside.doctor.doctor" in imported
    assert not imported & {"torch", "numpy", "pandas", "ray", "transformers"}


def test_a_crash_after_good_curves_is_not_a_clean_bill(doctor):
    assert doctor(verl_console(healthy()) + DONE).exit_code == 0
    result = doctor(f"{verl_console(healthy())}{TRACEBACK}{OOM} [bold]\x1b]0;title\x07\n")
    assert result.exit_code == 3
    assert f"{OOM} [bold]" in result.stdout
    assert "\x1b" not in result.stdout
    assert "ppo_micro_batch_size_per_gpu" in result.stdout


def test_it_names_its_keys_and_writes_the_report(doctor, tmp_path):
    result = doctor(verl_console(run()), "-o", str(tmp_path / "report.html"))
    assert "critic/score/mean" in result.stdout
    assert "nats per token" in result.stdout
    assert f"starting at step {ONSET}" in (tmp_path / "report.html").read_text()


def test_findings_fit_80_columns_and_name_no_rule(doctor, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    log = verl_console(run() + healthy(80)[30:])
    findings = json.loads(doctor(log, "--json").stdout)["findings"]
    shown = doctor(log).stdout.rpartition("\n\n")[2]
    assert max(len(finding["message"]) for finding in findings) > 60
    assert max(map(len, shown.splitlines())) <= 80
    for finding in findings:
        assert f"{finding['severity']} {finding['message']}" in " ".join(shown.split())
    assert "_" not in shown


def test_the_page_marks_the_onset_and_the_checkpoint_and_leads_with_what_is_cited(doctor, tmp_path):
    doctor(
        "Saving ckpt/global_step_30\n" + verl_console(run()), "-o", str(tmp_path / "report.html")
    )
    page = (tmp_path / "report.html").read_text()
    data = json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])
    assert data["trials"][0]["marks"] == {"onset": ONSET, "checkpoint": 30}
    assert [panel["signal"] for panel in data["panels"][:2]] == ["reward", "entropy"]
    assert not any(panel["band"] for panel in data["panels"])
    assert 'copyable"><code>trainer.resume_mode=resume_path' in page


def test_the_report_never_overwrites_the_log(doctor, tmp_path):
    result = doctor(verl_console(run()), "-o", str(tmp_path / "train.log"))
    assert isinstance(result.exception, InputError)
    assert (tmp_path / "train.log").read_text() == verl_console(run())


def test_following_tells_the_hook_and_stops_on_ctrl_c(tmp_path):
    (tmp_path / "train.log").write_text(verl_console(run()))
    hook = shlex.join(["sh", "-c", "cat >> events; echo >> events"])
    options = ["--follow", "--json", "--silence", "0.3", "--notify-command", hook]
    with subprocess.Popen(
        [sys.executable, "-c", MAIN, "doctor", "train.log", *options],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert any("silent" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        answer = json.load(process.stdout)
    assert (process.returncode, answer["verdict"]) == (130, "collapsed")
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    assert [event["event"] for event in events] == ["alarm", "alarm"]
    assert "reward fell" in events[0]["text"]
