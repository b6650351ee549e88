"""The risk of giving every sample the same output, which a learner has to beat to be of any use."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from genbound_jax.losses.describe import TupleLosses
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.support.arrays import ranks


def _related_share(codes: Int[np.ndarray, " samples"], m: int) -> float:
    """The share of the tuples whose first two samples have one label, which no later sample has."""
    sizes, count = np.bincount(codes), len(codes)
    chances = sizes / count * (sizes - 1) / (count - 1)
    for drawn in range(2, m):
        chances *= (count - sizes - (drawn - 2)).clip(0) / (count - drawn)
    return float(chances.sum())


def constant_risk(losses: TupleLosses, masked: MaskedRuns, m: int) -> float | None:
    """The risk, on the labels of these runs, of the commonest class, the classes' shares or the mean target.

    A constant score has an AUC of one half, and constant embeddings call all tuples related, or none. Any
    other loss gives None.
    """
    call = losses.call
    labelling = losses.labelling(masked, m, Findings(), is_read=True) if call else None
    if call is None or labelling is None:
        return None
    name = call.loss.name
    if name == "auc_error":
        return 0.5
    if name in ("pair", "triplet", "npair") and losses.where is None:
        by_supersample = ranks(labelling.values).reshape(masked.k1, -1)
        related = float(np.mean([_related_share(codes, m) for codes in by_supersample]))
        return min(related, 1 - related)
    if name not in ("zero_one", "cross_entropy", "squared_error"):
        return None

    is_counted = labelling.among_counted(np.ones(labelling.values.shape[:3], bool))
    labels = np.asarray(labelling.values)[np.asarray(is_counted)]
    if name == "squared_error":
        targets = labels.reshape(len(labels), -1).astype(float)
        of_samples = ((targets - targets.mean(0)) ** 2).sum(-1)
    else:
        codes = ranks(labels).ravel()
        shares = np.bincount(codes) / len(codes)
        of_samples = codes != shares.argmax() if name == "zero_one" else -np.log(shares[codes])
    if call.loss_range and call.loss_range.clip:
        of_samples = of_samples.clip(call.loss_range.low, call.loss_range.high)
    return float(of_samples.mean())
