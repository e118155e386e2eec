"""Settings under `watchdog.detectors`."""

from pydantic import Field

from trainer.section import Section


class DetectorConfig(Section):
    sigmas: float = Field(4.0, gt=0)
    """How many standard errors of the run's own noise a change must exceed. Lower acts earlier."""
