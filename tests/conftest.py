import os
from pathlib import Path

import pytest
from hypothesis import settings

from autotune.process.telemetry import switch_off_telemetry
from trainer.child import collect_seldom

collect_seldom()
switch_off_telemetry()
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("MLFLOW_TRACKING_URI", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Real logs and GSM8K, which are kept beside the checkout because we may not ship them."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder
