"""scikit-learn takes (labels, scores), and we take (outputs, labels). This catches the two being swapped."""

from __future__ import annotations

import numpy as np
from jaxtyping import Shaped

from genbound_jax.losses.by_sample import without_copy
from genbound_jax.losses.labels import Labelling
from genbound_jax.losses.outputs import Output, Reads
from genbound_jax.support.arrays import is_text

# Whole numbers are more like scores than like grades if they take so many values, and this many times
# as many as the outputs do.
_MANY_VALUES, _TIMES_AS_MANY = 10, 3
_ORDER = (
    "The outputs look like labels and the labels like scores, so the two may be swapped. The order is "
    "(loss, outputs, labels), the reverse of scikit-learn's."
)


def _are_whole(values: Shaped[np.ndarray, "..."]) -> bool:
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and bool((values == values.round()).all()))


def _look_swapped(
    outputs: Shaped[np.ndarray, " n"], labels: Shaped[np.ndarray, "n *tags"], reads: Reads
) -> bool:
    if labels.dtype.kind not in "iuf" or not (is_text(outputs) or _are_whole(outputs)):
        return False
    of_outputs, of_labels = len(np.unique(outputs)), len(np.unique(labels))
    if not _are_whole(labels):
        return of_labels > of_outputs
    return reads == "scores" and of_labels >= max(_MANY_VALUES, _TIMES_AS_MANY * of_outputs)


def check_order(output: Output, reads: Reads, labelling: Labelling) -> None:
    """Refuses one model's outputs and labels if they look swapped, or notes it if they also make sense so.

    With many runs the shapes differ, so those cannot be swapped.
    """
    if reads == "values" or output.kind == "predictions":
        return
    outputs, labels = without_copy(output.values, "outputs"), labelling.values[0, :, 0]
    if outputs.size != len(labels) or not _look_swapped(outputs, labels, reads):
        return
    if reads != "scores" or is_text(outputs) or labels.size != len(labels):
        raise ValueError(f"{_ORDER} If the outputs are predicted labels, say `output='labels'`.")
    labelling.findings.note("swapped", f"{_ORDER} If the order is right, say `output='labels'`.")
