"""The folder of a sweep: a design folder that also says which key, data and learner made its runs."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped, UInt32

from genbound_jax.design import Design
from genbound_jax.storage.design_file import DESIGN_FORMAT, chunk_files, is_damaged, write_design
from genbound_jax.storage.files import DESIGN_FILE, Arrays
from genbound_jax.storage.fingerprint import Fingerprint
from genbound_jax.storage.folders import FolderKind, check_kind
from genbound_jax.storage.own_files import remove_partial_files
from genbound_jax.storage.store import ArrayShapes, FolderStore, RunPlaces

REMEDY = (
    "Choose another `out`, or delete the folder to start again. If the change cannot affect those runs, keep "
    "them with `trust_runs=True`."
)
_UNSHUFFLED = (
    " Its samples stand in order, as an earlier `sample_design` left them. To resume it, give "
    "`design._replace(indices=np.arange(design.indices.size).reshape(design.indices.shape))`."
)
# In place of a supersample's digest that was taken in format 1, and cannot be compared.
_UNKNOWN = ""


class SweepStore(FolderStore):
    """A store that refuses runs which could not be read together with those that it has."""

    _layout: ArrayShapes | None = None

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        if self._layout is None:
            files = self.files()
            self._layout = self.layout(self._read_file(files[0])[1] if files else arrays, 1)
        if self.layout(arrays, 1) != self._layout:
            raise ValueError(
                f"The runs in {self.folder} have {self._layout}, but new ones have {self.layout(arrays, 1)}. "
                "Every run must give the same arrays. Choose another `out`."
            )
        super().add(runs, arrays)

    def array_names(self) -> list[str]:
        """The names of a stored run's arrays. There are none if no chunk can be read."""
        for path in self.files():
            try:
                return list(self._read_file(path)[1])
            except ValueError:
                continue
        return []

    def trusted(self) -> Bool[np.ndarray, "k1 k2"]:
        """The runs that `trust_runs` kept through a change, and that no retraining has confirmed since."""
        return self.shared.get("trusted_runs", np.zeros(self.design.masks.shape[:2], bool))


def stored_sweep(folder: Path) -> SweepStore | None:
    """The store of a sweep's folder, if it has runs and a design that can be read."""
    check_kind(folder, FolderKind.SWEEP)
    has_design = (folder / DESIGN_FILE).exists() and not is_damaged(folder)
    store = SweepStore(folder) if has_design else None  # A later format is refused, with runs or without.
    return store if chunk_files(folder) else None


