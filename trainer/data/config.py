"""Settings under `data`."""

from typing import Literal

from pydantic import PositiveInt

from trainer.section import Section


class DataConfig(Section):
    train: str | tuple[str, ...] | None = None
    """Training prompts: a file, several files or a Hugging Face data set."""
    val: str | tuple[str, ...] | None = None
    """Validation prompts; held out from `train` if unset."""
    test: str | tuple[str, ...] | None = None
    """Test prompts; held out from `train` if unset."""
    batch_size: PositiveInt = 32
    """Prompts in one step."""
    max_prompt_tokens: PositiveInt = 512
    """Longer prompts are counted, and handled as `long_prompts` says."""
    long_prompts: Literal["filter", "truncate", "error"] = "filter"
    """What to do with a prompt past `max_prompt_tokens`."""
