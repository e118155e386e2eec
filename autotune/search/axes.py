"""Each parameter as a line from 0 to 1, so that samplers and mutations stay inside its range."""

import math

from autotune.config.parameters import Choices, Interval, Parameter
from autotune.store.run_records import Value
from autotune.store.study_records import Range, is_number


def levels(parameter: Parameter) -> int | None:
    """How many values it can take; `None` for a continuous range."""
    if isinstance(parameter, Choices):
        return len(parameter.values)
    step = parameter.step or (1 if parameter.integer else None)
    return math.floor((parameter.high - parameter.low) / step + 1e-9) + 1 if step else None


def is_ordered(parameter: Parameter) -> bool:
    """Whether neighbours are alike. Batch sizes are; the names of estimators are not."""
    return isinstance(parameter, Interval) or all(map(is_number, parameter.values))


def level(parameter: Parameter, index: int) -> Value:
    if isinstance(parameter, Choices):
        return (as_range(parameter).ordered_choices or [])[index]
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
    place = as_range(parameter).place(value)
    if isinstance(parameter, Choices) or parameter.log or not (count := levels(parameter)):
        return place
    if place is None or not isinstance(value, int | float):
        return None
    return min(((value - parameter.low) / (parameter.step or 1) + 0.5) / count, 1.0)


def as_range(parameter: Parameter) -> Range:
    if isinstance(parameter, Choices):
        return Range(choices=list(parameter.values))
    return Range(low=parameter.low, high=parameter.high, log=parameter.log)
