"""Where the files lie that outlast a run and belong to no folder of the user's."""

import os
from pathlib import Path

UNWRITABLE = "point XDG_CACHE_HOME at a folder that can be written"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "autotune")
