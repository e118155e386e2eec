"""Settings under `watchdog`."""

from typing import Literal

from trainer.section import Section


class WatchdogConfig(Section):
    mode: Literal["auto", "table", "observe", "off"] = "auto"
    """`auto` acts with judgement, `table` literally; `observe` only records; `off` runs no rule."""
