"""The records in a run folder, other than `Signals`."""

import math
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from statistics import fmean, stdev
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from autotune.process.redaction import hide
from trainer.errors import InputError
from trainer.interface import Evaluation, Sample, filled
from trainer.signals import Signals

FORMAT = 1

Action = Literal["note", "adjust", "undo", "rollback", "stop"]
Value = bool | int | float | str | list[float] | list[str] | None
"""What a config key can hold, as JSON."""
Message = Annotated[str, AfterValidator(lambda text: hide(text))]
"""Text that may quote an error, and so a secret, which is hidden on writing and on reading."""
Outcome = Literal["completed", "stopped", "cancelled", "pruned", "failed", "disk_full"]
"""Why a run ended: the watchdog stops, its user cancels, a sweep prunes. `disk_full` can go on."""
WhyNotLearned = Literal[
    "unscored",
    "starting_model",
    "worse",
    "damaged",
    "no_signal",
    "rate_too_low",
    "too_few_prompts",
    "no_gain",
]

# By its words, because safetensors and Ray pass it on in exceptions of their own.
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")


class Record(BaseModel):
    """Readers ignore fields that they do not know, so adding one needs no new format."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Incident(Record):
    step: int
    rule: str
    action: Action
    message: Message
    """A sentence with its numbers: what was seen, what was done, whether it worked."""
    severity: Literal["note", "warning", "alarm"] = "note"
    would: Action | None = None
    """In `observe`, the action that `auto` would have taken."""
    onset_step: int | None = None
    restored_to: int | None = None
    """The `step` after which the restored state was taken."""
    evidence: dict[str, float | None] = {}
    knobs_before: dict[str, Value] = {}
    knobs_after: dict[str, Value] = {}


class SampleSet(Record):
    step: int
    moment: Literal["start", "before_rollback", "end"]
    samples: list[Sample]


class Rollout(Record):
    """One training response."""

    step: int
    prompt: str
    response: str
    reward: float | None
    components: dict[str, float | None] = {}
    advantage: float | None = None
    truncated: bool | None = None
    pick: Literal["best", "worst", "typical"]
    """Its place among the step's responses."""
    messages: list[dict[str, Any]] | None = None
    """The whole episode, in a run with tools or an environment."""


class Steering(Record):
    """What `autotune set` or `autotune stop` asked of a run."""

    at: float
    """When, which tells one request from another."""
    stop: bool = False
    knobs: dict[str, Value] = {}
    """New values, by their names in `Knobs`."""


class Source(Record):
    """`origin.json`: the run that `train --from` went on from."""

    path: str
    """As it was given."""
    step: int
    seconds: float = 0.0
    incidents: int = 0
    """How many of the new run's seconds and incidents were taken over with the checkpoint."""
    identity: str
    keys: list[str]
    """Those that the command line set."""


class Fingerprint(Record):
    digest: str
    """Of the content alone, so it survives a move."""
    name: str
    bytes: int

    def __str__(self) -> str:
        return f"{self.name} ({self.bytes:,} bytes, {self.digest[:8]})"


class Inputs(Record):
    """`inputs.json`: the data, models and code that a folder's scores were made with."""

    fingerprints: dict[str, Fingerprint]
    """By config key."""
    accepted: list[str] = []
    """A sentence for each change that `accept_changes` let through."""


Moment = Literal["validation", "returned", "test"]


class HeldOut(Record):
    """A policy on held-out prompts, in the detail that comparing it with another run's takes."""

    step: int
    moment: Moment
    """A scheduled validation, or the returned model on the validation or the test prompts."""
    figures: dict[str, float | None]
    """`score`, `monitor` and the named metrics, with standard errors under `error/`."""
    by_prompt: dict[str, list[float]] = {}

    @classmethod
    def of(cls, step: int, moment: Moment, policy: Evaluation) -> "HeldOut":
        figures = {"score": policy.score, "error/score": policy.score_error, **policy.named}
        by_prompt = {"score": _rounded(policy.prompt_scores) if math.isfinite(policy.score) else []}
        if any(map(math.isfinite, policy.monitor_rewards or ())):
            monitored = _rounded(filled(policy.monitor_rewards or ()))
            error = stdev(monitored) / math.sqrt(len(monitored)) if len(monitored) > 1 else 0.0
            figures |= {"monitor": fmean(monitored), "error/monitor": error}
            by_prompt["monitor"] = monitored
        return cls(step=step, moment=moment, figures={**figures}, by_prompt=by_prompt)

    @classmethod
    def of_signals(cls, signals: Signals) -> "HeldOut":
        """As much as a line of metrics tells."""
        figures = {"score": signals.score, "error/score": signals.score_error}
        figures |= {k: v for k, v in signals.named.items() if not k.startswith("reward/")}
        if signals.monitor_score is not None:
            figures["monitor"] = signals.monitor_score
        return cls(step=signals.step, moment="validation", figures=figures)


