"""Two rewards in TRL's signature. Each gets a curve of its own in the report.

autotune train task=arithmetic \
    'reward.function=[examples/own_reward.py:right,examples/own_reward.py:digits_only]'
"""


def right(completions: list[str], ground_truth: list[str], **_: object) -> list[float]:
    pairs = zip(completions, ground_truth, strict=True)
    return [float(completion.strip() == truth) for completion, truth in pairs]


def digits_only(completions: list[str], **_: object) -> list[float]:
    return [0.1 * completion.strip().isdigit() for completion in completions]
