"""The watchdog's column of each preset."""

WATCHDOG_PRESETS: dict[str, dict[str, object]] = {
    "conservative": {
        "watchdog.guard.target_kl": 0.001,
        "watchdog.detectors.sigmas": 3.5,
    },
    "balanced": {},
    "aggressive": {
        "watchdog.guard.target_kl": 0.01,
        "watchdog.guard.max_lr_factor": 3.0,
        "watchdog.detectors.sigmas": 5.0,
    },
}
