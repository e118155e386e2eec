import shutil

import pytest

from tests.compat.releases import RELEASES, Release


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return Release(request.param)


@pytest.fixture
def old(release, tmp_path, monkeypatch):
    """Work in a copy of what the release wrote. Returns the original, to compare with."""
    shutil.copytree(release.folders, tmp_path / "copy", symlinks=True)
    monkeypatch.chdir(tmp_path / "copy")
    return release.folders
