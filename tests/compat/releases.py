"""Takes each released commit from git history, and keeps what it writes in a cache."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

RELEASES = ("d2613ce", "6755941")

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autotune" / "compat"


@dataclass(frozen=True)
class Release:
    commit: str

    @cached_property
    def tree(self):
        def unpack(folder):
            git = ["git", "-C", ROOT, "archive", self.commit]
            archive = subprocess.run(git, stdout=subprocess.PIPE)
            assert not archive.returncode, "the history is needed: git fetch --unshallow"
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

        return _cached(CACHE / self.commit, unpack)

    @cached_property
    def folders(self):
        """What `write_folders.py` wrote."""
        return self._output_of("write_folders.py")

    @cached_property
    def contract(self):
        """What `read_contract.py` found."""
        return json.loads((self._output_of("read_contract.py") / "contract.json").read_text())

    def _output_of(self, name):
        def run(folder):
            env = os.environ | {"PYTHONPATH": str(self.tree)}
            subprocess.run(
                [sys.executable, HERE / name, self.tree], cwd=folder, env=env, check=True
            )

        recipe = (HERE / name).read_text() + (HERE / "surface.py").read_text() + version("torch")
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
        return _cached(CACHE / f"{self.commit}-{Path(name).stem}-{digest}", run)


def _cached(folder, fill):
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = Path(f"{folder}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            fill(draft)
            draft.rename(folder)
    return folder
