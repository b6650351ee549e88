"""Whether stored runs may be used: first from the records, and then from training some of them again.

Digests come first. But reading Python objects can never show all that a learner depends on, so one stored run
of a Python learner is also trained again, and must give the stored outputs. Where an earlier release kept no
digest to compare with, a few runs of any learner are.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from genbound_jax.design import Design
from genbound_jax.runs.older import are_comparable
from genbound_jax.runs.record import UNKNOWN, Identity, Record
from genbound_jax.support.wording import first_few

REMEDY = (
    "Choose another `out`, or delete the folder to start again. If the change cannot affect those runs, keep "
    "them with `trust_runs=True`."
)
_UNSHUFFLED = (
    " Its samples stand in order, as an earlier `sample_design` left them. To resume it, give "
    "`design._replace(indices=np.arange(design.indices.size).reshape(design.indices.shape))`."
)
# A difference passes as rounding up to this many times that which the data's last digits make, ...
_ROUNDING_MARGIN = 10
# ... but not beyond this share of the outputs' spread, or of the predicted labels.
_MOST_ROUNDING = 0.05


class Contents(NamedTuple):
    """A design with its record: what a folder holds, or is asked to hold."""

    design: Design
    record: Record


class Stored(NamedTuple):
    """What a folder holds, and which of its runs are finished."""

    design: Design
    record: Record
    finished: Bool[np.ndarray, "k1 k2"]


class Verdict(enum.Enum):
    """What becomes of the stored runs."""

    KEEP = "They are used as they are."
    SAME_DIGESTS = "They are used. If the learner is in Python, one of them must first be reproduced."
    NO_DIGESTS = "They are used if training some again reproduces them."
    REFUSE = "The folder is left untouched."


class Decision(NamedTuple):
    """A verdict, and what the folder is to hold if it is not refused.

    Attributes:
        reason: for a refusal, the rest of a sentence that starts "The runs in the folder".
    """

    verdict: Verdict
    contents: Contents
    reason: str = ""


def other_settings(stored: Mapping[str, object], wanted: Mapping[str, object]) -> str:
    """A refusal that names each of a task's stored settings that is not wanted now. It may be empty."""
    changes = [
        f"{name} {old}, not {wanted.get(name)}" for name, old in stored.items() if old != wanted.get(name)
    ]
    if not changes:
        return ""
    return (
        f"were made with other settings ({'; '.join(changes)}). Choose another `out`. Only k2 and the lists "
        "of n and m may differ."
    )


def _other_design(wanted: Design, stored: Design, used: Bool[np.ndarray, "k1 k2"]) -> str:
    """The stored runs that are `used` must have the wanted samples and masks."""
    k1, k2 = used.shape
    old, new = stored._asdict(), wanted._asdict()

    def is_same(name: str) -> bool:
        if name == "masks":
            return np.array_equal(old[name][:k1, :k2][used], new[name][:k1, :k2][used])
        return np.array_equal(old[name][:k1][used.any(1)], new[name][:k1][used.any(1)])

    # The numbers of the groups change no run.
    if old.keys() == new.keys() and all(map(is_same, old.keys() - {"units"})):
        return ""
    is_in_order = np.array_equal(stored.used_samples.ravel(), np.arange(stored.used_samples.size))
    return (
        "have another design. Only k1 and k2 may differ: draw it with the same key, pool_size, n and groups, "
        "or choose another `out`." + _UNSHUFFLED * is_in_order
    )


def _other_epochs(wanted: Identity, stored: Identity) -> str:
    if stored.epochs == wanted.epochs:
        return ""
    return f"have outputs at epochs {list(stored.epochs)}, not {list(wanted.epochs)}. Choose another `out`."


