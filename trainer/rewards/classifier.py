"""A sequence-classification model as a reward."""

from collections.abc import Mapping, Sequence

from trainer.data.examples import Example
from trainer.data.hub import locate_model
from trainer.errors import InputError
from trainer.models.classifier import Classifier
from trainer.models.config import ModelConfig
from trainer.models.loading import load_tokenizer
from trainer.rewards.classifier_input import ClassifierInput, token_limit
from trainer.rewards.reward import quoted


class ClassifierScorer:
    def __init__(
        self, name: str, key: str, model: ModelConfig, label: str | None, max_tokens: int | None
    ) -> None:
        path = str(locate_model(name, key))
        self._classifier = Classifier(model, path)
        config, tokenizer = self._classifier.model.config, load_tokenizer(path)
        self._input = ClassifierInput(tokenizer, token_limit(tokenizer, config, max_tokens))
        self._label = _label_index(config.id2label or {}, label, name)

    def __call__(self, prompts: Sequence[Example], responses: Sequence[str]) -> list[float]:
        if not responses:
            return []
        rows = self._input.rows(
            [self._input.text(*one) for one in zip(prompts, responses, strict=True)]
        )
        logits = self._classifier.logits(rows)
        return (
            logits[:, 0] if self._label is None else logits.softmax(-1)[:, self._label]
        ).tolist()

    def shown(self, prompt: Example, response: str) -> str:
        (row,) = self._input.rows([self._input.text(prompt, response)])
        return quoted(self._input.tokenizer.decode(list(row), clean_up_tokenization_spaces=False))


def _label_index(
    labels: Mapping[int, str] | Mapping[str, str], wanted: str | None, name: str
) -> int | None:
    """`None` for a model with one output, which is a score already."""
    indices = {label.casefold(): int(index) for index, label in labels.items()}
    if wanted is None and len(labels) == 1:
        return None
    index = indices.get((wanted or "positive").casefold())
    if index is not None and len(labels) > 1:
        return index
    if wanted is None and len(labels) == 2:
        return 1
    if len(labels) == 1:
        raise InputError(
            f"reward.model_label: `{name}` has one output, not classes; remove the key"
        )
    raise InputError(
        f"reward.model_label must be a class of `{name}`: {', '.join(labels.values())}"
    )
