"""Settings under `reward`."""

from trainer.section import Section


class RewardConfig(Section):
    function: str | None = None
    """`file.py:name`, a function with verl's signature. It replaces the task's reward."""
    model: str | None = None
    """A sequence-classification model that scores each response."""
    clip: tuple[float, float] | None = None
    """Rewards are clipped to this range for learning. Logged rewards stay raw."""
    normalize: bool = False
    """Scale rewards by their running mean and spread."""
    missing_eos_penalty: float = 0.0
    """Subtracted from the reward of a response that never ends its text."""
    overlong_buffer_tokens: int = 0
    """DAPO's overlong penalty grows over this many tokens before the response limit."""
    overlong_penalty: float = 1.0
    """The overlong penalty of a response that reaches the limit."""
    monitor: str | None = None
    """An independent score for evaluation only: `file.py:name` or a model. It exposes hacking."""
