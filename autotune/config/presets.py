"""The three presets: their KL settings here, their watchdog settings beside the watchdog."""

from autotune.watchdog.presets import WATCHDOG_PRESETS

_KL = {
    "conservative": {"kl.target": 0.03, "kl.coef": 0.002, "kl.horizon": 5_000},
    "balanced": {"kl.target": 0.05, "kl.coef": 0.001, "kl.horizon": 10_000},
    "aggressive": {"kl.target": 0.10, "kl.coef": 0.0005, "kl.horizon": 20_000},
}

PRESETS: dict[str, dict[str, object]] = {
    name: {"kl.controller": "adaptive", **values, **WATCHDOG_PRESETS[name]}
    for name, values in _KL.items()
}
