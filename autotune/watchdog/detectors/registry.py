"""Every detector. A new one is a function and a line here."""

from collections.abc import Callable

from autotune.watchdog.detectors.config import DetectorConfig
from autotune.watchdog.history import History
from autotune.watchdog.verdict import Verdict

Detector = Callable[[History, DetectorConfig], Verdict | None]

DETECTORS: tuple[Detector, ...] = ()
