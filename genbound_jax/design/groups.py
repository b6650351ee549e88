"""Grouped data, such as several samples from each patient. Only the groups are independent."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from genbound_jax.support.arrays import ArrayInput, as_array


def group_numbers(groups: ArrayInput, size: int) -> Int[np.ndarray, " size"]:
    """Each sample's group as a number from 0, in the order in which the groups first appear.

    >>> group_numbers(["b", "a", "b"], 3).tolist()
    [0, 1, 0]
    """
    identifiers = as_array(groups, "groups")
    if identifiers.shape != (size,):
        raise ValueError(
            f"`groups` needs a value for each of the {size:,} samples, but has shape {identifiers.shape}."
        )
    if (identifiers != identifiers).any():
        raise ValueError(
            "`groups` has missing values. Give every sample a group, or leave those samples out."
        )
    _, firsts, sorted_numbers = np.unique(identifiers, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[sorted_numbers]
