import json
import math
import subprocess
import sys

import pytest

from autotune.store.lock import is_locked, locked
from autotune.store.run_folder import RunFolder
from trainer.errors import InputError
from trainer.signals import Signals


def test_a_torn_last_line_is_skipped_and_then_replaced(tmp_path):
    folder = RunFolder(tmp_path)
    folder.append_metrics(Signals(step=1, reward=0.5))
    with folder.metrics_path.open("a") as file:
        file.write('{"step": 2, "rew')
    assert folder.read_metrics() == [Signals(step=1, reward=0.5)]
    folder.append_metrics(Signals(step=2, reward=0.25))
    assert [signals.reward for signals in folder.read_metrics()] == [0.5, 0.25]


def test_nan_is_kept_apart_from_not_measured_in_strict_json(tmp_path):
    folder = RunFolder(tmp_path)
    folder.append_metrics(Signals(step=1, reward=math.nan))
    assert json.loads(folder.metrics_path.read_text()) == {"step": 1, "reward": None}
    (signals,) = folder.read_metrics()
    assert math.isnan(signals.reward)
    assert signals.kl is None


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 99, "status": "completed"}')
    with pytest.raises(InputError, match="upgrade autotune"):
        RunFolder(tmp_path).read_result()


HOLD = """
import pathlib, sys
from autotune.store.lock import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_a_live_process_holds_the_lock_and_a_dead_one_does_not(tmp_path):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, tmp_path], stdin=pipe, stdout=pipe
    ) as holder:
        holder.stdout.readline()
        assert is_locked(tmp_path)
        with pytest.raises(InputError, match=f"in use by process {holder.pid}"), locked(tmp_path):
            pass
        holder.kill()
    assert not is_locked(tmp_path)
    with locked(tmp_path):
        assert is_locked(tmp_path)


@pytest.mark.parametrize(
    ("status", "reason", "outcome"),
    [
        ("completed", None, "completed"),
        ("stopped", "pruned: at step 2, its policy was not healthy", "pruned"),
        ("stopped", "Reward collapsed; stopped.", "stopped"),
        ("failed", "OSError: [Errno 28] No space left on device", "disk_full"),
        ("failed", "ValueError: no", "failed"),
    ],
)
def test_a_result_from_before_outcomes_were_recorded_gets_one(tmp_path, status, reason, outcome):
    (tmp_path / "result.json").write_text(json.dumps({"status": status, "reason": reason}))
    assert RunFolder(tmp_path).read_result().outcome == outcome
