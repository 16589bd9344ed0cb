"""Checks on the values in a config."""

from __future__ import annotations

from typing import Any

import numpy as np


def require_positive(name: str, value: Any, whole: bool = True) -> None:
    kinds = (int, np.integer) if whole else (int, float, np.number)
    limit = 2**31 if whole else 1e38
    if isinstance(value, bool) or not isinstance(value, kinds) or not 0 < value < limit:
        expected = "whole number" if whole else "number"
        raise ValueError(f"{name} must be a positive {expected}, not {value!r}")


def require_share(name: str, value: Any) -> None:
    if not isinstance(value, int | float | np.number) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number in [0, 1], not {value!r}")


def require_switch(name: str, value: Any) -> None:
    if value not in (True, False, None):
        raise ValueError(f"{name} must be true or false, not {value!r}")