def changed_files(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The change in the files that a learner reads, if there is one."""
    paths = [path for path, digest in stored.items() if now.get(path, digest) != digest]
    return [f"other files (what changed: {first_few(paths, 3)})"] if paths else []


def made_with(changes: Sequence[str]) -> str:
    """The refusal for some changes. It is empty if there are none."""
    return f"were made with {' and '.join(changes)}. {REMEDY}" if changes else ""


def _changes(wanted: Identity, stored: Identity, used: Bool[np.ndarray, "k1 k2"]) -> list[str]:
    """What the digests say has changed since the stored runs were made."""
    changes = []
    if stored.key != wanted.key:
        changes.append("another key")

    supersamples = zip(stored.supersamples, wanted.supersamples, map(np.any, used), strict=False)
    has_other_samples = any(has_runs and old not in (UNKNOWN, new) for old, new, has_runs in supersamples)
    if has_other_samples or len({stored.pool, wanted.pool} - {None}) > 1:
        changes.append("other data")

    if stored.learner and wanted.learner and stored.learner.digest != wanted.learner.digest:
        changes.append(f"another learner (what changed: {wanted.learner.changes_from(stored.learner)})")
    return changes + changed_files(stored.files, wanted.files)


def _lacks_digests(wanted: Identity, stored: Identity) -> bool:
    """Whether the folder has no digest of the learner, of a file, or of data that is wanted now."""
    return (
        (wanted.learner is not None and stored.learner is None)
        or not wanted.files.keys() <= stored.files.keys()
        or UNKNOWN in stored.supersamples[: len(wanted.supersamples)]
    )


def _covering_design(wanted: Design, stored: Design) -> Design:
    """A design that has both the stored runs and the wanted ones. Masks that neither has are placeholders."""
    k1, k2, rows = wanted.masks.shape
    old_k1, old_k2, _ = stored.masks.shape
    masks = np.zeros((max(k1, old_k1), max(k2, old_k2), rows), np.uint8)
    masks[:, 1::2] = 1
    masks[:old_k1, :old_k2] = stored.masks
    masks[:k1, :k2] = wanted.masks
    old, new = stored._asdict(), wanted._asdict()
    by_supersample = {name: np.concatenate([new[name], old[name][k1:]]) for name in new if name != "masks"}
    return wanted._replace(masks=masks, **by_supersample)


def _covering(wanted: Contents, stored: Stored, trusted: Bool[np.ndarray, "k1 k2"] | None) -> Contents:
    """The wanted contents, with all that the folder knows of supersamples and masks beyond them."""
    design, k1 = _covering_design(wanted.design, stored.design), len(wanted.design.masks)
    new, old = wanted.record, stored.record
    labels = new.labels
    if labels is not None and len(design.masks) > k1:
        if old.labels is not None and old.labels.shape[1:] == labels.shape[1:]:
            labels = np.concatenate([labels, old.labels[k1:]])
        else:
            labels = None
    if trusted is not None:
        growth = np.subtract(design.masks.shape[:2], trusted.shape)
        trusted = np.pad(trusted, [(0, more) for more in growth])
    measures = new.measures or old.measures  # A sweep may resume a study's subfolder.
    record = dataclasses.replace(new, labels=labels, trusted_runs=trusted, measures=measures)
    supersamples = new.identity.supersamples + old.identity.supersamples[k1:]
    files = {**old.identity.files, **new.identity.files}
    return Contents(design, record.identified(supersamples=supersamples, files=files))


def decide(wanted: Contents, stored: Stored | None, *, trust_runs: bool = False) -> Decision:
    """Whether a folder's runs are the wanted ones, as far as the two records show.

    Args:
        wanted: what the folder is asked to hold.
        stored: what it holds, or None if it has no runs.
        trust_runs: keep the runs though a digest differs or is missing.
    """
    if stored is None:
        return Decision(Verdict.KEEP, wanted)
    new, old = wanted.record.identity, stored.record.identity
    if new.learner and old.learner and not are_comparable(old.learner, new.learner):
        old = dataclasses.replace(old, learner=None)
    k1, k2, _ = wanted.design.masks.shape
    used = stored.finished[:k1, :k2]

    def refusal(reason: str) -> Decision:
        return Decision(Verdict.REFUSE, wanted, reason)

    is_identified = bool(old.key or old.settings)
    if not is_identified and not trust_runs:
        return refusal(
            "do not say how they were trained, since the file that did is missing or damaged. If it was "
            "just as now, add `trust_runs=True`. If not, choose another `out`."
        )
    misfit = other_settings(old.settings, new.settings) or _other_design(wanted.design, stored.design, used)
    if misfit or (is_identified and (misfit := _other_epochs(new, old))):
        return refusal(misfit)

    changes, lacks_digests = _changes(new, old, used), _lacks_digests(new, old)
    if trust_runs:
        trusted = stored.finished if changes or lacks_digests else stored.record.trusted_runs
        return Decision(Verdict.KEEP, _covering(wanted, stored, trusted))
    if changes:
        return refusal(made_with(changes))
    if lacks_digests and stored.finished.any() and not used.any():
        return refusal(
            "were made by an earlier release, and none lies within k1 and k2. Resume the folder once with "
            "its own k1 and k2."
        )
    verdict = Verdict.NO_DIGESTS if lacks_digests else Verdict.SAME_DIGESTS
    return Decision(verdict, _covering(wanted, stored, stored.record.trusted_runs))


class Retraining(NamedTuple):
    """How far the outputs of runs that were trained again are from the stored ones, and from a repeat."""

    from_stored: float
    from_itself: float = 0.0


class Finding(NamedTuple):
    """What retraining has shown. Each text is the rest of a sentence that starts "The runs in the folder"."""

    refusal: str = ""
    doubt: str = ""


def without_digests(found: Retraining, *, is_traced: bool) -> Finding:
    """Judges runs by retraining alone. A traced learner's repeat is with other rounding, which may pass."""
    start = "were made by an earlier release"
    rounding = min(_ROUNDING_MARGIN * found.from_itself, _MOST_ROUNDING) if is_traced else 0.0
    if found.from_stored <= rounding:
        return Finding()
    if found.from_itself > (_MOST_ROUNDING / _ROUNDING_MARGIN if is_traced else 0.0):
        return Finding(
            f"{start}, and are checked by training some again. But this learner does not repeat its own "
            "outputs, so nothing tells whether it is another learner. If it and the data are unchanged, add "
            "`trust_runs=True` once. If not, choose another `out`."
        )
    unseeded = "" if is_traced else " So it does if the learner draws from a generator that it does not seed."
    return Finding(
        f"{start}, with another learner or other data: training some again gives other outputs.{unseeded} "
        f"{REMEDY}"
    )


def with_same_digests(found: Retraining, *, was_trusted: bool) -> Finding:
    """Judges the runs of a Python learner whose digests are the stored ones, by one of them."""
    if not found.from_stored:
        return Finding()
    if not was_trusted and not found.from_itself:
        return Finding(
            "were made with another learner or other data: training one of them again gives other outputs. "
            "Its code and the values that it holds look the same, so what changed is something else that it "
            "uses, such as a file, an environment variable, a flag, a library's settings or version, or the "
            f"device. {REMEDY}"
        )
    cause = (
        "the learner gives other outputs each time that it is trained with one seed, as on many GPUs"
        if found.from_itself
        else "they are not what the learner gives now, but `trust_runs=True` has kept them for it"
    )
    return Finding(
        doubt=f"are reused on the learner's digest alone, since {cause}. A change in the environment or a "
        "library would go unnoticed."
    )
