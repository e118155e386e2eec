"""`make bench-doctor`: verdicts, earliness, false warnings and speed."""

import argparse
import json
from pathlib import Path
from statistics import median

from benchmarks.doctor import harder, real, speed, synthetic, verdicts

_ROOT = Path(__file__).parents[2]
_DATA = _ROOT.parent / "shared" / "data"
_PARTS = ("real", "harder", "sealed", "synthetic", "speed")
_CUTS = 5
# The thresholds were chosen on seeds below 1,000, though these were in view for the last changes.
_SEEDS = range(1000, 1500)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.doctor", description=__doc__)
    parser.add_argument("--logs", type=Path, default=_DATA / "logs")
    parser.add_argument("--harder", type=Path, default=_DATA / "more-logs")
    parser.add_argument(
        "--sealed", type=Path, help="a folder of the logs in sealed.json; ours are trained into it"
    )
    parser.add_argument("--large", action="store_true", help="also stream a 1 GB log")
    parser.add_argument("--only", nargs="+", choices=_PARTS)
    options = parser.parse_args()
    out = _ROOT / "reports" / "doctor.json"
    results = json.loads(out.read_text()) if out.exists() else {}
    parts = options.only or _PARTS
    if "real" in parts and not (options.logs / "index.json").is_file():
        print(f"Skipping the real logs: {options.logs} has no index.json.\n")
    elif "real" in parts:
        cases = real.load(options.logs)
        results["logs"] = _show([_log_row(case) for case in cases])
        results["summary"] = _show([_summary(cases)])
        results["altered"] = _show([_altered_row(cases, name) for name in real.ALTERATIONS])
    if "harder" in parts and (answers := harder.answers(options.harder)):
        results["harder"] = _show(answers)
    if "sealed" in parts and options.sealed:
        results["sealed"] = _show(verdicts.rows(options.sealed))
    if "synthetic" in parts:
        results["synthetic"] = _show([_synthetic_row(noise) for noise in synthetic.NOISES])
        results["eight responses"] = _show([_sinking_row(sinks) for sinks in (True, False)])
    if "speed" in parts:
        results["3 MB"] = _show([{"log": n, **speed.measure(n, 3, 3)} for n in speed.WRITERS])
    if options.large:
        results["1 GB"] = _show([{"log": "verl console", **speed.measure("verl console", 1000, 1)}])
    out.parent.mkdir(exist_ok=True)
    out.write_text(json.dumps(results, indent=1) + "\n")


def _log_row(case: real.Case) -> dict:
    trouble = case.diagnosis.trouble if case.diagnosis.verdict == "collapsed" else None
    signs = _signs(case.diagnosis)
    return {
        "log": case.path.name,
        "label": case.label,
        "verdict": case.diagnosis.verdict,
        "labelled onset": case.onset,
        "onset": trouble and trouble.onset_step,
        "alarm": trouble and trouble.step,
        "first warning": f"{signs[0].step} `{signs[0].rule}`" if signs else None,
    }


def _summary(cases: list[real.Case]) -> dict:
    labelled = [case for case in cases if case.label != "unclear"]
    fallen = [case for case in cases if case.label == "collapsed"]
    healthy = [case.diagnosis for case in cases if case.label == "healthy"]
    lags = [c.diagnosis.trouble.step - c.onset if c.diagnosis.trouble else 1e9 for c in fallen]
    early = sum(any(sign.step < c.onset for sign in _signs(c.diagnosis)) for c in fallen)
    steps = sum(diagnosis.last_step - diagnosis.first_step + 1 for diagnosis in healthy)
    changed = sum(real.cuts_that_change_findings(case, _CUTS) for case in cases)
    right = sum(case.is_right(case.records, case.diagnosis) for case in labelled)
    return {
        "right": f"{right} of {len(labelled)}",
        "median steps to alarm": median(lags) if lags else None,
        "warned before onset": f"{early} of {len(fallen)}",
        "warnings per 500 healthy steps": round(
            500 * sum(len(_signs(d)) for d in healthy) / max(steps, 1), 2
        ),
        "cuts that changed a finding": f"{changed} of {_CUTS * len(cases)}",
    }


def _altered_row(cases: list[real.Case], name: str) -> dict:
    labelled, wrong = [case for case in cases if case.label != "unclear"], []
    for case in labelled:
        records = real.ALTERATIONS[name](case.records)
        if not case.is_right(records, diagnosis := real.replay(records)):
            onset = diagnosis.trouble and diagnosis.trouble.onset_step
            wrong.append(f"{case.path.name}: {diagnosis.verdict}" + f" at {onset}" * bool(onset))
    right = f"{len(labelled) - len(wrong)} of {len(labelled)}"
    return {"alteration": name, "right": right, "wrong": "; ".join(wrong) or None}


def _synthetic_row(noise: str) -> dict:
    seeds = [seed for seed in _SEEDS if synthetic.NOISES[seed % len(synthetic.NOISES)] == noise]
    sound = [real.replay(synthetic.curve(seed, collapses=False).records) for seed in seeds]
    caught = [
        (curve, diagnosis.trouble)
        for curve in (synthetic.curve(seed, collapses=True) for seed in seeds)
        if (diagnosis := real.replay(curve.records)).verdict == "collapsed"
    ]
    steps = sum(diagnosis.last_step for diagnosis in sound)
    return {
        "noise": noise,
        "runs of each kind": len(seeds),
        "called healthy": sum(diagnosis.verdict == "healthy" for diagnosis in sound),
        "warnings per 500 steps": round(500 * sum(len(_signs(d)) for d in sound) / steps, 2),
        "called collapsed": len(caught),
        "onset right": sum(abs(t.onset_step - c.onset) <= max(10, 3 * c.every) for c, t in caught),
        "median records to alarm": round(
            median((t.step - c.onset) / c.every for c, t in caught), 1
        ),
    }


def _sinking_row(sinks: bool) -> dict:
    runs = [real.replay(synthetic.eight_responses(seed, sinks=sinks)) for seed in _SEEDS[:100]]
    return {"reward": "sinks by 30% to 40%" if sinks else "peaks briefly", **verdicts.count(runs)}


def _signs(diagnosis) -> list:
    return [finding for finding in diagnosis.findings if finding.severity != "note"]


def _show(rows: list[dict]) -> list[dict]:
    print("| " + " | ".join(rows[0]) + " |\n" + "|---" * len(rows[0]) + "|")
    for row in rows:
        print("| " + " | ".join("–" if cell is None else str(cell) for cell in row.values()) + " |")
    print(flush=True)
    return rows


main()
