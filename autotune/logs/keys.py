"""Turns a trainer's own keys into signals, and remembers which keys it used."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from autotune.integrations.log_format import number
from autotune.logs.key_table import KEYS, key_words, meaning
from trainer.errors import InputError
from trainer.signals import Signals

_PLACE = ("step", "epoch", "total_steps")
_SIGNALS = tuple(field.name for field in fields(Signals))
_MOST_KEYS = 20_000
_SUMMED_KL = "objective_kl"
_UNITS = {
    "reward": "mean raw reward",
    "kl": "nats per token, against the reference model",
    "update_kl": "nats per token, against the policy before the step",
    "engine_kl": "nats per token, against the rollout engine",
    "entropy": "nats per token",
    "response_tokens": "tokens",
    "truncated": "share of responses",
    "no_signal_groups": "share of prompts",
    "clip_fraction": "share of tokens",
    "score": "validation, in the log's own unit",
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
        self._columns = dict(columns or {})
        for signal in self._columns:
            if signal not in KEYS:
                raise InputError(f"`{signal}` is not a signal. Choose from: {', '.join(KEYS)}.")
        self.named = frozenset(self._columns.values())
        self.seen: set[str] = set()
        self._keys: dict[str, str] = {}
        self._ranks: dict[str, int] = {}
        self._unreadable = (0, "")
        self._scaled: set[str] = set()

    def signals(self, values: Mapping[str, object], step: int) -> Signals | None:
        """One logged dict as a record; None if it holds no signal."""
        found = self.read(values)
        for name in _PLACE:
            found.pop(name, None)
        return Signals(step, **found) if found else None  # type: ignore[arg-type]

    def read(self, values: Mapping[str, object]) -> dict[str, float]:
        """The signals in `values`, by name, with `step`, `epoch` and `total_steps` if logged."""
        if not self.seen.issuperset(values):
            self._learn(values)
        found = {}
        for signal, key in self._keys.items():
            if text := values.get(key, ""):
                try:
                    found[signal] = float(text)  # type: ignore[arg-type]
                except (ValueError, TypeError, OverflowError):
                    if (value := number(text)) is not None:
                        found[signal] = value
                    elif signal == "reward" and str(text).strip() not in ("", "None"):
                        self._unreadable = (self._unreadable[0] + 1, str(text)[:40])
            elif text == 0:
                found[signal] = 0.0
        for signal in self._scaled.intersection(found):
            self._convert(signal, found)
        return found

    def adopt(self, names: Iterable[str]) -> None:
        """Record keys that are already the signals' own names."""
        self._keys.update((name, name) for name in names)

    def key(self, signal: str) -> str | None:
        return self._keys.get(signal)

    def used(self) -> list[KeyUse]:
        return [
            KeyUse(signal, self._keys[signal], self._unit(signal))
            for signal in _SIGNALS
            if signal in self._keys and not (signal == "kl" and self._lacks_length())
        ]

    def caveats(self) -> list[str]:
        """What looked useful and was left out, each with the reason."""
        count, example = self._unreadable
        skipped = f"Skipped rewards that are not numbers: {count}, such as `{example}`."
        return [skipped] * bool(count) + self._unused_kl()

    def _unused_kl(self) -> list[str]:
        if self._lacks_length():
            return [
                f"`{self._keys['kl']}` is summed over the response and the log gives no length, "
                "so it was not used."
            ]
        return [
            f"`{key}` may be scaled by a coefficient, so it was not used. If it is in nats per "
            f"token, pass --column kl={key}."
            for key in sorted(self.seen)
            if key_words(key) in ("kl_loss", "kl_penalty") and "kl" not in self._keys
        ]

    def missing(self) -> list[str]:
        """The keys named by hand that never held a number."""
        return [key for signal, key in self._columns.items() if signal not in self._keys]

    def _learn(self, values: Mapping[str, object]) -> None:
        if len(self.seen) > _MOST_KEYS:
            self.seen.clear()
        for key in [key for key in values if key not in self.seen]:
            claims = self._claims(key)
            if claims and number(values[key]) is None:
                continue
            self.seen.add(key)
            for signal, rank in claims:
                if rank < self._ranks.get(signal, math.inf):
                    self._keys[signal], self._ranks[signal] = key, rank
                    if re.search(rf"lr_1e_4|std|{_SUMMED_KL}", key_words(key)):
                        self._scaled.add(signal)

    def _claims(self, key: str) -> list[tuple[str, int]]:
        if named := [(signal, 0) for signal, own in self._columns.items() if own == key]:
            return named
        found = meaning(key)
        return [found] if found and found[0] not in self._columns else []

    def _convert(self, signal: str, found: dict[str, float]) -> None:
        name = key_words(self._keys[signal])
        if name.endswith("lr_1e_4"):
            found[signal] *= 1e-4
        elif signal == "reward_variance" and "std" in name:
            found[signal] *= found[signal]
        elif name == _SUMMED_KL:
            summed = found.pop(signal)
            if length := found.get("response_tokens"):
                found[signal] = summed / length

    def _lacks_length(self) -> bool:
        return (
            key_words(self._keys.get("kl", "")) == _SUMMED_KL
            and "response_tokens" not in self._keys
        )

    def _unit(self, signal: str) -> str:
        name = key_words(self._keys[signal])
        if name == _SUMMED_KL:
            return "summed over the response; divided by its length"
        if name in ("critic_reward", "objective_rlhf_reward"):
            return "mean reward after the KL penalty"
        if name.endswith("lr_1e_4"):
            return "multiples of 1e-4"
        if signal == "reward_variance" and "std" in name:
            return "standard deviation; squared"
        return _UNITS.get(signal, "")