class Shift(Record):
    """The validation prompts whose reward training moved one way, and the one that moved most."""

    prompts: int
    before: Sample
    after: Sample


class RunResult(Record):
    """How a run ended. Its figures describe the returned model."""

    format: int = FORMAT
    status: Literal["completed", "stopped", "failed"]
    outcome: Outcome = Field(default_factory=lambda known: known.get("status"))
    """`status`, or the finer kind of it: `disk_full` is `failed`, and the others `stopped`."""
    reason: Message | None = None
    """Why the run stopped or failed, for people to read."""
    healthy: bool = False
    problems: list[Message] = []
    """Why the returned model is not healthy."""
    problem_rules: list[str] = []
    """The rule behind each of `problems`, where held-out responses were judged."""
    learned: bool | None = None
    """Whether it gained beyond noise. A healthy model need not have. None if it is unclear."""
    why_not_learned: WhyNotLearned | None = None
    advice: list[str] = []
    """Sentences: the likely cause if nothing was learned, and then any caveats."""
    beats_start: bool | None = None
    """Whether validation alone shows a gain. Unlike `learned`, it owes nothing to the test."""
    one_answer: bool = False
    """Whether it has learned only to give the same answer to every prompt."""
    guesses: bool = False
    """Whether its responses score as well on other prompts as on their own."""
    rescored: bool = False
    """Whether the reward changed, so that the starting model's responses were scored again."""
    gain: float | None = None
    """Over the starting model, paired by held-out prompt, on all of them that chose nothing."""
    gain_error: float | None = None
    reward_kind: Literal["learned", "checked"] | None = None
    kl: float | None = None
    forgetting: float | None = None
    """Perplexity on text that it never trained on, as a multiple of the starting model's."""
    unscored: float | None = None
    """Share of validation responses that the reward could not score."""
    sample: Sample | None = None
    """A response of median reward."""
    initial_sample: Sample | None = None
    """The starting model's response to the same prompt."""
    fixed: Shift | None = None
    broke: Shift | None = None
    initial_score: float | None = None
    score: float | None = None
    score_error: float | None = None
    validated: bool = True
    """False where the scores are recent training reward, as the trainer printed no validation."""
    initial_test_score: float | None = None
    test_score: float | None = None
    test_score_error: float | None = None
    initial_named: dict[str, float] = {}
    named: dict[str, float] = {}
    """On validation: `score/SET`, `val_reward/COMPONENT` and `pass@K`, and their `error/...`."""
    test_unscored: float | None = None
    test_named: dict[str, float] = {}
    equal_length_gain: float | None = None
    """With a learned reward, the gain in test score with response length held equal."""
    steps: int = 0
    """Steps taken, those that were rolled back included."""
    returned_step: int | None = None
    """The step whose model was returned; 0 is the starting model."""
    interventions: int = 0
    """Incidents that changed something."""
    settled: dict[str, Value] = {}
    """The run-config keys that the watchdog moved, with the values that it settled on."""
    seconds: float = 0.0
    versions: dict[str, str] = {}

    @classmethod
    def of_error(cls, error: BaseException, steps: int) -> "RunResult":
        """The result of a run that `error` ended, in one of our own processes."""
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return cls(
            status="failed",
            outcome="disk_full" if _disk_is_full(error) else "failed",
            reason=f"{kind}{error}".rstrip(": "),
            steps=steps,
            versions=versions(),
        )

    def migrated(self) -> "RunResult":
        """Release 0.1.0 wrote no `outcome`, and told these two by their reasons."""
        reason = self.reason or ""
        if "outcome" in self.model_fields_set:
            return self
        if reason != (rest := reason.removeprefix("pruned: ")):
            return self.model_copy(update={"outcome": "pruned", "reason": rest})
        if self.status == "failed" and _DISK_FULL.search(reason):
            return self.model_copy(update={"outcome": "disk_full"})
        return self


def versions(*more: str) -> dict[str, str]:
    """Of Python, the packages that shape a run and `more`, as far as they are installed."""
    found = {"python": platform.python_version()}
    for package in ("rlhf-autotune", "torch", "transformers", "peft", "vllm", *more):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _rounded(rewards: Sequence[float]) -> list[float]:
    return [float(f"{reward:.6g}") for reward in rewards]


def _disk_is_full(error: BaseException | None) -> bool:
    return error is not None and bool(
        _DISK_FULL.search(str(error)) or _disk_is_full(error.__cause__ or error.__context__)
    )
