import pytest

from tests.logs.samples import RAY, bar, healthy, trl_console, verl_console

TRACEBACK = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
    raise KeyError(name)
"""
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
NCCL = (
    "[E ProcessGroupNCCL.cpp:523] [Rank 2] Watchdog caught collective operation timeout: WorkNCCL"
)
RAY_ECHO = f"{TRACEBACK}ray.exceptions.ActorDiedError: The actor died unexpectedly.\n"
SLURM = "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO PREEMPTION ***"
DONE = f"{RAY}\rTraining Progress: 100%|██████████| 60/60 [1:00:00<00:00, 60.00s/it]\n"
FIRST, SECOND = verl_console(healthy()[:30]), verl_console(healthy()[30:])


@pytest.mark.parametrize(
    ("tail", "ended", "quote"),
    [
        ("", "unknown", None),
        (DONE, "finished", None),
        (f"{RAY}(\"Final validation metrics: {{'val-core/acc': 0.5}}\")\n", "finished", None),
        (f"{TRACEBACK}{OOM}\n[rank2]:{NCCL}\n{RAY_ECHO}", "out_of_memory", OOM),
        (
            f"{TRACEBACK}ray.exceptions.RayTaskError(OutOfMemoryError): ray::Worker\n{OOM}\n",
            "out_of_memory",
            OOM,
        ),
        (f"[rank2]:{NCCL}\n{RAY_ECHO}", "communication", NCCL),
        (f"{TRACEBACK}KeyError: 'reward'\n[rank2]:{NCCL}\n", "error", "KeyError: 'reward'"),
        (f"{SLURM}\n*** SIGTERM received at time=1 ***\n{RAY_ECHO}", "preempted", SLURM),
        (
            "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.batch\n",
            "out_of_memory",
            "oom-kill",
        ),
        (
            f"{TRACEBACK}ray.exceptions.RayTaskError(ValueError): ray::f()\nValueError: shapes\n",
            "error",
            "ValueError: shapes",
        ),
        (f"{TRACEBACK}AssertionError\n", "error", "AssertionError"),
        (f"{TRACEBACK}my.module.BadBatch: empty\n", "error", "BadBatch: empty"),
        ("Episode [2/2]: 100%|██| 8/8 [1:00<00:00,  9.70s/it]\n", "finished", None),
        ("Episode [1/2]: 100%|██| 8/8 [1:00<00:00,  9.70s/it]\n", "unknown", None),
        ("Job 'raysubmit_a' failed\n", "error", "failed"),
        (TRACEBACK, "error", "Traceback"),
        (RAY_ECHO, "error", "ActorDiedError"),
        (
            "run.sh: line 4:  811 Segmentation fault      (core dumped) python x.py\n",
            "error",
            "Segmentation",
        ),
        (f"{DONE}{TRACEBACK}{OOM}\n{DONE}", "out_of_memory", OOM),
        (
            f"{DONE}Exception ignored in: <f>\n{TRACEBACK}RuntimeError: killed\n",
            "finished",
            None,
        ),
    ],
    ids=range(20),
)
def test_how_a_job_ended(read, tail, ended, quote):
    diagnosis = read(FIRST + SECOND + tail)
    assert (diagnosis.verdict, diagnosis.ended) == ("healthy", ended)
    assert diagnosis.sound == (quote is None)
    assert quote is None or quote in diagnosis.failure.quote


def test_a_traceback_that_a_worker_caught_is_no_crash_unless_the_driver_dies(read):
    caught = "".join(f"{RAY}{line}\n" for line in [*TRACEBACK.splitlines(), "KeyError: 'x'"])
    diagnosis = read(FIRST + caught)
    assert (diagnosis.ended, diagnosis.sound) == ("unknown", True)
    assert "KeyError: 'x'" in diagnosis.notices[0]
    assert read(FIRST + DONE + caught).ended == "finished"
    assert read(FIRST + caught + RAY_ECHO).failure.quote == "KeyError: 'x'"
    assert read(f"{FIRST}{caught}{TRACEBACK}ValueError: y\n").failure.quote == "ValueError: y"


@pytest.mark.parametrize(
    "tail",
    [
        f"^C{TRACEBACK}KeyboardInterrupt\n{RAY_ECHO}",
        f"{TRACEBACK}KeyboardInterrupt\n",
        f"W0101 api.py:1] Received Signals.SIGINT death signal, shutting down workers\n{RAY_ECHO}",
    ],
    ids=range(3),
)
def test_ctrl_c_is_no_crash(read, tail):
    diagnosis = read(FIRST + tail)
    assert (diagnosis.ended, diagnosis.sound) == ("interrupted", True)
    assert read(f"{FIRST}{TRACEBACK}{OOM}\n{tail}").ended == "out_of_memory"


def test_older_verl_logs_its_final_validation_as_one_more_step(read):
    final = (
        "\"Final validation metrics: {'val/test_score/a': 0.5}\"\nstep:31 - val/test_score/a:0.5\n"
    )
    assert read(FIRST + final).ended == "finished"


def test_the_error_is_given_its_line(read):
    assert read(f"{FIRST}{TRACEBACK}{RAY}{OOM}\n").failure.line == 34


def test_an_error_that_the_run_survived_is_not_a_crash(read):
    diagnosis = read(f"{FIRST}{TRACEBACK}{OOM}\n{SECOND}")
    assert (diagnosis.ended, diagnosis.sound) == ("unknown", True)


def test_a_traceback_at_every_step_does_not_hide_the_real_end(read):
    text = (FIRST + SECOND).replace("\n", f"\n{TRACEBACK}TimeoutError: the checker took 5 s\n")
    assert read(text).ended == "unknown"
    assert read(f"{text}{TRACEBACK}{OOM}\n").failure.quote == OOM


def test_metrics_flushed_after_the_traceback_do_not_undo_it(read):
    text = trl_console(healthy(40), buffered=True)
    at = text.index("{")
    diagnosis = read(f"{text[:at]}{bar(41)}{TRACEBACK}{OOM}\n{text[at:]}")
    assert (diagnosis.records, diagnosis.ended) == (40, "out_of_memory")


def test_a_bar_that_ray_forwards_after_the_traceback_does_not_undo_it(read):
    late = f"{RAY}\rTraining Progress:  50%|█████     | 30/60 [30:00<30:00, 60.00s/it]\n"
    assert read(f"{FIRST}{TRACEBACK}{OOM}\n{late}").ended == "out_of_memory"


def test_trl_has_finished_only_once_it_says_so(read):
    assert read(trl_console(healthy())).ended == "unknown"
    assert (
        read(trl_console(healthy()) + "{'train_runtime': '81', 'epoch': '1'}\n").ended == "finished"
    )


def test_a_job_that_was_launched_again_is_judged_by_its_last_attempt(read):
    text = f"{FIRST}{SLURM}\n{verl_console(healthy()[20:])}{DONE}"
    assert read(text).ended == "finished"


def test_a_crash_before_the_first_step_is_reported_and_never_healthy(read):
    diagnosis = read(f"Loading the model\n{TRACEBACK}{OOM}\n")
    assert (diagnosis.records, diagnosis.verdict, diagnosis.ended) == (
        0,
        "stalled",
        "out_of_memory",
    )
