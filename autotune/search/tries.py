"""`sweep --try`: trials that the user chooses."""

import shlex
from collections.abc import Sequence

from autotune.config.keys import flatten, marked
from autotune.config.layers import parse_overrides
from autotune.config.loading import with_values
from autotune.search.plan import Plan, with_rates
from autotune.store.study_records import Chosen
from trainer.errors import InputError
from trainer.knobs import FIRST_TRY_LR
from trainer.section import Is

_SHARED = (Is.PATH, Is.PROBED, Is.REWARD, Is.PROMPTS, Is.SECRET, Is.FREE_ON_RESUME)


def parse_tries(plan: Plan, texts: Sequence[str]) -> list[Chosen]:
    """Each text is `KEY=VALUE KEY=VALUE`. A swept key that it leaves out has the base's value."""
    return [_parse(plan, text) for text in texts]


def _parse(plan: Plan, text: str) -> Chosen:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--try {text!r}: {error}") from None
    if not words:
        raise InputError("--try needs settings, such as 'actor.lr=3e-5 kl.coef=0.01'")
    space, values = plan.space, parse_overrides(words)
    auto = with_values(space.base, {"actor.lr": FIRST_TRY_LR} | values).can_tune_lr
    base, swept = with_rates(space, space.base, auto=auto), space.parameters
    before, after = flatten(base), flatten(with_values(base, values))
    params = {key: v for key, v in after.items() if key in swept or v != before.get(key)}
    for key in params.keys() - swept.keys():
        held_out = key.startswith(("eval.", "data.")) and key != "data.batch_size"
        if held_out or marked(key, *_SHARED):
            raise InputError(
                f"--try cannot change `{key}`, which all the trials of a study share; change it in "
                "the base, in a new study"
            )
    return Chosen(params=params)
