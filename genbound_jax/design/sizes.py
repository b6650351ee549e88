"""How the size n of a training set divides a pool into rows and a base."""

from __future__ import annotations

import math

import numpy as np

from genbound_jax.design.supersamples import Design
from genbound_jax.support.arrays import MAX_ROWS, check_count


def training_size(n: float, pool: int, unit: str = "samples") -> int:
    """The size that `n` stands for in a pool of so many samples or groups. A share is rounded down.

    >>> training_size(0.9, 569), training_size(0.29, 100), training_size(512, 569)
    (512, 29, 512)
    """
    size = n
    if isinstance(n, float | np.floating):
        if not (0 < n < 1 or (n > 1 and float(n).is_integer())):
            raise ValueError(f"`n` must be a whole number, or a share between 0 and 1 such as 0.9, not {n}.")
        # Through text and a rounding, 0.29 of 100 is 29, and not 28.999.
        size = math.floor(round(float(str(n)) * pool, 6)) if n < 1 else int(n)
        if not size:
            raise ValueError(f"A share of {n} of {pool:,} {unit} is less than one. Raise `n`.")
    check_count("n", size, 1, MAX_ROWS)
    if size >= pool:
        counted = "With `groups`, n counts groups. " if unit == "groups" else ""
        remedy = f"Use n of at most {pool - 1:,}, or a share such as 0.9." if pool > 1 else "Use more data."
        raise ValueError(
            f"{counted}Some {unit} must be held out, but n is {size:,} and there are {pool:,}. {remedy}"
        )
    return int(size)


def row_count(n: int, pool: int) -> int:
    """Each row holds one sample out, so beyond half of the pool there are fewer rows than n."""
    return min(n, pool - n)


def n_for_rows(design: Design, rows: int) -> str:
    """A sentence that says which n would give a design so many rows.

    >>> import genbound_jax as gb
    >>> n_for_rows(gb.draw_design(0, pool_size=100, n=0.9), 25)
    'Use n of at most 75.'
    """
    has_base = design.n > design.row_count
    known_pool = None if design.per_group else design.provenance.pool_size
    pool = design.n + design.row_count if has_base else known_pool
    if pool is not None and pool < 2 * rows:
        unit = "groups" if design.per_group else "samples"
        return f"That takes at least {2 * rows:,} {unit}, and the pool has {pool:,}."
    if pool is not None and has_base:
        return f"Use n of at most {pool - rows:,}."
    return f"Use n of at least {rows:,}."


def check_tuples_fit(design: Design, m: int) -> None:
    """Refuses tuples of more rows than a design has."""
    if m > design.row_count:
        raise ValueError(
            f"A tuple of m = {m} needs {m} distinct rows, but n = {design.n:,} gives {design.row_count:,}. "
            f"{n_for_rows(design, m)} Or lower m."
        )
