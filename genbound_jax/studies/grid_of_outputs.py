"""`estimate_grid`: the reports of runs that the user's own `vmap` trained over hyper-parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from genbound_jax import devices
from genbound_jax.design import Design
from genbound_jax.design.swept import digest_of_swept_data
from genbound_jax.estimation.estimate import estimate
from genbound_jax.exports.collection import Reports
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.plugin.point import checked_losses
from genbound_jax.reading.alignment import read_outputs
from genbound_jax.studies.variants import grid_of
from genbound_jax.support.arrays import ArrayInput


def _entry(array: ArrayInput, name: str, point: tuple[int, ...], sizes: Mapping[str, int]) -> ArrayInput:
    """The part of an array, or of nested lists, at one point of the grid."""
    if isinstance(array, jax.Array):
        array = np.asarray(array)  # JAX would compile its indexing.
    for axis, (param, size) in enumerate(sizes.items()):
        length = len(array) if isinstance(array, list) or np.ndim(array) else 0
        if length != size:
            raise ValueError(
                f"`{name}` needs a leading axis for each of `params`, in their order, but {param} has {size} "
                f"values and axis {axis} has {length}. Give the values that you mapped over, the outermost "
                "first."
            )
        array = array[point[axis]]
    return array


def _losses_at(losses: TupleLosses, point: tuple[int, ...], sizes: Mapping[str, int]) -> TupleLosses:
    """The same loss on the runs of one point."""

    def at_point(name: str, arrays: PyTree) -> PyTree:
        return jax.tree.map(
            lambda array: _entry(array, name, point, sizes),
            arrays,
            is_leaf=lambda node: isinstance(node, list),
        )

    outputs = at_point("losses" if losses.loss == "stored" else "outputs", losses.outputs)
    outputs, labels, _ = read_outputs(outputs, losses.labels)  # Only now is it clear which lists are runs.
    thresholds = losses.own_thresholds
    if thresholds is not None and np.ndim(thresholds):  # One number serves every point.
        thresholds = at_point("thresholds", thresholds)
    return dataclasses.replace(
        losses,
        output=losses.output._replace(values=outputs),
        labels=labels,
        own_thresholds=thresholds,
        parts=tuple((weight, _losses_at(part, point, sizes)) for weight, part in losses.parts),
    )


def estimate_grid(
    design: Design | ArrayInput | None = None,
    losses: TupleLosses | None = None,
    *,
    params: Mapping[str, object],
    **options: Any,
) -> Reports:
    """`estimate` at each point of a grid of hyper-parameters, whose runs share one design.

    The points have one shape, so the programs that are compiled for the first serve them all.

    Args:
        design: as in `estimate`.
        losses: from `tuple_losses`, `stored_losses` or `mixture`. Their outputs or stored losses have one
            leading axis for each of `params`, as `vmap` gives them, and so have `thresholds` that are more
            than one number. Labels have none.
        params: the values of each hyper-parameter, in the order of those axes.
        **options: any other keyword of `estimate`, such as `name` or `bounds`.

    Returns:
        A report for each point, with its `params`. The last hyper-parameter changes fastest, as in `study`.

    >>> import genbound_jax as gb
    >>> design = gb.draw_design(0, pool_size=100, n=10, k1=1, k2=4)
    >>> test = np.stack([np.zeros((1, 4, 10)), np.ones((1, 4, 10))])
    >>> losses = gb.stored_losses(train=0 * test, test=test)
    >>> [(each.params, each.gap) for each in estimate_grid(design, losses, params={"width": [8, 64]})]
    [({'width': 8}, 0.0), ({'width': 64}, 1.0)]
    """
    devices.check_untraced("estimate_grid")
    losses = checked_losses(losses)
    labels = {name: list(values) for name, values in grid_of(params).items()}
    sizes = {name: len(values) for name, values in labels.items()}

    reports = []
    for point in np.ndindex(*sizes.values()):
        settings = {name: labels[name][place] for name, place in zip(labels, point, strict=True)}
        at_point = _losses_at(losses, point, sizes)
        try:
            reports.append(estimate(design, at_point, params=settings, **options))
        except ValueError as error:
            error.add_note(
                f"This was at {settings}. Only outputs, losses and thresholds have the grid's axes."
            )
            raise
    masks = design.masks if isinstance(design, Design) else design
    data_digest = None if masks is None else digest_of_swept_data(masks, losses.labels)
    return Reports(dataclasses.replace(report, data_digest=data_digest) for report in reports)
