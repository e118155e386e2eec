"""The pilot's former way to ask for the table's rows."""

from typing import Any


def table_rules(config: Any) -> Any:
    return config
