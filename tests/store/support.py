from pathlib import Path

import pytest

import autotune
from autotune.store.run_folder import RunFolder
from tests.search.support import BASE

SMALL = BASE | {"steps": 4, "eval.prompts": 16, "checkpoint.every_steps": 1}


def stop_at(step, path, settings=SMALL):
    folder = RunFolder(Path(path))
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        append = RunFolder.append_metrics

        def interrupt(self, signals):
            if signals.step > step:
                raise KeyboardInterrupt
            append(self, signals)

        patch.setattr(RunFolder, "append_metrics", interrupt)
        autotune.train(None, settings, out=path)
    return folder
