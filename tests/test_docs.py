import re
from pathlib import Path

import jsonschema
import pytest
from referencing import Registry, Resource

from autotune.config import keys
from autotune.config.search_settings import SearchSettings
from autotune.config.shipped import shipped_spaces
from autotune.config.yaml_files import read_yaml
from docs import generate

ROOT = Path(__file__).parents[1]


def test_generated_pages_are_current():
    stale = [path.name for path, text in generate.pages().items() if path.read_text() != text]
    assert not stale, "run `make docs`"


def test_every_key_is_described():
    fields = keys.fields() | keys.fields(SearchSettings)
    assert [key for key, field in fields.items() if not field.description] == []


def test_the_schema_accepts_shipped_spaces_and_refuses_a_bad_value():
    run = Resource.from_contents(read_yaml(generate.DOCS / "run-config.schema.json"))
    validator = jsonschema.Draft202012Validator(
        read_yaml(generate.DOCS / "search-space.schema.json"),
        registry=Registry().with_resource("run-config.schema.json", run),
    )
    for path in shipped_spaces().values():
        validator.validate(read_yaml(path))
    assert not validator.is_valid({"base": {"actor": {"lr": -1}}, "parameters": {"seed": [1]}})


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
