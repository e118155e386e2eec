"""The doctor against labelled logs, as they are and as poorer logs would show the same runs."""

import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.doctor.doctor import diagnose
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.sources import read_log
from trainer.signals import Signals

Alteration = Callable[[list[Signals]], list[Signals]]


def _reward_only(records, scale=1.0, offset=0.0):
    return [
        Signals(r.step, reward=r.reward * scale + offset) for r in records if r.reward is not None
    ]


def _resumed(records):
    half = len(records) // 2
    return records[:half] + records[half - len(records) // 10 :]


ALTERATIONS: dict[str, Alteration] = {
    "reward column only": _reward_only,
    "reward in percent": lambda records: _reward_only(records, 100),
    "reward shifted below zero": lambda records: _reward_only(records, 4, -6),
    "reward shifted by 100": lambda records: _reward_only(records, 1, 100),
    "every 2nd record": lambda records: records[::2],
    "every 3rd record": lambda records: records[::3],
    "no entropy or length": lambda records: [
        replace(r, entropy=None, response_tokens=None, truncated=None) for r in records
    ],
    "resumed from a tenth earlier": _resumed,
}


@dataclass(frozen=True)
class Case:
    path: Path
    label: str
    onset: int | None
    records: list[Signals]
    diagnosis: Diagnosis

    def is_right(self, records: list[Signals], diagnosis: Diagnosis) -> bool:
        """The verdict matches, and an onset is within 10 steps or 3 records of the label's."""
        if diagnosis.verdict != self.label or self.onset is None:
            return diagnosis.verdict == self.label
        every = records[-1].step - records[-2].step
        return abs(diagnosis.trouble.onset_step - self.onset) <= max(10, 3 * every)


def load(folder: Path) -> list[Case]:
    cases = []
    for entry in json.loads((folder / "index.json").read_text()):
        path, records = folder / entry["file"], []
        diagnosis = diagnose(path, on_record=records.append)
        cases.append(Case(path, entry["label"], entry["onset_step"], records, diagnosis))
    return cases


def replay(records: list[Signals]) -> Diagnosis:
    return Diagnosis(records, Recorder())


def cuts_that_change_findings(case: Case, cuts: int) -> int:
    """Cut the file at random bytes, and compare the findings before its last record."""
    data, rng, changed = case.path.read_bytes(), random.Random(case.path.name), 0
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(cuts):
            path, steps = Path(folder) / case.path.name, [0]
            path.write_bytes(data[: rng.randrange(len(data) // 20, len(data))])
            log = Recorder()
            cut = Diagnosis(read_log(path, log), log, lambda one, seen=steps: seen.append(one.step))
            early = [
                [(f.step, f.rule, f.severity, f.seen) for f in findings if f.step < steps[-1]]
                for findings in (cut.findings, case.diagnosis.findings)
            ]
            changed += early[0] != early[1]
    return changed
