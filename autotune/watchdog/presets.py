"""The watchdog's column of each preset."""

WATCHDOG_PRESETS: dict[str, dict[str, object]] = {
    "conservative": {
        "watchdog.guard.target_kl": 0.001,
        "watchdog.detectors.sigmas": 3.5,
        "watchdog.recovery.cooldown_steps": 4,
        "watchdog.recovery.max_coef_factor": 60.0,
    },
    "balanced": {},
    "aggressive": {
        "watchdog.guard.target_kl": 0.01,
        "watchdog.guard.max_lr_factor": 3.0,
        "watchdog.detectors.sigmas": 5.0,
    },
}
