"""What a report has too little of: the thing which, if doubled, would narrow its intervals most."""

from __future__ import annotations

from typing import Literal, TypeAlias

from genbound_jax.uncertainty.overlap import hidden_variance
from genbound_jax.uncertainty.variances import Variances, margin

Shortage: TypeAlias = Literal["masks", "supersamples", "data", "tuples"]


def shortage(variances: Variances, of_masks: float, k1: int, groups: int, overlap: float | None) -> Shortage:
    """Predicts the margin after each doubling, and names the least.

    Twice the masks and twice the supersamples cost the same number of runs. More supersamples also lower
    Student's quantile, which decides the matter where they are very few.

    Args:
        variances: those of the limit of an information.
        of_masks: the part of `variances.design` that is noise in the runs of each supersample.
        k1: the number of supersamples. With one, nothing shows what more would bring.
        groups: the number of groups in the jackknife over the design.
        overlap: the share of samples that two supersamples have in common, if that is known.

    >>> noisy_runs = Variances(design=1.0, fit=1.0)
    >>> [shortage(noisy_runs, of_masks=1.0, k1=k1, groups=k1, overlap=0.0) for k1 in (2, 10)]
    ['supersamples', 'masks']
    """
    design, hidden = variances.design, hidden_variance(overlap, k1)
    quieter = design - min(of_masks, design) / 2
    # The bias falls as 1 / k2, and the fit's standard error with it.
    more_masks = variances._replace(design=quieter, overlap=hidden * quieter, fit=variances.fit / 4)
    margins: dict[Shortage, float] = {"masks": margin(more_masks, groups)}
    if k1 > 1:
        margins["supersamples"] = margin(variances._replace(design=design / 2), 2 * groups)
    if overlap and hidden:
        # Supersamples that overlap less differ more: their variance is in proportion to 1 - overlap.
        apart = design * (1 - overlap / 2) / (1 - overlap)
        more_data = variances._replace(design=apart, overlap=hidden_variance(overlap / 2, k1) * apart)
        margins["data"] = margin(more_data, groups)
    margins["tuples"] = margin(variances._replace(tuples=variances.tuples / 2), groups)
    return min(margins, key=margins.__getitem__)
