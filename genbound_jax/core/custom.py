"""Checking the bounds that a user brings."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from genbound_jax import devices
from genbound_jax.core.bound import Bound, NamedBounds, Term
from genbound_jax.core.catalog import RESERVED, CoreTerms
from genbound_jax.core.numerics import Values
from genbound_jax.core.tables import PerTable, Tables
from genbound_jax.support.needs_jax import needs_jax

# A bare term stands for the bound that is its mean.
CustomBounds = Mapping[str, Bound | Term]


def _checked_term(name: str, term: Term | str) -> Term | str:
    if isinstance(term, str) and term in CoreTerms._fields:
        return term
    if not callable(term):
        raise ValueError(
            f"A term of the bound {name!r} must be a function of the tables, or one of "
            f"{', '.join(CoreTerms._fields)}, but is {term!r}."
        )

    def checked(tables: Tables) -> PerTable:
        values = term(tables)
        if values is None or np.shape(values) != tables.counts.shape[3:]:
            raise ValueError(f"A term of the bound {name!r} must return one number for each table.")
        return values

    return devices.fresh(needs_jax(checked, f"the bound {name!r}"))


def _checked_bound(name: str, given: Bound | Term) -> Bound:
    if not isinstance(name, str) or name in RESERVED or name.startswith("conditional_"):
        raise ValueError(f"A bound of your own needs a text as its name, and a new one, but has {name!r}.")
    bound = Bound.mean_of(given) if callable(given) else given
    if not (isinstance(bound, Bound) and isinstance(bound.terms, Mapping) and callable(bound.formula)):
        raise ValueError(
            f"The bound {name!r} must be a function of the tables, or a gb.bounds.Bound with a dict of "
            "`terms` and a function as its `formula`."
        )

    def formula(train_risk: Values, means: Mapping[str, Values]) -> Values:
        gap = bound.formula(train_risk, means)
        if gap is None or np.shape(gap) != np.shape(train_risk):
            raise ValueError(f"The formula of the bound {name!r} must return one number, but gave {gap!r}.")
        return gap

    terms = {label: _checked_term(name, term) for label, term in bound.terms.items()}
    return Bound(terms, devices.fresh(needs_jax(formula, f"the formula of the bound {name!r}")))


def checked_bounds(custom_bounds: CustomBounds | None) -> NamedBounds:
    """A user's bounds as records, whose functions are traced anew and explain what is wrong with them."""
    if custom_bounds is not None and not isinstance(custom_bounds, Mapping):
        raise ValueError("`custom_bounds` must be a dict that names each bound, as {'mine': bound} does.")
    return tuple((name, _checked_bound(name, bound)) for name, bound in (custom_bounds or {}).items())
