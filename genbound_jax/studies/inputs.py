"""From named arrays, as an input file or a store holds them, to the loss that they give."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from genbound_jax.design import Design
from genbound_jax.losses.builtin import Builtin, builtin, default_loss, suitable
from genbound_jax.losses.describe import TupleLosses, stored_losses, tuple_losses
from genbound_jax.losses.masked_runs import AS_MEMBERS
from genbound_jax.losses.options import Options
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.jobs import OUTPUT_KEYS
from genbound_jax.studies.settings import Measuring, Request
from genbound_jax.support.arrays import ArrayInput

STORED = "stored"
_STORED_KEYS = ("losses", "train_losses")


def _need(arrays: Arrays, key: str, purpose: str) -> np.ndarray:
    if key not in arrays:
        raise ValueError(f"The key {key} is missing, and {purpose} needs it. The keys are {sorted(arrays)}.")
    return arrays[key]


def _options(flags: Measuring) -> dict[str, Any]:
    return {field.name: getattr(flags, field.name) for field in dataclasses.fields(Options)}


def check_options(loss: Builtin, flags: Measuring, m: int) -> None:
    """Refuses, before any training, options that the loss does not have, or not at this m."""
    loss.checked_m(m, Options.checked(loss.name, loss.takes, **_options(flags)))


def requested_design(arrays: Arrays) -> tuple[Design | ArrayInput | None, ArrayInput | None]:
    """The masks or design, and the members, as `estimate` takes them. One of the two is None."""
    if "members" not in arrays:
        masks = _need(arrays, "masks", "without members every estimate")
        return Design(arrays["indices"], masks) if "indices" in arrays else masks, None
    for key in ("masks", "indices"):
        if key in arrays:
            raise ValueError(f"Both members and {key} are given, but {key} is for a paired design. Keep one.")
    return None, arrays["members"]


def _given_losses(arrays: Arrays, request: Request) -> TupleLosses:
    Options.checked(STORED, (), **_options(request))
    if "losses" in arrays:
        m = 1
        losses = stored_losses(arrays["losses"], loss_range=request.loss_range, clip=request.clip)
    else:
        train, test = (
            _need(arrays, key, "without the key losses a stored loss")
            for key in ("train_losses", "test_losses")
        )
        m = train.ndim - arrays["members" if "members" in arrays else "masks"].ndim + 1
        losses = stored_losses(train=train, test=test, loss_range=request.loss_range, clip=request.clip)
    if request.m not in (None, m):
        raise ValueError(
            f"The stored losses have m = {m}, not {request.m}. Another m needs outputs, such as embeddings."
        )
    return losses


def _classes(arrays: Arrays, loss: str) -> np.ndarray:
    samples = arrays["members"].size if "members" in arrays else 2 * arrays["masks"].size
    if "logits" in arrays:
        if arrays["logits"].size == samples:
            raise ValueError(
                f"logits has shape {arrays['logits'].shape}, with no axis of 2 or more classes. "
                "Add it, or save predictions." + ("" if "members" in arrays else AS_MEMBERS)
            )
        return arrays["logits"]
    predictions = _need(arrays, "predictions", f"without logits the {loss} loss")
    if predictions.size > samples:  # Too few are refused by their shape.
        raise ValueError(
            f"predictions has shape {predictions.shape}, not one label for each sample of each run. "
            "Save class scores as logits."
        )
    return predictions


def _outputs(arrays: Arrays, loss: Builtin) -> np.ndarray:
    if loss.reads == "classes":
        return _classes(arrays, loss.name)
    if loss.reads != "scores":
        return _need(arrays, "embeddings", f"the {loss.name} loss")
    if "scores" not in arrays and "logits" in arrays and arrays["logits"].shape[-1:] == (2,):
        return arrays["logits"][..., 1].astype(float) - arrays["logits"][..., 0]
    return _need(arrays, "scores", f"the {loss.name} loss")


def _kinds_present(arrays: Arrays, m: int | None) -> list[str]:
    """The kinds of output to choose a loss from. There is one, or m tells them apart."""
    present = [key for key in OUTPUT_KEYS if key in arrays]
    if not present and "test_losses" in arrays:
        present = ["train_losses"]
    if "logits" in present and "predictions" in present:
        present.remove("predictions")
    if not present:
        raise ValueError(
            f"Nothing to measure: none of the keys {', '.join(OUTPUT_KEYS)} is among {sorted(arrays)}."
        )
    stored = " (`loss='stored'` for the losses)" if set(_STORED_KEYS) & set(present) else ""
    if len(present) > 1 and (m is None or stored):
        raise ValueError(
            f"Both {present[0]} and {present[1]} are given. Choose with `loss`{stored}, or store only one."
        )
    return present


def _default_for(present: list[str], m: int | None) -> str:
    if present == ["scores"]:
        return suitable(max(m or 2, 2), "scores")[0].name
    if m is None:
        m = 2 if present == ["embeddings"] else 1
    return default_loss(m)


def requested_losses(arrays: Arrays, request: Request) -> TupleLosses:
    """The loss that the request names, or else the one that the arrays suggest."""
    name = request.loss
    if name == STORED:
        return _given_losses(arrays, request)
    if name is None:
        present = _kinds_present(arrays, request.m)
        if present[0] in _STORED_KEYS:
            return _given_losses(arrays, request)
        name = _default_for(present, request.m)
    loss = builtin(name)
    labels = None if loss.reads == "views" else _need(arrays, "labels", f"the {name} loss")
    thresholds = arrays.get("thresholds") if loss.scorer else None
    outputs = _outputs(arrays, loss)
    return tuple_losses(
        name,
        outputs,
        labels,
        m=request.m,
        thresholds=thresholds,
        loss_range=request.loss_range,
        **_options(request),
    )
