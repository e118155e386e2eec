"""The three presets."""


def _kl(**values: float) -> dict[str, object]:
    return {"kl.controller": "adaptive", **{f"kl.{key}": value for key, value in values.items()}}


PRESETS: dict[str, dict[str, object]] = {
    "conservative": {
        **_kl(target=0.03, coef=0.002, horizon=5_000),
        "watchdog.guard.target_kl": 0.001,
        "watchdog.detectors.sigmas": 3.5,
    },
    "balanced": _kl(target=0.05, coef=0.001, horizon=10_000),
    "aggressive": {
        **_kl(target=0.10, coef=0.0005, horizon=20_000),
        "watchdog.guard.target_kl": 0.01,
        "watchdog.guard.max_lr_factor": 3.0,
        "watchdog.detectors.sigmas": 5.0,
    },
}
