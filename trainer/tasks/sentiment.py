"""Review openings that could go either way: the prompts of the `sentiment` task."""

from trainer.data.examples import Example, Message
from trainer.data.splits import Splits

_WORKS = (
    *("movie", "film", "book", "novel", "show", "series", "album", "game", "play", "sequel"),
    *("documentary", "musical", "remake", "episode", "concert", "story"),
)
_PARTS = ("plot", "ending", "music", "writing", "pace", "opening", "style", "last half")
_ABOUT_A_WORK = (
    "This {work}",
    "This {work} is",
    "The {work} was",
    "Their new {work} is",
    "I found this {work}",
    "I thought the {work} was",
    "Overall, the {work} is",
    "To be honest, this {work}",
    "My friends said the {work} was",
    "The whole {work} felt",
    "After the {work}, I felt",
    "In the end, the {work} is",
    "Most people will find this {work}",
    "I would call this {work}",
    "Compared with the last {work}, it is",
    "My review of the {work}: it was",
)
_ABOUT_A_PART = (
    "The {work}'s {part} is",
    "The {part} of this {work} was",
    "I thought the {work}'s {part}",
)


def examples() -> Splits:
    openings = [form.format(work=work) for form in _ABOUT_A_WORK for work in _WORKS]
    openings += [
        form.format(work=work, part=part)
        for form in _ABOUT_A_PART
        for work in _WORKS
        for part in _PARTS
    ]
    return Splits(
        tuple(
            Example(
                messages=(Message("user", opening),),
                origin=f"sentiment prompt {number}",
                data_source="sentiment",
            )
            for number, opening in enumerate(openings, 1)
        )
    )