class Sweep(NamedTuple):
    """What a folder is asked to hold.

    Attributes:
        data_digests: one for each supersample, so that data may grow with k1.
        digests_last: whether format 1 gave this kind of data the same digests.
        notes: `labels` (k1, n, 2, ...), which only measuring reads, and what a study adds.
    """

    folder: Path
    design: Design
    key: UInt32[np.ndarray, " 2"]
    learner: Fingerprint
    data_digests: Shaped[np.ndarray, " k1"]
    digests_last: bool
    epochs: tuple[int, ...]
    notes: Arrays

    def _shared(self) -> Arrays:
        origin = {
            "key": np.asarray(self.key),
            "learner_digest": np.array(self.learner.digest),
            "learner_parts": np.array(json.dumps(self.learner.parts).encode()),
            "data_digests": self.data_digests,
        }
        return origin | self.notes | ({"epochs": np.array(self.epochs)} if self.epochs else {})

    def used(self, stored: SweepStore) -> Bool[np.ndarray, "k1 k2"]:
        """The stored runs that lie within this design."""
        k1, k2, _ = self.design.masks.shape
        return stored.finished()[:k1, :k2]

    def _check_fits(self, stored: SweepStore, used: Bool[np.ndarray, "k1 k2"]) -> None:
        """The stored runs, `used` within this design, must have its samples, masks and epochs."""
        k1, k2 = used.shape
        old_samples, old_masks = stored.design.training_samples, stored.design.masks
        samples, masks = self.design.training_samples, self.design.masks
        supersamples = used.any(1)
        same_design = (
            old_masks.shape[2] == masks.shape[2]
            and stored.design.per_group == self.design.per_group
            and np.array_equal(old_samples[:k1][supersamples], samples[:k1][supersamples])
            and np.array_equal(old_masks[:k1, :k2][used], masks[:k1, :k2][used])
        )
        if not same_design:
            is_in_order = np.array_equal(old_samples.ravel(), np.arange(old_samples.size))
            raise ValueError(
                f"{self.folder} holds the runs of another design. Only k1 and k2 may differ: draw it with "
                "the same key, pool_size, n and groups, or choose another `out`." + _UNSHUFFLED * is_in_order
            )
        epochs = stored.shared.get("epochs", np.empty(0)).tolist()
        if epochs != list(self.epochs):
            raise ValueError(
                f"{self.folder} holds outputs at epochs {epochs}, not {list(self.epochs)}. "
                "Choose another `out`."
            )

    def _stored_data_digests(self, stored: SweepStore) -> Shaped[np.ndarray, " stored_k1"]:
        digests = stored.shared["data_digests"]
        return (
            digests
            if stored.format == DESIGN_FORMAT or self.digests_last
            else np.full_like(digests, _UNKNOWN)
        )

    def lacks_digests(self, stored: SweepStore) -> bool:
        """Whether the folder has no digest to compare with, of the learner or of data that this uses."""
        digests = self._stored_data_digests(stored)[: len(self.data_digests)]
        return stored.format < DESIGN_FORMAT or bool((digests == _UNKNOWN).any())

    def _changes(self, stored: SweepStore, used: Bool[np.ndarray, "k1 k2"]) -> list[str]:
        """What the digests say has changed since the stored runs were made."""
        changes = []
        if not np.array_equal(stored.shared["key"], self.key):
            changes.append("another key")

        old_data, new_data = self._stored_data_digests(stored)[: len(used)], self.data_digests[: len(used)]
        other_samples = used.any(1) & (old_data != _UNKNOWN) & (old_data != new_data)
        pools = {str(notes["pool_digest"]) for notes in (stored.shared, self.notes) if "pool_digest" in notes}
        if other_samples.any() or len(pools) > 1:
            changes.append("other data")

        if stored.format == DESIGN_FORMAT and str(stored.shared["learner_digest"]) != self.learner.digest:
            parts = json.loads(stored.shared["learner_parts"].item())
            earlier = Fingerprint(str(stored.shared["learner_digest"]), parts)
            changes.append(f"another learner (what changed: {self.learner.changes_from(earlier)})")
        return changes

    def check(self, trust_runs: bool) -> SweepStore | None:
        """Refuses a folder whose digests are not this sweep's. It writes nothing, and returns any runs."""
        stored = stored_sweep(self.folder)
        if stored is None:
            if chunk_files(self.folder) and not trust_runs:
                raise ValueError(
                    f"{self.folder / DESIGN_FILE} is missing or damaged, so nothing says how the runs beside "
                    "it were trained. If it was by this very sweep, add `trust_runs=True`. If not, choose "
                    "another `out`."
                )
            return None
        used = self.used(stored)
        self._check_fits(stored, used)
        if not trust_runs and (changes := self._changes(stored, used)):
            raise ValueError(f"The runs in {self.folder} were made with {' and '.join(changes)}. {REMEDY}")
        return stored

    def _covering(self, stored: SweepStore) -> tuple[Design, Arrays]:
        """A design that has both the stored runs and these. Masks that neither has are placeholders."""
        k1, k2, n = self.design.masks.shape
        old_k1, old_k2, _ = stored.design.masks.shape
        masks = np.zeros((max(k1, old_k1), max(k2, old_k2), n), np.uint8)
        masks[:, 1::2] = 1
        masks[:old_k1, :old_k2] = stored.design.masks
        masks[:k1, :k2] = self.design.masks
        old, new = stored.design._asdict(), self.design._asdict()
        by_supersample = {
            name: np.concatenate([new[name], old[name][k1:]]) for name in new.keys() - {"masks"}
        }

        shared = self._shared()
        shared["data_digests"] = np.concatenate([self.data_digests, self._stored_data_digests(stored)[k1:]])
        if old_k1 > k1 and (labels := shared.pop("labels", None)) is not None:
            old_labels = stored.shared.get("labels")
            if old_labels is not None and old_labels.shape[1:] == labels.shape[1:]:
                shared["labels"] = np.concatenate([labels, old_labels[k1:]])
        return self.design._replace(masks=masks, **by_supersample), shared

    def settle(self, stored: SweepStore | None, trust_runs: bool, confirmed: bool) -> None:
        """Writes the design, and sets aside damaged files so that they are redone. It needs the lock.

        Args:
            stored: what `check` returned.
            confirmed: whether retraining has reproduced a stored run.
        """
        design, shared = self._covering(stored) if stored else (self.design, self._shared())
        if stored and not confirmed:
            overrules = trust_runs and (
                self.lacks_digests(stored) or self._changes(stored, self.used(stored))
            )
            trusted = stored.finished() if overrules else stored.trusted()
            if trusted.any():
                growth = np.subtract(design.masks.shape[:2], trusted.shape)
                shared["trusted_runs"] = np.pad(trusted, [(0, more) for more in growth])
        remove_partial_files(self.folder)
        write_design(self.folder, design, shared)
        if chunk_files(self.folder):
            FolderStore(self.folder).set_aside_damaged()

    def open(self) -> SweepStore:
        """The store of a settled folder, narrowed to the runs that were asked for."""
        store = SweepStore(self.folder)
        store.keep(*self.design.masks.shape[:2])
        return store
