"""Measuring named arrays, as an input file holds them. If it names no loss, their keys suggest one."""

from __future__ import annotations

import numpy as np

from genbound_jax.design import pop_design
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.builtin import builtin, default_loss, suitable
from genbound_jax.losses.describe import stored_losses, tuple_losses
from genbound_jax.losses.options import OPTION_NAMES, Options
from genbound_jax.losses.outputs import OUTPUT_NAMES
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.report import Report
from genbound_jax.runs.record import Arrays
from genbound_jax.studies.measures import STORED, Measure

# The keys that serve one kind of loss. Two of one kind leave no doubt about what to measure.
_KINDS = {
    "embeddings": ("embeddings",),
    "classes": ("logits", "probabilities", "predictions"),
    "scores": ("scores",),
    STORED: ("losses", "train_losses", "test_losses"),
}


def _need(arrays: Arrays, key: str, purpose: str) -> np.ndarray:
    if key not in arrays:
        raise ValueError(f"The key {key} is missing, and {purpose} needs it. The keys are {sorted(arrays)}.")
    return arrays[key]


def _given_losses(arrays: Arrays, measure: Measure) -> TupleLosses:
    """The losses that the arrays hold themselves."""
    options = measure.options
    Options.checked(STORED, (), **{name: options.get(name) for name in OPTION_NAMES})
    of_range = {name: options[name] for name in ("loss_range", "clip") if name in options}
    if "losses" in arrays:
        m = 1
        losses = stored_losses(arrays["losses"], **of_range)
    else:
        purpose = "without the key losses a stored loss"
        train, test = _need(arrays, "train_losses", purpose), _need(arrays, "test_losses", purpose)
        run_axes = arrays["masks"].ndim - 1 if "masks" in arrays else 0
        m = train.ndim - run_axes
        losses = stored_losses(train=train, test=test, **of_range)
    if measure.m not in (None, m):
        raise ValueError(
            f"The stored losses have m = {m}, not {measure.m}. Another m needs outputs, such as embeddings."
        )
    return losses


def _suggested_loss(arrays: Arrays, m: int | None) -> str:
    """The loss for the one kind of output that the arrays hold. Among several, m may decide."""
    present = {kind: key for kind, keys in _KINDS.items() for key in reversed(keys) if key in arrays}
    if not present:
        known = ", ".join([*OUTPUT_NAMES, "train_losses"])
        raise ValueError(f"Nothing to measure: none of the keys {known} is among {sorted(arrays)}.")
    if len(present) > 1 and (m is None or STORED in present):
        one, other, *_ = present.values()
        stored = " (`loss='stored'` for the losses)" if STORED in present else ""
        raise ValueError(f"Both {one} and {other} are given. Choose with `loss`{stored}, or store only one.")
    if STORED in present:
        return STORED
    if present.keys() == {"scores"}:
        return suitable(max(m or 2, 2), "scores")[0].name
    if m is None:
        m = 2 if "embeddings" in present else 1
    return default_loss(m)


def requested_losses(arrays: Arrays, measure: Measure) -> TupleLosses:
    """The loss that the measure names, or else the one that the arrays suggest.

    The arrays may be those of many runs, or of one model.
    """
    name = str(measure.loss or _suggested_loss(arrays, measure.m))
    if name == STORED:
        return _given_losses(arrays, measure)
    loss = builtin(name)
    return tuple_losses(
        name,
        {key: array for key, array in arrays.items() if key in OUTPUT_NAMES},
        _need(arrays, "labels", f"the {name} loss") if loss.needs_labels else None,
        classes=arrays.get("classes"),
        thresholds=arrays.get("thresholds") if loss.scorer else None,
        **measure.of_loss,
    )


def measure_arrays(arrays: Arrays, measure: Measure) -> Report:
    """The report of the arrays of an input file."""
    design = None
    if "members" not in arrays:
        masks = _need(arrays, "masks", "without members every estimate")
        design = pop_design(dict(arrays)) if "indices" in arrays else masks
    elif paired := arrays.keys() & {"masks", "indices"}:
        key = max(paired)
        raise ValueError(f"Both members and {key} are given, but {key} is for a paired design. Keep one.")
    losses = requested_losses(arrays, measure)
    return estimate(design, losses, members=arrays.get("members"), **measure.of_estimate)
