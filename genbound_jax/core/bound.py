"""The record of a bound: terms to average over tuples, and a formula of those means."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from genbound_jax.core.numerics import Values
from genbound_jax.core.tables import PerTable, Tables
from genbound_jax.support.arrays import namespace

Term = Callable[[Tables], PerTable]
Formula = Callable[[Values, Mapping[str, Values]], Values]


@dataclasses.dataclass(frozen=True, eq=False)
class Bound:
    """A bound on the gap of a loss in [0, 1], to pass in `custom_bounds`.

    Each term is averaged over tuples, supersamples and the parts of a mixture. The formula then gets those
    means. It must therefore hold for averages, as a formula that is concave in all its arguments does.

    Attributes:
        terms: by name, a function that gives one number for each count table in a `Tables`. In its place
            can stand the name of one that is always measured: the informations "difference", "pair", "minus"
            and "plus", "least" for min(I_pair, I_minus + I_plus), "square_root" for sqrt(2 I_difference), or
            "train_square" for the squared training risk of a run.
        formula: `formula(train_risk, means)` gives the bound, where `means` has the mean of each term.

    >>> import genbound_jax as gb
    >>> pinsker = Bound(
    ...     terms={"i": lambda tables: tables.difference.information},
    ...     formula=lambda train_risk, means: (2 * means["i"]) ** 0.5,
    ... )
    >>> identity = [[1, 0], [0, 1]]
    >>> memoriser = dict(n=1, m=1, mu=[0.5, 0.5], loss_table=[[0, 1], [1, 0]], algorithm_table=identity)
    >>> round(gb.solve_exact(memoriser, custom_bounds={"own": pinsker})["bounds"]["own"]["gap"], 4)
    0.8326
    """

    terms: Mapping[str, Term | str]
    formula: Formula

    @classmethod
    def mean_of(cls, term: Term | str) -> Bound:
        """The bound that is just the mean of one term."""
        return cls({"": term}, lambda train_risk, means: means[""])

    def sources(self, name: str) -> dict[str, str]:
        """For each term, its key among the means of all bounds, where this bound is called `name`."""
        own = {label: f"{name}[{label!r}]" if label else name for label in self.terms}
        return {label: term if isinstance(term, str) else own[label] for label, term in self.terms.items()}


# A tuple, since it is hashed as a part of a compiled pass.
NamedBounds = tuple[tuple[str, Bound], ...]


def own_terms(bounds: NamedBounds, tables: Tables) -> dict[str, PerTable]:
    """The value at each table of all terms that are functions, under their keys in `Bound.sources`."""
    values = {}
    for name, bound in bounds:
        for label, key in bound.sources(name).items():
            if callable(term := bound.terms[label]):
                values[key] = namespace(tables.counts).asarray(term(tables))
    return values
