"""Antithetic pairs: two runs of a supersample, each of which trains on what the other holds out."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Int

from genbound_jax.support.arrays import AnyArray, namespace


def with_complements(masks: Bool[AnyArray, "pairs n"]) -> Bool[np.ndarray, "2*pairs n"]:
    """Each mask, followed by its complement."""
    pairs = namespace(masks).stack([masks, ~masks], 1)
    return pairs.reshape(-1, masks.shape[1])


def complementary_runs(masks: Bool[np.ndarray, "k2 n"]) -> Int[np.ndarray, "pairs 2"]:
    """The pairs among one supersample's runs, which may come in any order. No run is in two pairs."""
    waiting: dict[bytes, list[int]] = {}
    pairs = []
    for run, mask in enumerate(masks):
        if partners := waiting.get((~mask).tobytes()):
            pairs.append((partners.pop(), run))
        else:
            waiting.setdefault(mask.tobytes(), []).append(run)
    return np.array(pairs, int).reshape(-1, 2)


def antithetic_pairs(masks: Bool[np.ndarray, "k1 k2 n"]) -> Int[np.ndarray, "k1 pairs 2"] | None:
    """The pairs of every supersample, or None unless every run has a partner."""
    pairs = [complementary_runs(supersample) for supersample in masks]
    is_complete = all(each.size == masks.shape[1] for each in pairs)
    return np.array(pairs) if is_complete else None
