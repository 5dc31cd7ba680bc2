"""Releases up to 0.4.0 gave a set's kwargs to Kubernetes as an object, which changes numbers.

Their checkpoints name the kwargs as they were stored, and are signed with those.
"""

import math
from decimal import Decimal
from typing import Any


def as_stored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_stored(part) for key, part in value.items()}
    if isinstance(value, list):
        return [*map(as_stored, value)]
    is_huge = type(value) is int and 2**63 <= abs(value) < 1e308
    if is_huge or (type(value) is float and math.isfinite(value)):
        number = float(value)
        return int(Decimal(repr(number))) if number.is_integer() and abs(number) < 1e21 else number
    return value
