import pytest

from autotune.outside.doctor.follow import follow as follow_log
from autotune.outside.logs.records import Recorder
from tests.logs import samples
from tests.logs.samples import healthy, run, verl_console
from tests.logs.test_endings import DONE, OOM, TRACEBACK


def follow(path, writes, until_s=10_000, silence_s=None):
    """Follow `path` on a made-up clock. `writes` maps a second to what the file holds by then."""
    now, told = [0.0], []

    def sleep(seconds):
        now[0] += 4 * seconds
        if now[0] in writes:
            path.write_text(writes[now[0]], newline="")

    path.write_text(writes[0], newline="")
    diagnosis = follow_log(
        path,
        Recorder,
        lambda finding: (
            told.append((now[0], finding.rule)) if finding.severity == "alarm" else None
        ),
        silence_s,
        stopped=lambda: now[0] >= until_s,
        clock=lambda: now[0],
        sleep=sleep,
    )
    return diagnosis, told, now[0]


@pytest.mark.parametrize("write", [verl_console, samples.csv, samples.trainer_state])
def test_an_alarm_comes_while_the_job_runs(tmp_path, write):
    writes = {0: ""} | {step: write(run(step)) for step in range(1, 61)}
    diagnosis, told, _ = follow(tmp_path / "log", writes, until_s=70)
    assert told == [(diagnosis.trouble.step, "collapse")]
    assert diagnosis.records == 60


def test_half_a_line_waits_for_the_rest(tmp_path):
    text = verl_console(healthy()) + DONE
    writes = {second: text[: 997 * second] for second in range(len(text) // 997 + 2)}
    diagnosis, told, seconds = follow(tmp_path / "log", writes)
    assert (diagnosis.records, diagnosis.ended, told) == (60, "finished", [])
    assert seconds < len(writes) + 5


def test_silence_is_judged_by_the_jobs_own_pace(tmp_path):
    writes = {20 * step: verl_console(healthy(step + 1)) for step in range(6)}
    diagnosis, told, _ = follow(tmp_path / "log", writes, until_s=400)
    assert told == [(200, "silent")]
    assert "silent" in [finding.rule for finding in diagnosis.findings]


def test_chatter_does_not_break_a_silence(tmp_path):
    writes = {second: verl_console(healthy(9)) + "still here\n" * second for second in range(30)}
    assert follow(tmp_path / "log", writes, until_s=30, silence_s=10)[1] == [(10, "silent")]


def test_it_outlasts_a_traceback_that_the_job_survives(tmp_path):
    first = f"{verl_console(healthy(9))}{TRACEBACK}TimeoutError\n"
    writes = {0: first, 20: f"{first}{verl_console(healthy(20)[9:])}{TRACEBACK}{OOM}\n"}
    diagnosis, _, seconds = follow(tmp_path / "log", writes, silence_s=30)
    assert (diagnosis.records, diagnosis.ended) == (20, "out_of_memory")
    assert seconds < 25


def test_a_file_that_a_new_launch_emptied_is_read_again(tmp_path):
    writes = {0: samples.verl_jsonl(run()), 5: samples.verl_jsonl(healthy(20))}
    diagnosis, _, _ = follow(tmp_path / "log", writes, until_s=10)
    assert (diagnosis.records, diagnosis.verdict) == (20, "healthy")
