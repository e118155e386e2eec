"""Each parameter as a line from 0 to 1, so that samplers and mutations stay inside its range."""

import math

from autotune.config.parameters import Choices, Interval, Parameter
from autotune.store.run_records import Value
from autotune.store.study_records import Range


def levels(parameter: Parameter) -> int | None:
    """How many values it can take; `None` for a continuous range."""
    if isinstance(parameter, Choices):
        return len(parameter.values)
    step = parameter.step or (1 if parameter.integer else None)
    return math.floor((parameter.high - parameter.low) / step + 1e-9) + 1 if step else None


def is_ordered(parameter: Parameter) -> bool:
    """Whether neighbours are alike. Batch sizes are; the names of estimators are not."""
    return isinstance(parameter, Interval) or all(map(_is_number, parameter.values))


def level(parameter: Parameter, index: int) -> Value:
    if isinstance(parameter, Choices):
        return _in_order(parameter)[index]
    value = parameter.low + index * (parameter.step or 1)
    return int(value) if parameter.integer else min(float(f"{value:.12g}"), parameter.high)


def from_unit(parameter: Parameter, place: float) -> Value:
    place = min(max(place, 0.0), 1.0)
    if isinstance(parameter, Interval) and (parameter.log or levels(parameter) is None):
        low, high = parameter.low, parameter.high
        value = low * (high / low) ** place if parameter.log else low + (high - low) * place
        # Nobody can tell a rate from its neighbour in the fifth digit, and people copy these.
        digits = 4 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
        value = round(value) if parameter.integer else float(f"{value:.{digits}g}")
        return min(max(value, low), high)
    count = levels(parameter) or 1
    return level(parameter, min(int(place * count), count - 1))


def to_unit(parameter: Parameter, value: Value) -> float | None:
    """Where `value` lies; `None` if it is outside the range."""
    if isinstance(parameter, Choices):
        values = _in_order(parameter)
        return (values.index(value) + 0.5) / len(values) if value in values else None
    if not isinstance(value, int | float) or not parameter.low <= value <= parameter.high:
        return None
    if parameter.log:
        return math.log(value / parameter.low) / math.log(parameter.high / parameter.low)
    if count := levels(parameter):
        return min(((value - parameter.low) / (parameter.step or 1) + 0.5) / count, 1.0)
    return (value - parameter.low) / (parameter.high - parameter.low)


def as_range(parameter: Parameter) -> Range:
    if isinstance(parameter, Choices):
        return Range(choices=list(parameter.values))
    return Range(low=parameter.low, high=parameter.high, log=parameter.log)


def _in_order(choices: Choices) -> list[Value]:
    return sorted(choices.values) if is_ordered(choices) else list(choices.values)  # type: ignore[type-var]


def _is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
