"""A one-word task that any pretrained model can learn in seconds: "The key to the doors" `is`.

Saying one of the two verbs comes quickly, and earns half. The rest needs the subject's number, in
spite of a nearer noun, and a step that is too large loses that.
"""

import itertools
import random

from benchmarks.kinds.kind import Question, data_files

_SUBJECTS = (
    *("key", "picture", "report", "label", "door", "letter", "painter", "teacher", "bottle"),
    *("road", "farmer", "window", "student", "ticket", "engine", "plan", "book", "officer"),
)
_PLACES = ("cabinet", "garden", "station", "bridge", "school", "table", "river", "market", "tower")
_HELD_OUT = 128


def settings() -> dict[str, object]:
    """A run config, but for the model and the learning rate."""
    endings = ("", "s")
    phrases = itertools.product(_SUBJECTS, endings, ("near", "behind", "from"), _PLACES, endings)
    questions = [
        Question(f"The {subject}{many} {word} the {place}{ending}", "are" if many else "is")
        for subject, many, word, place, ending in phrases
    ]
    random.Random(0).shuffle(questions)
    val, test = questions[:_HELD_OUT], questions[_HELD_OUT : 2 * _HELD_OUT]
    return {
        **data_files("verbs", train=questions[2 * _HELD_OUT :], val=val, test=test),
        "data.chat_template": False,
        "data.batch_size": 8,
        "reward.grader": "exact",
        "rollout.n": 8,
        "rollout.max_response_tokens": 1,
        "algorithm": "grpo",
        "steps": 16,
        "tracking": [],
        "checkpoint.save_model": False,
    }
