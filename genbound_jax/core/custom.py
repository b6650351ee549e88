"""Checking the bounds that a user brings."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from genbound_jax import devices
from genbound_jax.core.bound import Bound, Formula, NamedBounds, Term
from genbound_jax.core.catalog import BUILT_IN, NAMED_TERMS, RISKS
from genbound_jax.core.numerics import Values
from genbound_jax.core.tables import PerTable, Tables
from genbound_jax.support.arrays import namespace
from genbound_jax.support.needs_jax import needs_jax

# A bare term stands for the bound that is its mean.
CustomBounds = Mapping[str, Bound | Term]
_RESERVED = {*BUILT_IN, *NAMED_TERMS, *RISKS, "counts", "gap", "test_risk"}


def _checked_term(name: str, term: Term | str) -> Term | str:
    if isinstance(term, str) and term in NAMED_TERMS:
        return term
    if not callable(term):
        raise ValueError(
            f"A term of the bound {name!r} must be a function of the tables, or one of "
            f"{', '.join(NAMED_TERMS)}, but is {term!r}."
        )

    @np.errstate(divide="ignore", invalid="ignore")  # A note names a bound that is not defined.
    def checked(tables: Tables) -> PerTable:
        values = term(tables)
        if values is None or np.shape(values) != tables.counts.shape[3:]:
            raise ValueError(f"A term of the bound {name!r} must return one number for each table.")
        return values

    return devices.fresh(needs_jax(checked, f"the bound {name!r}"))


def _checked_formula(name: str, formula: Formula) -> Formula:
    def of_numbers(train_risk: Values, means: Mapping[str, Values]) -> Values:
        gap = formula(train_risk, means)
        if gap is None or np.shape(gap) != np.shape(train_risk):
            raise ValueError(f"The formula of the bound {name!r} must return one number, but gave {gap!r}.")
        return np.float64(gap) if namespace(train_risk) is np else gap

    def elementwise(train_risk: Values, means: Mapping[str, Values]) -> Values:
        """Intervals need the formula at many points. One that cannot take arrays gets them one by one."""
        if np.ndim(train_risk) == 0:
            return of_numbers(train_risk, means)
        with contextlib.suppress(TypeError, ValueError):
            return of_numbers(train_risk, means)
        points = [{label: means[label][place] for label in means} for place in range(len(train_risk))]
        return np.array(list(map(of_numbers, train_risk, points)))

    return devices.fresh(needs_jax(elementwise, f"the formula of the bound {name!r}"))


def _checked_bound(name: str, given: Bound | Term) -> Bound:
    if not isinstance(name, str) or name in _RESERVED or name.startswith("conditional_"):
        raise ValueError(f"A bound of your own needs a text as its name, and a new one, but has {name!r}.")
    bound = Bound.mean_of(given) if callable(given) else given
    if not (isinstance(bound, Bound) and isinstance(bound.terms, Mapping) and callable(bound.formula)):
        raise ValueError(
            f"The bound {name!r} must be a function of the tables, or a gb.bounds.Bound with a dict of "
            "`terms` and a function as its `formula`."
        )
    terms = {label: _checked_term(name, term) for label, term in bound.terms.items()}
    return Bound(terms, _checked_formula(name, bound.formula))


def checked_bounds(custom_bounds: CustomBounds | None) -> NamedBounds:
    """A user's bounds as records, whose functions are traced anew and explain what is wrong with them."""
    if custom_bounds is not None and not isinstance(custom_bounds, Mapping):
        raise ValueError("`custom_bounds` must be a dict that names each bound, as {'mine': bound} does.")
    return tuple((name, _checked_bound(name, bound)) for name, bound in (custom_bounds or {}).items())
