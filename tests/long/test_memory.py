"""`autotune plan` against the peak memory of `autotune train` on a CPU. `-s` prints the ratios."""

import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.models.sized import GRPO, LORA, PPO, shape, sized_run
from tests.search.processes import AUTOTUNE

PYTHIA_14M = "gpt_neox", shape(50304, 128, 512, 6, 4, 4, tie_word_embeddings=False)
SMOLLM_135M = "llama", shape(49152, 576, 1536, 30, 9, 3)
EVERY_SNAPSHOT = {"steps": 16}
SHORT = {"steps": 2}
# In a short run, whether the last step is kept as the best is a quarter of all the memory.
UNGUARDED = {"watchdog.mode": "off"}
UNTRACKED = {"tracking": []}
# The model; responses, and the tokens of a prompt and of a response; other settings.
RUNS = {
    "14M, grpo": (PYTHIA_14M, 32, 16, 16, GRPO | EVERY_SNAPSHOT),
    "14M, ppo": (PYTHIA_14M, 16, 16, 16, PPO | EVERY_SNAPSHOT | UNTRACKED),
    "14M, grpo, lora": (PYTHIA_14M, 32, 32, 32, GRPO | LORA | SHORT | UNTRACKED),
    "135M, grpo": (SMOLLM_135M, 4, 16, 4, GRPO | SHORT | UNTRACKED | UNGUARDED),
    "135M, grpo, lora": (SMOLLM_135M, 16, 56, 8, GRPO | LORA | SHORT | UNTRACKED),
}


def peak_bytes(process):
    """The sum of the greatest resident sizes of the process and its helpers."""
    peaks = {}
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            for one in (process, *process.children(recursive=True)):
                status = Path(f"/proc/{one.pid}/status").read_text()
                for kilobytes in re.findall(r"VmHWM:\s*(\d+)", status):
                    peaks[one.pid] = 1024 * int(kilobytes)
        time.sleep(0.2)
    return sum(peaks.values())


@pytest.mark.parametrize("name", RUNS)
def test_the_plan_is_within_a_fifth_of_the_peak(name, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(json.dumps(sized_run(tmp_path, *RUNS[name]) | {"model.device": "cpu"}))
    planned = json.loads(subprocess.check_output([AUTOTUNE, "plan", config, "--json"]))
    with psutil.Popen(
        [AUTOTUNE, "train", config, "--out", tmp_path / "run"], stdout=subprocess.DEVNULL
    ) as process:
        peak_gb = peak_bytes(process) / 2**30
    assert process.returncode == 0
    print(f"{name}: {planned['host_gb'] / peak_gb:.2f} of {peak_gb:.2f} GB")
    assert 0.8 < planned["host_gb"] / peak_gb < 1.2
