"""Each bound's limit: an estimate of its value at unlimited masks, from the plug-in means and their bias."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from genbound_jax.core import catalog, formulas
from genbound_jax.core.catalog import CoreTerms, Risks
from genbound_jax.core.numerics import Values
from genbound_jax.uncertainty.constants import Constants
from genbound_jax.uncertainty.correction import ByInformation, Correction
from genbound_jax.uncertainty.measured import Measured


class LimitTerms(NamedTuple):
    """The limits of the mean informations, named as in `CoreTerms`. One that is truly near 0 can be negative.

    `evenness` is mean sqrt(2 I_difference) over sqrt(2 mean I_difference). It is 1 where all tuples leak
    alike, and near 0 where a few hold the whole leak.
    """

    difference: Values
    pair: Values
    minus: Values
    plus: Values
    least: Values
    evenness: Values

    def as_core(self) -> CoreTerms:
        """The terms that the theorems take."""
        difference, pair, minus, plus, least = (np.maximum(each, 0) for each in self[:5])
        square_root = self.evenness * formulas.square_root(difference)
        return CoreTerms(difference, pair, minus, plus, least, square_root)


def _shapes(means: CoreTerms) -> tuple[Values, Values]:
    """The two terms that are not sums over cells, each over its value if all tuples were alike.

    They are mean min(I_pair, I_minus + I_plus) and mean sqrt(2 I_difference). By Jensen's inequality
    neither ratio passes 1.
    """
    difference, pair, minus, plus, least, root = (np.maximum(each, 0) for each in means)
    least_if_alike = np.minimum(pair, minus + plus)
    root_if_alike = formulas.square_root(difference)
    return (least + 1e-9) / (least_if_alike + 1e-9), (root + 1e-9) / (root_if_alike + 1e-9)


def limit_terms(read: CoreTerms, bias: ByInformation, correction: Correction) -> LimitTerms:
    """Corrects the plug-in means over all tuples.

    The four informations lose their bias. The two shapes are multiplied by the factor by which they
    change from the fitted tables to those tables' estimated laws.
    """
    difference, pair, minus, plus = (value - each for value, each in zip(read[:4], bias, strict=True))
    shapes = zip(_shapes(read), _shapes(correction.laws), _shapes(correction.read), strict=True)
    least_shape, evenness = (
        np.minimum(shape * of_laws / of_tables, 1) for shape, of_laws, of_tables in shapes
    )
    least = least_shape * np.minimum(pair, minus + plus)
    return LimitTerms(difference, pair, minus, plus, least, evenness)


def fit_errors(read: CoreTerms, correction: Correction, constants: Constants) -> CoreTerms:
    """The standard errors that the terms' limits owe to the model of their bias.

    That of `square_root` is only the part that comes from how evenly the tuples leak, which noise hides.
    """
    errors = constants.fit_error * correction.modelled_bias
    low, high = (limit_terms(read, correction.bias + sign * errors, correction) for sign in (1, -1))
    of_evenness = constants.root_error * formulas.square_root(correction.modelled_bias[0])
    difference, pair, minus, plus = errors
    return CoreTerms(difference, pair, minus, plus, (high.least - low.least) / 2, square_root=of_evenness)


def limit_values(measured: Measured, terms: LimitTerms, correction: Correction) -> dict[str, float]:
    """The limit of every bound that count tables give."""
    recipe, core = measured.parts[0].recipe, terms.as_core()
    risks: Risks = measured.risks
    users_own, own_means = dict(recipe.custom), {}
    for key, bias in correction.further_bias.items():
        read = measured.means.terms.further[key].mean()
        # A formula may take the root of a term. A user's bare term, which has its bound's name, meets none.
        own_means[key] = read - bias if read < 0 or key in users_own else max(read - bias, np.float64(0))
    besides = recipe.further + recipe.custom
    values = catalog.gap_bounds(risks, core, binary=measured.binary, besides=besides, own_means=own_means)

    # No bound can truly be below the gap, or below 0. A user's formula may be no bound, and should show it.
    least = max(measured.gap, 0.0)
    finite = {name: float(value) for name, value in values.items() if np.isfinite(value)}
    return {name: value if name in users_own else max(value, least) for name, value in finite.items()}
