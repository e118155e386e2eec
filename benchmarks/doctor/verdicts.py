"""Verdicts against labels: gold ones for our own runs, and model-labelled public logs."""

import hashlib
import json
from pathlib import Path

from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.doctor.doctor import diagnose
from benchmarks.doctor import gold

INDEX = Path(__file__).with_name("sealed.json")
"""Each log's source and label. The logs themselves are not shipped."""
_VERDICTS = ("healthy", "warning", "degraded", "collapsed", "stalled")


def rows(folder: Path) -> list[dict]:
    """One row for each label and its origin. A public log is known by its checksum."""
    folder.mkdir(exist_ok=True)
    files = {hashlib.sha256(path.read_bytes()).hexdigest(): path for path in folder.iterdir()}
    groups: dict[tuple[str, str], list[Diagnosis]] = {}
    for entry in json.loads(INDEX.read_text()):
        path = files.get(entry.get("sha256"))
        if "seed" in entry and not (path := folder / f"gold-{entry['seed']}.jsonl").exists():
            trained = gold.write_log(entry["seed"], path)
            path.with_suffix(".label").write_text(trained["label"])
        if path:
            # Another processor rounds differently, and so may train another run from the seed.
            own = path.with_suffix(".label")
            label = own.read_text() if own.exists() else entry["label"]
            groups.setdefault((entry["labelled_by"], label), []).append(diagnose(path))
    return [{"by": by, "label": label, **count(groups[by, label])} for by, label in sorted(groups)]


def count(diagnoses: list[Diagnosis]) -> dict[str, int]:
    called = ["warning" if d.verdict == "healthy" and d.warnings else d.verdict for d in diagnoses]
    return {verdict: called.count(verdict) for verdict in _VERDICTS}
