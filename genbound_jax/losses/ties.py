"""A tie counts as an error. Where ties are a large part of a risk, the report says so."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from genbound_jax.counting.planning import few_tuples
from genbound_jax.counting.source import Source
from genbound_jax.losses.findings import Findings

_TUPLES = 512
_LARGE_PART = 0.1


class SuspectedTies(NamedTuple):
    """The same loss with every tie counted as right, and the likely cause of the ties."""

    lenient: Source
    cause: str


def note_ties(source: Source, ties: SuspectedTies, findings: Findings) -> None:
    """Measures on a few tuples which part of the risk is lost by ties alone, and notes a large one."""
    few, _ = few_tuples(source, None, np.random.default_rng(0), _TUPLES)
    with_ties = source.dense(few).sum(dtype=float)
    without_ties = ties.lenient.dense(few).sum(dtype=float)
    if with_ties - without_ties > _LARGE_PART * with_ties:
        part = 1 - without_ties / with_ties
        findings.note(
            "ties", f"About {part:.0%} of the risk comes from ties, which count as errors. {ties.cause}"
        )
