"""Bounds whose variables are too wide for a count table: f-CMI, and all 2^m losses of a tuple."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax import devices
from genbound_jax.core.formulas import square_root
from genbound_jax.core.information import entropy
from genbound_jax.counting.source import Source
from genbound_jax.counting.stream import HostTerms
from genbound_jax.counting.tuples import Tile

MAX_M = 3
Codes = Int[np.ndarray, "devices k1 lines width k2"]


def _bound(codes: Codes, bits: Codes, m: int, reference: bool) -> Float[np.ndarray, "devices k1 lines width"]:
    prior = m * np.log(2) if reference else entropy(bits)
    information = prior + entropy(codes) - entropy(codes * 2**m + bits)
    return square_root(np.where(information < 1e-13, 0, information))


def _runs_last(values: Shaped[np.ndarray, "k1 k2 devices lines width"]) -> Codes:
    return np.ascontiguousarray(values.transpose(2, 0, 3, 4, 1))


def _by_column(by_role: Bool[np.ndarray, "devices k1 k2 roles lines width"], bits: Codes) -> Codes:
    """All 2^m losses as one number, with a bit for each choice of columns."""
    codes = np.zeros_like(bits)
    for roles in range(by_role.shape[3]):
        losses = np.moveaxis(by_role[:, :, :, roles], 2, -1)
        columns = roles ^ bits
        codes += losses << columns
    return codes


def wide_terms(source: Source, masks: Bool[np.ndarray, "k1 k2 n"], *, reference: bool) -> HostTerms | None:
    """Theorem 4.1 and f-CMI of 0/1 losses within each supersample, or None where outputs do not give them."""
    mixed, m = source.mixed_losses(), source.m
    if mixed is None or m > MAX_M:
        return None
    place_values = 1 << np.arange(m, dtype=np.int32)[::-1]

    def terms(batch: Tile) -> dict[str, Float[np.ndarray, "devices k1 lines width"]]:
        bits = _runs_last(masks[:, :, batch.where] @ place_values)
        by_role = devices.to_host(mixed(batch.where)) > 0
        by_role = by_role.reshape(len(by_role), source.k1, source.k2, *by_role.shape[2:])
        result = {"all_losses": _bound(_by_column(by_role, bits), bits, m, reference)}
        if source.predictions is not None:
            predictions = _runs_last(source.predictions[:, :, batch.where[..., 0]])
            result["f_cmi"] = _bound(predictions, bits, 1, reference)
        return result

    return terms
