"""`genbound certify`: one model's outputs from a file, and their certificate."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import numpy as np

from genbound_jax.certificates.certify import certify
from genbound_jax.cli.guard import in_flags
from genbound_jax.cli.running import start
from genbound_jax.losses.outputs import OUTPUT_NAMES
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.storage.files import Arrays, read_npz
from genbound_jax.studies.inputs import requested_losses
from genbound_jax.studies.measures import Measure
from genbound_jax.tasks.flags import Machine

_KEYS = (*OUTPUT_NAMES, "labels", "classes", "thresholds", "groups")


def _read(path: Path) -> Arrays:
    """An unknown key is refused, since groups under another name would void the certificate in silence."""
    arrays = read_npz(path)
    if arrays.keys() & {"masks", "members"}:
        raise ValueError(f"{path} holds many runs, not one model. Measure it with: genbound estimate {path}")
    if unknown := sorted(arrays.keys() - set(_KEYS)):
        raise ValueError(
            f"{path} has keys that a certificate cannot use: {', '.join(unknown)}. Remove them, or rename "
            f"them to one of {', '.join(_KEYS)}."
        )
    return arrays


def _losses(arrays: Arrays, measure: Measure, threshold: float | None) -> TupleLosses:
    """`threshold` serves a file that has none of its own."""
    with_threshold = arrays if threshold is None else {"thresholds": np.array(threshold)} | arrays
    losses = requested_losses(with_threshold, measure)
    if losses.thresholds and "thresholds" not in with_threshold:
        raise ValueError(
            f"The {losses.name} loss needs a threshold that was chosen on other samples. Give --threshold, "
            "or a --loss that has none, such as triplet_order."
        )
    if threshold is not None and not losses.thresholds:
        raise ValueError(f"The {losses.name} loss has no threshold. Leave --threshold out.")
    return losses


def _groups(files: list[Arrays]) -> np.ndarray | None:
    given = [arrays["groups"] for arrays in files if "groups" in arrays]
    if len(given) == 2 and not np.array_equal(given[0], given[1]):
        raise ValueError("The two files have different groups. Give both models the same samples.")
    return given[0] if given else None


def certify_files(
    paths: list[Path], flags: object, *, threshold: float | None, confidence: float, as_json: bool
) -> None:
    """Prints the certificate of one file, or of the first of two against the second."""
    files = list(map(_read, paths))
    if threshold is not None and all("thresholds" in arrays for arrays in files):
        raise ValueError(f"{paths[0]} has a threshold of its own. Leave --threshold out.")
    start(Machine())
    measure = Measure.of_flags(vars(flags))
    first, *others = (_losses(arrays, measure, threshold) for arrays in files)
    against = others[0] if others else None
    found = certify(
        first, against=against, confidence=confidence, groups=_groups(files), seed=measure.options["seed"]
    )
    print(json.dumps(dataclasses.asdict(found)) if as_json else in_flags(str(found)))
