"""Prompts are the same where the model reads the same."""

import json

import pytest

from tests.learner.support import make_config
from tests.models.tiny import base_at
from trainer.inputs.setup import prepare

TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|system|>Be kind.\n{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = base_at(tmp_path_factory.mktemp("model"), "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def under(system):
    return lambda text: [{"role": "system", "content": system}, {"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("written", "settings", "left"),
    [
        (under("Be brief."), {"data.system_prompt": "Be brief."}, 5),
        (under("Be kind."), {}, 5),
        ("Hi. {}".format, {"data.max_prompt_tokens": 24, "data.long_prompts": "truncate"}, 5),
        (under("Answer in French."), {}, 10),
    ],
    ids=["from the config", "from the template", "after a cut", "another task"],
)
def test_a_held_out_prompt_is_found_however_it_was_written(
    model, tmp_path, written, settings, left
):
    questions = [f"What is the square of {number}?" for number in range(12)]
    rows = {"train": questions[:10], "val": questions[10:], "test": map(written, questions[:5])}
    for name, prompts in rows.items():
        lines = (json.dumps({"prompt": prompt, "answer": "1"}) for prompt in prompts)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    setup = prepare(make_config({"model.path": model, "data.train": str(tmp_path), **settings}))
    assert (len(setup.train), len(setup.test)) == (left, 5)
    assert not {one.tokens for one in setup.train} & {one.tokens for one in setup.test}
