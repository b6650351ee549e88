"""Every value that the limits and their intervals take from experiment, and not from a formula."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Constants:
    components: int = 32
    rounds: int = 10
    cluster_levels: int = 3
    start_prior: float = 1.0
    prior: float = 0.03
    quiet_leak: float = 1 / 8
    fit_error: float = 0.08
    lone_error: float = 0.15
    root_error: float = 0.06
    quiet_error: float = 0.3
    level: float = 0.9825
    slope_start: float = 0.25
    few_supersamples: int = 10
    root_power: float = 0.75
    fit_correlation: float = 0.5
    least_masks: int = 16
    least_tables: int = 32
    most_overlap: float = 0.95


CONSTANTS = Constants()
