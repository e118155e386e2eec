"""Logs whose right answer is more than a verdict: a cause, a warning, or advice left unsaid."""

import re
from pathlib import Path
from typing import NamedTuple

from autotune.outside.doctor.advice import advise
from autotune.outside.doctor.doctor import diagnose
from autotune.outside.doctor.words import facts, headline


class Expected(NamedTuple):
    """Model-labelled."""

    verdict: str
    says: str
    """A pattern that the text must hold."""
    never_says: str = "(?!)"
    onset: int | None = None


EXPECTED = {
    "events.out.tfevents.verl-slides-late": Expected("degraded", "amc from.*math from", onset=458),
    "events.out.tfevents.verl-noisy-validation": Expected("healthy", "^Healthy", "alarm"),
    "deepspeed-chat-ppo.log": Expected("healthy", r"^Healthy: reward rose from 0\.\d+ to 4\."),
    "custom-step-of-total.log": Expected("healthy", "^Healthy: reward rose"),
    "made-nan-gradient.log": Expected("stalled", "every update is skipped.*set-up"),
    "made-trl-ppo-kl-climbs.log": Expected("collapsed", r"cause: .*KL went from 0\.1\d* to 9\.9"),
    "made-trl-ppo-negative-kl.log": Expected("healthy", "^Warning: KL .* -40.*generation settings"),
    "made-swift-zero-gradient.jsonl": Expected(
        "stalled", "set-up.*steps 5 to 200", "The reward", 5
    ),
    "made-slime-zero-reward.log": Expected("stalled", "grader may never fire"),
    "made-nemo-engine-gap.log": Expected("healthy", r"^Warning: .* disagree by 0\.4"),
    "made-pasted-table-nan-kl.txt": Expected("healthy", "^Warning: KL was NaN.* every record"),
    "made-host-memory-leak.log": Expected("healthy", "memory grew at every step", "micro.batch"),
    "made-dead-after-one-step.log": Expected("collapsed", "weight sync.*Start again", "Resume", 2),
    "made-thousands-points.csv": Expected("collapsed", "steps 10 to 1490", onset=1100),
}


def answers(folder: Path) -> list[dict]:
    return [_answer(folder / name) for name in EXPECTED if (folder / name).is_file()]


def _answer(path: Path) -> dict:
    expected, diagnosis = EXPECTED[path.name], diagnose(path)
    rows = [f"{label}: {text}" for label, text in facts(diagnosis, advise(diagnosis))]
    extent = f"steps {diagnosis.first_step} to {diagnosis.last_step}"
    text = " ".join([headline(diagnosis), *rows, extent, *(f.severity for f in diagnosis.findings)])
    onset = diagnosis.trouble and diagnosis.trouble.onset_step
    checks = {
        "verdict": diagnosis.verdict == expected.verdict,
        "onset": expected.onset is None or abs((onset or 0) - expected.onset) <= 10,
        "text": re.search(expected.says, text, re.S) and not re.search(expected.never_says, text),
    }
    wrong = ", ".join(name for name, passed in checks.items() if not passed)
    return {"log": path.name, "verdict": diagnosis.verdict, "onset": onset, "wrong": wrong or None}
