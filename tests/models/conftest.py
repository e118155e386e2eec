from functools import cache

import pytest

from tests.models.tiny import save_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by its name in `tiny.py` and any changes to its config."""

    @cache
    def folder(name, **settings):
        return save_model(tmp_path_factory.mktemp(name), name, **settings)

    return folder
