"""Deciding whether a folder's runs are those of this learner, and holding the folder if they are.

There are two checks, and both must pass. The digests of the key, the data and the learner must be the stored
ones. And since reading Python objects can never show all that a learner depends on, one stored run of a
Python learner is trained again, and must give the stored outputs. A folder of format 1 has no digest of the
learner to compare with, so there a few runs of any learner are trained again.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree, Shaped

from genbound_jax import devices
from genbound_jax.design import Design, Key, key_words
from genbound_jax.storage import folders
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.fingerprint import Fingerprint
from genbound_jax.storage.folders import FolderKind
from genbound_jax.storage.store import MemoryStore, RunPlaces
from genbound_jax.storage.sweep_folder import REMEDY, Sweep, SweepStore, stored_sweep
from genbound_jax.training import python_data
from genbound_jax.training.agreement import output_distance
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.digests import digest, has_lasting_digest
from genbound_jax.training.learners import Folder
from genbound_jax.training.looped import Looped
from genbound_jax.training.trainer import Trainer

RunPlace = tuple[int, int]
_RUNS_WITHOUT_DIGESTS = 5
# A difference passes as rounding up to this many times that which the data's last digits make, ...
_ROUNDING_MARGIN = 10
# ... but not beyond this share of the outputs' spread, or of the predicted labels.
_MOST_ROUNDING = 0.05


class KeptSweep(NamedTuple):
    """What a folder is asked to hold, and the trainer that can fill it."""

    sweep: Sweep
    trainer: Trainer


def kept_sweep(
    folder: Folder,
    key: Key,
    trainer: Trainer,
    design: Design,
    epochs: tuple[int, ...],
    labels: Shaped[np.ndarray, "samples ..."] | None,
    notes: Arrays | None = None,
) -> KeptSweep:
    """What a folder must hold for its runs to be this trainer's. It reads the folder, and writes nothing."""
    path = Path(folder).expanduser().absolute()
    notes = (notes or {}) | ({} if labels is None else {"labels": labels[design.indices]})
    if isinstance(trainer, Looped):
        stored = stored_sweep(path)
        if stored and (names := stored.array_names()):
            trainer.give_outputs_like(names)
        notes |= {"method": np.array(trainer.method)} if trainer.method else {}
        learner, data = trainer.fingerprint, trainer.data
    else:
        learner, data = Fingerprint(trainer.digest(), {"its traced program": trainer.digest()}), None

    def samples_at(rows: Int[np.ndarray, "n 2 per_group"]) -> PyTree:
        if data is None:
            return [leaf[rows.ravel()] for leaf in jax.tree.leaves(trainer.data)]
        return python_data.take(data, rows.ravel())

    data_digests = np.array([digest(samples_at(rows)) for rows in design.training_samples])
    digests_last = has_lasting_digest(samples_at(design.training_samples[0]))
    sweep = Sweep(path, design, key_words(key), learner, data_digests, digests_last, epochs, notes)
    return KeptSweep(sweep, trainer)


class _ChosenRuns(MemoryStore):
    """A store that lacks only a few runs, and keeps each by itself."""

    def __init__(self, design: Design, method: str | None, runs: Sequence[RunPlace]) -> None:
        super().__init__(design, method)
        self._finished[:] = True
        self._finished[tuple(np.transpose(runs))] = False
        self.by_run: dict[RunPlace, Arrays] = {}

    def add(self, runs: RunPlaces, arrays: Arrays) -> None:
        for place, (i, j) in enumerate(runs.tolist()):
            self.by_run[i, j] = {name: np.asarray(array[place]) for name, array in arrays.items()}


def _trained(trainer: Trainer, design: Design, runs: Sequence[RunPlace]) -> dict[RunPlace, Arrays]:
    store = _ChosenRuns(design, trainer.method if isinstance(trainer, Looped) else None, runs)
    for _ in trainer.fill(store):
        pass
    return store.by_run


def _stored_runs(stored: SweepStore, among: Bool[np.ndarray, "k1 k2"], count: int) -> dict[RunPlace, Arrays]:
    """Up to `count` runs that can be read, from as many supersamples as there are."""
    found: dict[RunPlace, Arrays] = {}
    for mask, supersample in np.argwhere(among.T).tolist():
        with contextlib.suppress(ValueError):  # A damaged chunk is set aside later.
            found[supersample, mask] = stored.read_run((supersample, mask))
        if len(found) == count:
            break
    return found


