"""Each bound's limit: an estimate of its value at unlimited masks. docs/runs.md explains the method."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from genbound_jax.core import catalog, formulas
from genbound_jax.core.catalog import CoreTerms, Risks
from genbound_jax.core.numerics import Values
from genbound_jax.uncertainty.fit import Fit, Fitted, fit_tables, fitted_tuples
from genbound_jax.uncertainty.measured import Measured, Part, Statistics
from genbound_jax.uncertainty.runs import Runs
from genbound_jax.uncertainty.subset import stack


def _fit(part: Part, runs: Runs, rng: np.random.Generator) -> Fit:
    levels = part.recipe.levels
    tuples = np.sort(rng.permutation(part.subset.size)[: fitted_tuples(runs.k1, runs.k2, levels)])
    return fit_tables(rng, runs.units(part.subset, tuples, levels), part.recipe)


def _evenness(means: CoreTerms) -> Values:
    """The mean root of I_difference over the root of its mean. It is 1 where all tuples leak alike."""
    return (means.square_root + 1e-9) / (formulas.square_root(np.maximum(means.difference, 0)) + 1e-9)


def evenness(read: CoreTerms, fitted: Fitted) -> Values:
    """The plug-in's evenness over all tuples, changed as the fit changes that of its own tuples."""
    return np.clip(_evenness(read) * _evenness(fitted.laws) / _evenness(fitted.read), 0, 1)


class Limits:
    """The limits of a mixture's informations and bounds.

    Attributes:
        informations: the measured means less their fitted bias. One that is truly near 0 can be negative.
        evenness: the square-root bound over sqrt(2 mean I_difference).
    """

    def __init__(self, measured: Measured, runs: Runs, rng: np.random.Generator) -> None:
        self.measured, self.runs = measured, runs
        self._fits: Sequence[Fit] = [_fit(part, runs, rng) for part in measured.parts]
        self.fitted = measured.of_subsets([fit.whole for fit in self._fits])
        self.informations: CoreTerms = jax.tree.map(np.subtract, measured.core, self.fitted.bias)
        self.evenness = evenness(measured.core, self.fitted)
        # No bound can truly be below the gap, or below 0.
        self._least = max(measured.values["gap"], 0.0)

    def refitted(self) -> Fitted:
        """The fit without each group of supersamples, or with k1 = 1 of units. The clusters stay."""
        runs = self.runs
        if runs.k1 == 1:
            refits = [stack(map(fit.without_units, runs.groups)) for fit in self._fits]
        else:
            refits = [stack(map(fit.without_supersamples, runs.supersample_groups)) for fit in self._fits]
        return self.measured.of_subsets(refits)

    def bounds(
        self, risks: Risks, informations: CoreTerms, evenness: Values, *, further: bool = False
    ) -> Statistics:
        """The bounds that follow from the means of the informations."""
        core = CoreTerms._make(np.maximum(each, 0) for each in informations)
        core = core._replace(square_root=evenness * formulas.square_root(core.difference))
        return catalog.gap_bounds(risks, core, binary=self.measured.binary, further=further)

    def values(self) -> dict[str, float]:
        """The limit of every bound that count tables give."""
        measured, recipe = self.measured, self.measured.parts[0].recipe
        values = self.bounds(measured.risks, self.informations, self.evenness, further=bool(recipe.further))
        if recipe.further:
            values |= catalog.interpolating_bound(measured.risks, self.informations, binary=measured.binary)
        biases = measured.of_subsets([fit.further_biases() for fit in self._fits])
        values |= {name: measured.means.terms.further[name].mean() - bias for name, bias in biases.items()}
        # A user's formula may be no bound, and then its limit should show that.
        own = dict(recipe.custom)
        finite = {name: float(value) for name, value in values.items() if np.isfinite(value)}
        return {name: value if name in own else max(value, self._least) for name, value in finite.items()}

    def reported_informations(self) -> dict[str, float]:
        """The limits of the four informations."""
        return {kind: max(float(value), 0.0) for kind, value in self.informations.informations().items()}
