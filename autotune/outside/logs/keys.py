"""Turns a trainer's own keys into signals, and remembers which keys it used."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from autotune.outside.logs.key_table import KEYS, key_words, meaning, named_signal
from autotune.outside.logs.log_format import number
from trainer.errors import InputError
from trainer.signals import MEASURES, Signals

PLACE = ("step", "epoch", "total_steps", "total_epochs")
"""What says where in the run a record lies, and is no measurement."""

_MOST_KEYS, _MOST_SIGNALS = 20_000, 200
_OF_TOTAL = re.compile(r"\s*(\d{1,12}) ?/ ?(\d{1,12})\s*")
_TRL_SET = re.compile(r"eval_(.+)_runtime")
"""Given several validation sets, TRL logs a plain `eval_reward` for each, beside this key."""
_EVALUATION = re.compile(r"(is_)?(eval(uation)?|val(idation)?|test)(_(step|metrics|summary))?")
_SUMMED_KEYS = ("objective_kl", "objective_entropy")
_MOST_ENTROPY = 13.0
"""Nats a token. A uniform choice among 400,000 tokens has less."""
_UNITS = {
    "reward": "mean raw reward",
    "kl": "nats per token, against the reference model",
    "update_kl": "nats per token, against the policy before the step",
    "engine_kl": "nats per token, against the rollout engine",
    "entropy": "nats per token",
    "summed_kl": "nats, summed over the response",
    "summed_entropy": "nats, summed over the response",
    "response_tokens": "tokens",
    "turns": "per episode",
    "tool_calls": "per episode",
    "tool_errors": "share of tool calls",
    "truncated": "share of responses",
    "no_signal_groups": "share of prompts",
    "clip_fraction": "share of tokens",
    "score": "validation, in the log's own unit",
    "host_memory_gb": "gigabytes",
    "step_seconds": "seconds",
}


@dataclass(frozen=True, slots=True)
class KeyUse:
    signal: str
    key: str
    unit: str


class KeyMap:
    """Picks the best key for each signal among those seen so far. `columns` overrules it."""

    def __init__(self, columns: Mapping[str, str] | None = None) -> None:
        self.columns = dict(columns or {})
        for signal in self.columns:
            if signal not in KEYS:
                raise InputError(f"`{signal}` is not a signal. Choose from: {', '.join(KEYS)}.")
        self.named = frozenset(self.columns.values())
        self.seen: set[str] = set()
        self.sums_losses = False
        """Whether verl sums its entropy and its KL loss over each response."""
        self.unreadable: dict[str, tuple[int, str]] = {}
        """For the step and the reward: how many values were no numbers, and one of them."""
        self.best: dict[str, str] = {}
        """The key that each signal is read from."""
        self._ranks: dict[str, float] = {}
        self._labels: set[str] = set()
        self._marked = ""
        self._scaled: set[str] = set()
        self._summed: set[str] = set()
        self._sets: list[str] = []
        self._trl_sets: dict[str, str] = {}

    def signals(self, values: Mapping[str, object], step: int) -> Signals | None:
        """One logged dict as a record; None if it holds no signal."""
        found = {k: v for k, v in self.read(values).items() if k not in PLACE}
        return Signals.of_row({"step": step, **found}) if found else None

    def read(self, values: Mapping[str, object]) -> dict[str, float]:
        """The signals in `values`, by name, with whatever of `PLACE` is logged."""
        if not self.seen.issuperset(values):
            self._learn(values)
        found: dict[str, float] = {}
        for signal, key in self.best.items():
            if text := values.get(key, ""):
                try:
                    found[signal] = float(text)  # type: ignore[arg-type]
                except (ValueError, TypeError, OverflowError):
                    found |= self._parse(signal, text)
            elif text == 0:
                found[signal] = 0.0
        if self._scaled or self._summed:
            self._convert(found)
        if self._labels and self._validates(values):
            found = {"score": found["reward"]} | found if "reward" in found else found
            found = {k: v for k, v in found.items() if k.startswith((*PLACE, "score"))}
        if "score" in found:
            found |= {name: found["score"] for key, name in self._trl_sets.items() if key in values}
        elif self._sets and "score" not in self.best and all(name in found for name in self._sets):
            found["score"] = sum(found[name] for name in self._sets) / len(self._sets)
        return found

    def used(self) -> list[KeyUse]:
        uses = []
        if self._marked and "score" not in self.best and "reward" in self.best:
            uses.append(KeyUse("score", self.best["reward"], f"validation, where {self._marked}"))
        for signal in ("step", *MEASURES, *sorted(name for name in self.best if "/" in name)):
            if key := self.best.get(signal):
                summed = signal in self._summed and "response_tokens" not in self.best
                name = f"summed_{signal}" if summed else signal
                if self._sets == [signal] and "score" not in self.best:
                    name = "score"
                uses.append(KeyUse(name, key, self._unit(name, key)))
        return uses

    def caveats(self) -> list[str]:
        """What looked useful and was not used in full, each with the reason."""
        caveats = []
        if "reward" in self.unreadable:
            count, example = self.unreadable["reward"]
            caveats.append(f"Skipped rewards that are not numbers: {count}, such as `{example}`.")
        return caveats + [
            f"`{key}` may be scaled by a coefficient, so it was not used. If it is in nats per "
            f"token, pass --column kl={key}."
            for key in sorted(self.seen)
            if key_words(key) in ("kl_loss", "kl_penalty") and "kl" not in self.best
        ]

    def _convert(self, found: dict[str, float]) -> None:
        for signal in self._scaled.intersection(found):
            found[signal] *= 1e-4 if signal == "lr" else found[signal]
        for signal in self._summed.intersection(found):
            if "response_tokens" not in self.best:
                found[f"summed_{signal}"] = found.pop(signal)
            elif length := found.get("response_tokens"):
                found[signal] /= length
            else:
                del found[signal]

    def _validates(self, values: Mapping[str, object]) -> bool:
        """Whether a row says that it is an evaluation, as `type: eval` or `is_eval: true` does."""
        for key in self._labels:
            label = str(values.get(key)).lower()
            if _EVALUATION.fullmatch(key.lower() if label == "true" else label):
                self._marked = f"`{key}` is `{label}`"
                return True
        return False

    def _parse(self, signal: str, text: object) -> dict[str, float]:
        if (value := number(text)) is not None:
            return {signal: value}
        if signal in ("step", "epoch") and (of := _OF_TOTAL.fullmatch(str(text))):
            return {signal: float(of[1]), f"total_{signal}s": float(of[2])}
        if signal in ("step", "reward") and str(text).strip() not in ("", "None"):
            self.unreadable[signal] = (self.unreadable.get(signal, (0,))[0] + 1, str(text)[:40])
        return {}

    def _learn(self, values: Mapping[str, object]) -> None:
        if len(self.seen) > _MOST_KEYS:
            self.seen.clear()
        for key in [key for key in values if key not in self.seen]:
            claims = self._claims(key)
            if not claims and str(values[key])[:20].replace("_", "").isalpha():
                self._labels.add(key)
            value = self._parse(claims[0][0], values[key]).get(claims[0][0]) if claims else 0
            if value is None:
                continue
            self.seen.add(key)
            if named := _TRL_SET.fullmatch(key):
                self._trl_sets[key] = f"score/{named[1]}"
            for signal, rank in claims:
                if rank < self._ranks.get(signal, math.inf) and len(self.best) < _MOST_SIGNALS:
                    self.best[signal], self._ranks[signal] = key, rank
            if key.startswith("actor/entropy") and _MOST_ENTROPY < value < math.inf:
                self.sums_losses = True
        self._sets = [signal for signal in self.best if signal.startswith("score/")]
        words = {signal: key_words(key) for signal, key in self.best.items()}
        self._scaled = {
            signal
            for signal, mark in (("lr", "1e_4"), ("reward_variance", "std"))
            if mark in words.get(signal, "")
        }
        losses = ("actor_entropy", "actor_entropy_loss", "actor_kl_loss") * self.sums_losses
        self._summed = {s for s in ("kl", "entropy") if words.get(s) in (*_SUMMED_KEYS, *losses)}

    def _claims(self, key: str) -> list[tuple[str, int]]:
        if key in self.named:
            return [(signal, 0) for signal, own in self.columns.items() if own == key]
        return [
            (signal, rank)
            for signal, rank in filter(None, (meaning(key), named_signal(key)))
            if signal not in self.columns
            if not (signal.startswith("score/") and "score" in self.columns)
        ]

    def _unit(self, signal: str, key: str) -> str:
        if signal in self._summed:
            return "summed over the response; divided by its length"
        if signal in self._scaled:
            return "multiples of 1e-4" if signal == "lr" else "standard deviation; squared"
        if key_words(key) in ("critic_reward", "objective_rlhf_reward"):
            return "mean reward after the KL penalty"
        return _UNITS["score"] if signal.startswith("score/") else _UNITS.get(signal, "")
