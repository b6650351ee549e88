"""The limits of the terms: their means at unlimited masks, from the plug-in means and their bias."""

from __future__ import annotations

import numpy as np

from genbound_jax.core import formulas
from genbound_jax.core.catalog import CoreTerms, NamedMeans
from genbound_jax.core.numerics import Values
from genbound_jax.uncertainty.constants import Constants
from genbound_jax.uncertainty.correction import ByInformation, Correction
from genbound_jax.uncertainty.linking import Links


def _shapes(means: CoreTerms) -> tuple[Values, Values]:
    """The two terms that are not sums over cells, each over its value if all tuples were alike.

    They are mean min(I_pair, I_minus + I_plus) and mean sqrt(2 I_difference). By Jensen's inequality
    neither ratio passes 1.
    """
    difference, pair, minus, plus, least, root = (np.maximum(each, 0) for each in means)
    least_if_alike = np.minimum(pair, minus + plus)
    root_if_alike = formulas.square_root(difference)
    return (least + 1e-9) / (least_if_alike + 1e-9), (root + 1e-9) / (root_if_alike + 1e-9)


def _core_limits(read: CoreTerms, bias: ByInformation, correction: Correction) -> CoreTerms:
    """Corrects the plug-in means over all tuples. An information that is truly near 0 can turn negative.

    The four informations lose their bias. The two shapes are multiplied by the factor by which they
    change from the fitted tables to those tables' estimated laws.
    """
    difference, pair, minus, plus = (value - each for value, each in zip(read[:4], bias, strict=True))
    shapes = zip(_shapes(read), _shapes(correction.laws), _shapes(correction.read), strict=True)
    least_shape, evenness = (
        np.minimum(shape * of_laws / of_tables, 1) for shape, of_laws, of_tables in shapes
    )
    least = least_shape * np.minimum(pair, minus + plus)
    square_root = evenness * formulas.square_root(np.maximum(difference, 0))
    return CoreTerms(difference, pair, minus, plus, least, square_root)


def _fit_errors(read: CoreTerms, correction: Correction, constants: Constants) -> CoreTerms:
    """The standard errors that the core terms' limits owe to the model of their bias.

    That of `square_root` is only the part that comes from how evenly the tuples leak, which noise hides.
    """
    errors = constants.fit_error * correction.modelled_bias
    low, high = (_core_limits(read, correction.bias + sign * errors, correction) for sign in (1, -1))
    of_evenness = constants.root_error * formulas.square_root(correction.modelled_bias[0])
    difference, pair, minus, plus = errors
    return CoreTerms(difference, pair, minus, plus, (high.least - low.least) / 2, square_root=of_evenness)


def limit_means(
    read: NamedMeans, correction: Correction, links: Links, constants: Constants
) -> tuple[NamedMeans, NamedMeans]:
    """The limit of every mean, and the standard errors that they owe to the model of their bias.

    A further term follows the core terms to their limits, and loses the bias of its residual.
    """
    core = CoreTerms._make(read[name] for name in CoreTerms._fields)
    core_limits = CoreTerms._make(np.maximum(_core_limits(core, correction.bias, correction), 0))
    limits = links.following(read, core_limits._asdict())
    errors = _fit_errors(core, correction, constants)._asdict()
    for name, bias in links.residual_bias.items():
        limits[name] -= bias
        errors[name] = constants.fit_error * abs(bias)
    return limits, errors
