"""Settings under `data`."""

from typing import Literal

from pydantic import PositiveInt

from trainer.section import Section

Sources = str | tuple[str, ...]


class DataConfig(Section):
    train: Sources | None = None
    """Training prompts: a file, several files or a Hugging Face data set, `name[:subset][@split]`.
    They replace the task's prompts."""
    val: Sources | None = None
    """Validation prompts; held out from `train` if unset."""
    test: Sources | None = None
    """Test prompts; held out from `train` if unset."""
    batch_size: PositiveInt = 32
    """Prompts in one step."""
    max_prompt_tokens: PositiveInt = 512
    """Longer prompts are counted, and handled as `long_prompts` says."""
    long_prompts: Literal["filter", "truncate", "error"] = "filter"
    """What to do with a prompt past `max_prompt_tokens`. `truncate` keeps its end."""
    prompt_column: str | None = None
    """The column that holds the prompt; found by its usual names if unset."""
    answer_column: str | None = None
    """The column that holds the ground truth; found by its usual names if unset."""
    response_column: str | None = None
    """The column that holds a stored response, for replay; found by its usual names if unset."""
    bad_rows: Literal["error", "skip"] = "error"
    """Stop at a row that cannot be used, or count it and go on."""
    chat_template: bool = True
    """Render prompts with the tokenizer's chat template, where it has one."""
    system_prompt: str | None = None
    """A system message for the prompts that have none."""