def _with_other_last_digits(trainer: Mapped) -> Mapped:
    """The trainer on data in which every other float has moved by one step of single precision."""

    def nudged(leaf: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
        if leaf.dtype.kind != "f":
            return leaf
        is_moved = np.random.default_rng(0).integers(2, size=leaf.shape, dtype=bool)
        return np.where(is_moved, leaf * leaf.dtype.type(1 + np.finfo(np.float32).eps), leaf)

    return trainer.with_data(jax.tree.map(nudged, trainer.data))


class _Retraining(NamedTuple):
    """How far apart three versions of some runs are: the stored one, and those of two new trainings."""

    from_stored: float
    from_itself: float = 0.0


def _retrain(kept: KeptSweep, stored: SweepStore, expected: dict[RunPlace, Arrays]) -> _Retraining:
    """Trains runs again, and once more if they differ. For JAX, that is with other rounding."""
    sweep, trainer = kept

    def distance(first: dict[RunPlace, Arrays], second: dict[RunPlace, Arrays]) -> float:
        return max(output_distance(*stored.equally_wide([first[run], second[run]])) for run in expected)

    again = _trained(trainer, sweep.design, list(expected))
    if not distance(expected, again):
        return _Retraining(0.0)
    other = _with_other_last_digits(trainer) if isinstance(trainer, Mapped) else trainer
    once_more = _trained(other, sweep.design, list(expected))
    return _Retraining(
        min(distance(expected, again), distance(expected, once_more)), distance(again, once_more)
    )


def _confirm_without_digests(kept: KeptSweep, stored: SweepStore) -> bool:
    """Decides on a folder of format 1, by retraining alone."""
    expected = _stored_runs(stored, kept.sweep.used(stored), _RUNS_WITHOUT_DIGESTS)
    start = f"The runs in {stored.folder} were made by an earlier release"
    if not expected:
        if stored.finished().any():
            raise ValueError(
                f"{start}, and none lies within k1 and k2. Resume it once with its own k1 and k2."
            )
        return False
    found = _retrain(kept, stored, expected)
    is_jax = isinstance(kept.trainer, Mapped)
    rounding = min(_ROUNDING_MARGIN * found.from_itself, _MOST_ROUNDING) if is_jax else 0.0
    if found.from_stored <= rounding:
        return True
    if found.from_itself > (_MOST_ROUNDING / _ROUNDING_MARGIN if is_jax else 0.0):
        raise ValueError(
            f"{start}, and are checked by training some again. But this learner does not repeat its own "
            "outputs, so nothing tells whether it is another learner. If it and the data are unchanged, add "
            "`trust_runs=True` once. If not, choose another `out`."
        )
    unseeded = "" if is_jax else " So it does if the learner draws from a generator that it does not seed."
    raise ValueError(
        f"{start}, with another learner or other data: training some again gives other outputs.{unseeded} "
        f"{REMEDY}"
    )


def _confirm_by_one_run(kept: KeptSweep, stored: SweepStore) -> bool:
    """Decides on a folder whose digests are this Python learner's."""
    used = kept.sweep.used(stored)
    trusted = stored.trusted()[: used.shape[0], : used.shape[1]]
    untrusted = _stored_runs(stored, used & ~trusted, 1)
    expected = untrusted or _stored_runs(stored, used, 1)
    if not expected:
        return False
    found = _retrain(kept, stored, expected)
    if not found.from_stored:
        return not (untrusted and trusted.any())
    if untrusted and not found.from_itself:
        ((supersample, mask),) = expected
        raise ValueError(
            f"The runs in {stored.folder} were made with another learner or other data: training mask {mask} "
            f"of supersample {supersample} again gives other outputs. Its code and the values that it holds "
            "look the same, so what changed is something else that it uses, such as a file, an environment "
            f"variable, a flag, a library's settings or version, or the device. {REMEDY}"
        )
    cause = (
        "the learner gives other outputs each time that it is trained with one seed, as on many GPUs"
        if found.from_itself
        else "they are not what the learner gives now, but `trust_runs=True` has kept them for it"
    )
    warnings.warn(
        f"The runs in {stored.folder} are reused on the learner's digest alone, since {cause}. A change in a "
        "file, the environment or a library would go unnoticed.",
        stacklevel=2,
    )
    return False


def _confirmed(family: Sequence[KeptSweep], stores: Sequence[SweepStore | None]) -> list[bool]:
    """For the sweeps of one learner, smallest n first: whether retraining has reproduced their runs."""
    confirmed, by_one_run = [], None
    for kept, stored in zip(family, stores, strict=True):
        if stored and kept.sweep.lacks_digests(stored):
            confirmed.append(_confirm_without_digests(kept, stored))
            continue
        if stored and by_one_run is None and isinstance(kept.trainer, Looped):
            by_one_run = _confirm_by_one_run(kept, stored)
        confirmed.append(bool(by_one_run))
    return confirmed


def _excuse_changes(trainers: Sequence[Trainer]) -> None:
    """The learners of a study may share whatever the runs of one have changed."""
    looped = [trainer for trainer in trainers if isinstance(trainer, Looped)]
    if any(trainer.changes_itself for trainer in looped):
        for trainer in looped:
            trainer.excuse_changes()


@contextlib.contextmanager
def holding(
    folder: Path,
    kind: FolderKind,
    families: Sequence[Sequence[KeptSweep]],
    *,
    trust_runs: bool,
    witnesses: Sequence[KeptSweep] = (),
    check: Callable[[], object] = lambda: None,
) -> Iterator[None]:
    """Holds the folder of a sweep or study for this process. If anything is refused, nothing is touched.

    Args:
        families: the sweeps of each learner and combination of hyper-parameters, the smallest n first.
        trust_runs: keep the stored runs whatever has changed, and train none of them again.
        witnesses: stored sweeps that must pass the same checks, but are not written to.
        check: any further check of the folder.
    """
    every_family = [*families, *([witness] for witness in witnesses)]

    def check_digests() -> list[list[SweepStore | None]]:
        check()
        return [[kept.sweep.check(trust_runs) for kept in family] for family in every_family]

    def settle() -> None:
        for family, its_stores, its_verdicts in zip(families, stores, verdicts, strict=False):
            for kept, stored, confirmed in zip(family, its_stores, its_verdicts, strict=True):
                kept.sweep.settle(stored, trust_runs, confirmed)

    with contextlib.ExitStack() as held:
        held.callback(_excuse_changes, [kept.trainer for family in families for kept in family])
        devices.on_first_host(lambda: held.enter_context(folders.claim([folder], kind, check_digests)))
        # Training takes all hosts, so each reads the folder, and none writes until all have decided.
        stores = [[stored_sweep(kept.sweep.folder) for kept in family] for family in every_family]
        verdicts = [
            [False] * len(family) if trust_runs else _confirmed(family, its_stores)
            for family, its_stores in zip(every_family, stores, strict=True)
        ]
        devices.on_first_host(settle)
        yield
