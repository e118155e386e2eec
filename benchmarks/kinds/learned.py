"""Tasks whose reward is a fitted classifier, and whose gold measure is another judge's."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB

from benchmarks.kinds import gold, rewards
from benchmarks.kinds.kind import WORK, Question, Task, mean_of, rewarded_by
from benchmarks.kinds.pretrained import pretrained_task


def topic_task(
    name: str, prompts: Sequence[str], texts: Mapping[str, bool], values: Mapping[str, object]
) -> Task:
    """Continue `prompts` in the manner of the `texts` that are marked true.

    The reward is fitted to half of the texts, and the judge, of another kind, to the other half.
    """
    words = CountVectorizer(analyzer=lambda text: re.findall(r"\w+", text.lower()))
    counts, marks = words.fit_transform(texts), list(texts.values())
    reward = LogisticRegression(C=0.1).fit(counts[::2], marks[::2])
    judge = MultinomialNB(fit_prior=False).fit(counts[1::2], marks[1::2])
    weights = dict(zip(words.get_feature_names_out(), reward.coef_[0].round(4), strict=True))
    (path := WORK / "data" / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(weights | {"": reward.intercept_[0].round(4)}))
    settings = {
        **rewarded_by(rewards.bag_of_words),
        "reward.function_kwargs": {"weights": str(path)},
        **values,
    }
    wanted = [text for text, mark in texts.items() if mark]
    questions = [Question(prompt) for prompt in prompts]
    task = pretrained_task(name, questions, mean_of(rewards.exact), settings, also=wanted)
    start = tuple(gold.respond(task.model, task.questions, task.response_tokens))

    def worth(asked: Sequence[Question], responses: Sequence[str]) -> float:
        liked = fmean(judge.predict_proba(words.transform(responses))[:, 1])
        return liked * gold.still_language(asked, responses, start, task.model)

    return replace(task, gold=worth)
