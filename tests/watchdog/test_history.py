import json
import random

from hypothesis import given
from hypothesis import strategies as st

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.history import KEPT
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals

NAMES = ("reward", "entropy", "kl", "grad_norm", "response_tokens", "truncated", "repetition")
NAMES += ("diversity", "score", "score_error", "monitor_score", "policy_loss", "engine_kl")


def troubled(seed, steps=80):
    rng = random.Random(seed)
    onset = rng.randrange(5, steps - 20)
    return [
        Signals(
            step,
            reward=(0.8 if step < onset else 0.1) + rng.gauss(0, 0.04),
            entropy=(0.3 if step < onset - 3 else 4) + rng.random() / 10,
            score=None if step % 10 else (0.8 if step < onset else 0.1),
        )
        for step in range(1, steps + 1)
    ]


def run(watchdog, records):
    return [verdict for record in records for verdict in watchdog.observe(record)]


@given(st.integers(0, 1000), st.integers(0, 80))
def test_saving_and_loading_changes_no_verdict(seed, cut):
    records, first, second = troubled(seed), Watchdog(WatchdogConfig()), Watchdog(WatchdogConfig())
    before = run(first, records[:cut])
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    whole = run(Watchdog(WatchdogConfig()), records)
    assert whole
    assert before + run(second, records[cut:]) == whole


@given(st.integers(0, 1000))
def test_a_rewind_forgets_what_was_undone(seed):
    records, rewound = troubled(seed), Watchdog(WatchdogConfig())
    lucky = [Signals(step, reward=50.0, entropy=9.0) for step in range(5, 40)]
    run(rewound, records[:4] + lucky)
    rewound.rewind(4)
    assert rewound.standing == {}
    assert run(rewound, records[4:]) == run(Watchdog(WatchdogConfig()), records)


def test_a_long_run_keeps_little_and_still_knows_its_level_after_a_far_rewind():
    rng, watchdog = random.Random(0), Watchdog(WatchdogConfig())
    run(watchdog, [Signals(n, reward=min(0.8, n / 100) + rng.gauss(0, 0.02)) for n in range(5000)])
    assert len(watchdog.history["reward"]) <= 2 * KEPT
    assert len(json.dumps(watchdog.state_dict())) < 40_000
    watchdog.rewind(2000)
    verdicts = run(watchdog, [Signals(step, reward=0.1) for step in range(5000, 5010)])
    assert "collapse" in [verdict.rule for verdict in verdicts]


@given(
    st.lists(st.dictionaries(st.sampled_from(NAMES), st.floats() | st.floats(0, 1)), max_size=8),
    st.integers(1, 12),
)
def test_any_numbers_are_accepted(rows, repeats):
    records = [
        Signals(step, **row) for step, row in enumerate(r for r in rows for _ in range(repeats))
    ]
    for verdict in run(Watchdog(WatchdogConfig()), records):
        assert verdict.onset_step <= verdict.step
