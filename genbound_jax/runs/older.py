"""Reading the `design.npz` of formats 1 and 2. Only here is a folder's kind told from its keys."""

from __future__ import annotations

import json

import numpy as np

from genbound_jax.runs.record import PROGRAM, TRACKING, Arrays, Fingerprint, Kind, StoredMeasure

# The keys by which `kind_of` tells the kinds apart.
TELLING_KEYS = ("kind", "learner_digest", "name", "epochs")
# What an older file may lack and still serve, if it was edited and so cannot be written again.
DISPENSABLE_KEYS = {"measures", "name", "params", "data_digest", "data_notes", "files"}


def kind_of(arrays: Arrays) -> Kind:
    """The kind of a design file of any format."""
    if "kind" in arrays:
        return Kind(str(arrays["kind"]))
    if "learner_digest" in arrays:
        return Kind.STUDY if "name" in arrays else Kind.SWEEP
    return Kind.TASK if "epochs" in arrays else Kind.JOBS


def in_present_format(stored: Arrays, version: int) -> Arrays:
    """The arrays of a design file, as they would be written now."""
    if "kind" in stored:
        return stored
    kind = kind_of(stored)
    arrays = stored | {"kind": np.array(kind.value)}
    if kind is Kind.JOBS:
        return arrays
    if version == 1:  # It took a learner's digest in another way.
        arrays.pop("learner_digest", None)
    if "loss" in arrays:  # There was one loss, and an m of 0 stood for n.
        options = json.loads(str(arrays.pop("loss_options", "{}")))
        if m := int(arrays.pop("m", 0)):
            options["m"] = m
        measure = StoredMeasure(None, str(arrays.pop("loss")), options)
        arrays["measures"] = np.array(json.dumps([measure._asdict()]))
    if str(arrays.get("data_notes")) == "[]":
        del arrays["data_notes"]
    return arrays


def are_comparable(stored: Fingerprint, present: Fingerprint) -> bool:
    """Before 0.3, SGLD's tracking was no part of a learner, and had other operations for the same numbers."""
    return not (present.parts.get(TRACKING) and stored.parts.keys() == {PROGRAM})
