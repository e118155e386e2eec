"""Memory and time of `autotune train` on many prompts, and slow rewards on several workers."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainer.data.examples import Example
from trainer.rewards.function import FunctionScorer
from trainer.rewards.pool import FunctionPool
from trainer.tasks.arithmetic_model import model_folder

REPORT = Path(__file__).parents[2] / "reports" / "inputs.json"
TOKENS = 175
WORDS = (
    "the",
    "cat",
    "sat",
    "on",
    "a",
    "mat",
    "and",
    "counted",
    "seven",
    "apples",
    "twice",
    "over",
)
SLOW = "import time\ndef compute_score(solution_str):\n    time.sleep(0.2)\n    return 1\n"


def train_on(rows: int, folder: Path, model: str | None) -> dict[str, float]:
    """Two steps. A word is a token to a real model, and a character is one to `arithmetic`'s."""
    rng, data = random.Random(0), folder / f"{rows}.jsonl"
    texts = [" ".join(rng.choices(WORDS, k=TOKENS - 3)) for _ in range(1000)]
    with data.open("w") as file:
        for row in range(rows):
            prompt = f"{row} {texts[row % len(texts)]}"[: None if model else TOKENS]
            file.write(json.dumps({"prompt": prompt, "answer": row % 100}) + "\n")
    settings = ["task=arithmetic", "steps=2", "reward.allow_constant=true", f"data.train={data}"]
    settings += [
        "data.batch_size=4",
        "eval.prompts=16",
        *([f"model.path={model}"] if model else []),
    ]
    program = [sys.executable, "-c", "from autotune.cli.main import main; main()", "train"]
    process = subprocess.Popen([*program, *settings, "--out", str(folder / str(rows))])
    _, status, usage = os.wait4(process.pid, 0)
    if not (folder / str(rows) / "result.json").exists():
        sys.exit(f"the run on {rows} prompts failed with status {status}")
    return {
        "prompts": rows,
        "file_mb": round(data.stat().st_size / 1e6),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
    }


def slow_rewards(workers: int, folder: Path) -> dict[str, float]:
    (folder / "slow.py").write_text(SLOW)
    scorer = FunctionScorer(f"{folder}/slow.py", "reward.function", {}, 30, FunctionPool(workers))
    started = time.perf_counter()
    scores = scorer([Example(messages=(), origin="benchmark")] * 64, [""] * 64)
    assert scores == [1] * 64
    return {"workers": workers, "seconds": round(time.perf_counter() - started, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1000, 200_000, 1_000_000])
    parser.add_argument("--model", help="Another model, whose prompts then have as many words.")
    parser.add_argument("--out", type=Path, default=REPORT)
    options = parser.parse_args()
    model_folder()
    with tempfile.TemporaryDirectory() as name:
        report = {
            "rewards": [slow_rewards(workers, Path(name)) for workers in (1, 8)],
            "data": [train_on(rows, Path(name), options.model) for rows in options.rows],
        }
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
