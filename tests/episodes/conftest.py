from importlib.resources import files

import pytest

from tests.episodes.support import save_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """With one of the templates that TRL ships, or with SmolLM2's, which knows no tools."""
    made = {}

    def model(name=None):
        if name not in made:
            template = name and (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
            made[name] = save_chat_model(tmp_path_factory.mktemp("chat"), template)
        return made[name]

    return model
