"""Bounds whose variables are too wide for a count table: f-CMI, and all 2^m losses of a tuple."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from genbound_jax import devices
from genbound_jax.bounds import square_root
from genbound_jax.estimation.counting import HostTerms, Recipe
from genbound_jax.estimation.source import Source
from genbound_jax.estimation.tuples import Tile

MAX_M = 3
NAMES = ("all_losses", "f_cmi")


def _entropy(codes: Int[np.ndarray, "*batch runs"]) -> Float[np.ndarray, "*batch"]:
    runs = codes.shape[-1]
    ordered, places = np.sort(codes), np.arange(runs)
    starts = np.where(np.diff(ordered, prepend=-1) != 0, places, 0)
    # The j-th repeat of a value raises its count c log c by these steps.
    steps = np.diff((places + 1) * np.log(places + 1), prepend=0)
    return np.log(runs) - steps[places - np.maximum.accumulate(starts, -1)].sum(-1) / runs


def _bound(
    codes: Int[np.ndarray, "*batch runs"], bits: Int[np.ndarray, "*batch runs"], m: int, reference: bool
) -> Float[np.ndarray, "*batch"]:
    prior = m * np.log(2) if reference else _entropy(bits)
    information = prior + _entropy(codes) - _entropy(codes * 2**m + bits)
    return square_root(np.where(information < 1e-13, 0, information))


def wide_terms(source: Source, masks: Bool[np.ndarray, "k1 k2 n"], recipe: Recipe) -> HostTerms | None:
    """Theorem 4.1 and f-CMI within each supersample, or None where the outputs do not give them."""
    mixed, m = source.mixed_losses(), source.m
    if mixed is None or m > MAX_M or recipe.grid:
        return None

    def terms(batch: Tile) -> dict[str, Float[np.ndarray, "devices k1 lines width"]]:
        def runs_last(values: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(values.transpose(2, 0, 3, 4, 1))

        bits = runs_last(masks[:, :, batch.where] @ (1 << np.arange(m, dtype=np.int32)[::-1]))
        by_role = devices.to_host(mixed(batch.where)) != 0
        by_role = by_role.reshape(len(by_role), source.k1, source.k2, *by_role.shape[2:])
        # The columns that a choice of roles stands for are that choice XOR the mask bits.
        codes = sum(np.moveaxis(by_role[:, :, :, roles], 2, -1) << (roles ^ bits) for roles in range(2**m))
        result = {"all_losses": _bound(np.asarray(codes), bits, m, recipe.reference)}
        if source.predictions is not None:
            result["f_cmi"] = _bound(
                runs_last(source.predictions[:, :, batch.where[..., 0]]), bits, 1, recipe.reference
            )
        return result

    return terms
