import json
from dataclasses import asdict, fields

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import RULES
from autotune.watchdog.rules.base import Check, Rule
from autotune.watchdog.watchdog import Watchdog
from tests.watchdog.test_history import run, troubled
from trainer.signals import Signals


def clipping(view):
    share = view.history["clip_fraction"].mean(4)
    if share is not None and share > 0.5:
        return view.verdict("clipping", "warning", f"{share:.0%} of tokens were clipped", None)
    return None


CLIPPING = Rule("clipping", Check(clipping, ("clip_fraction",)))


def test_every_rule_reads_real_signals():
    signals = {field.name for field in fields(Signals)}
    for rule in RULES.values():
        for check in filter(None, (rule.detector, rule.row)):
            assert check.needs and signals.issuperset(check.needs)


def test_a_new_rule_needs_only_its_record():
    records = [Signals(step, clip_fraction=0.9) for step in range(1, 9)]
    verdicts = run(Watchdog(WatchdogConfig(), rules=[CLIPPING]), records)
    assert [(verdict.rule, verdict.step) for verdict in verdicts] == [("clipping", 4)]


def test_saved_state_outlives_a_rule_that_is_added_or_removed():
    records, first = troubled(3), Watchdog(WatchdogConfig())
    run(first, records[:30])
    assert {"collapse", "entropy_rising"} <= first.standing.keys()
    rules = [CLIPPING, *(rule for rule in RULES.values() if "entropy" not in rule.name)]
    second = Watchdog(WatchdogConfig(), rules=rules)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.standing.keys() == first.standing.keys() - {"entropy_rising"}
    assert run(second, records[30:]) == run(first, records[30:])


def test_the_first_releases_state_by_position_is_migrated():
    records, first, second = troubled(3), Watchdog(WatchdogConfig()), Watchdog(WatchdogConfig())
    run(first, records[:30])
    places = [None] * 12
    for place, name in {1: "entropy_rising", 8: "collapse", 10: "score_falling"}.items():
        places[place] = asdict(first.standing[name])
    second.load_state_dict(json.loads(json.dumps(first.state_dict() | {"standing": places})))
    assert second.standing == first.standing
    assert run(second, records[30:]) == run(first, records[30:])
