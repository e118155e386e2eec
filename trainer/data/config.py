"""Settings under `data`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, JsonValue, PositiveInt

from trainer.section import Is, Section

Sources = str | tuple[str, ...]


class DataConfig(Section):
    train: Annotated[Sources | None, Is.BASIC, Is.PATH, Is.PROMPTS] = None
    """Training prompts: a file, several files or a Hugging Face data set, `name[:subset][@split]`.
    They replace the task's prompts."""
    val: Annotated[Sources | dict[str, str] | None, Is.BASIC, Is.PATH, Is.PROMPTS] = None
    """Validation prompts; held out from `train` if unset. Several, as a list or as
    `{name: source}`, each get a score of their own."""
    test: Annotated[Sources | None, Is.PATH, Is.PROMPTS, Is.NOT_EXPORTED] = None
    """Test prompts; held out from `train` if unset."""
    history: Annotated[str | None, Is.PATH, Is.FREE_ON_RESUME] = None
    """The run that an exported `model.path` or `model.adapter` came from. What it trained on is not
    held out here, and what it held out is not trained on. `--from` sets it."""
    batch_size: Annotated[PositiveInt, Is.BASIC] = 32
    """Prompts in one step."""
    max_prompt_tokens: Annotated[PositiveInt, Is.BASIC, Is.PROMPTS] = 512
    """Longer prompts are counted, and handled as `long_prompts` says."""
    long_prompts: Annotated[Literal["filter", "truncate", "error"], Is.PROMPTS] = "filter"
    """What to do with a prompt past `max_prompt_tokens`. `truncate` keeps its end."""
    prompt_column: Annotated[str | None, Is.BASIC, Is.PROMPTS] = None
    """The column that holds the prompt; found by its usual names if unset."""
    answer_column: Annotated[str | None, Is.BASIC, Is.REWARD] = None
    """The column that holds the ground truth; found by its usual names if unset."""
    response_column: str | None = None
    """The column that holds a stored response, for replay; found by its usual names if unset."""
    demonstration_column: Annotated[str | None, Is.BASIC, Is.PROBED] = None
    """The column that holds a good response, as text or messages; some rows may lack one. Where no
    sampled response scores as well, the model is taught that one."""
    shuffle: Annotated[bool, BeforeValidator(lambda value: value is None or value)] = True
    """`false` keeps the order of the training rows, as for a curriculum."""
    bad_rows: Annotated[Literal["error", "skip"], Is.NOT_EXPORTED] = "error"
    """Stop at a row that cannot be used, or count it and go on."""
    chat_template: bool = True
    """Render prompts with the tokenizer's chat template, where it has one."""
    chat_template_kwargs: dict[str, JsonValue] = {}  # noqa: RUF012 - pydantic copies defaults
    """Further arguments for the chat template, such as `enable_thinking: false`."""
    system_prompt: Annotated[str | None, Is.BASIC] = None
    """A system message for the prompts that have none."""


class EnvironmentData(DataConfig):
    """Rows that an environment gets. It may supply their prompts, and all their columns count."""
