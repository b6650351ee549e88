"""The record that a folder keeps beside its design: what its runs are, and how they are measured."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from genbound_jax.report import Note, Setting
from genbound_jax.support.wording import first_few

Arrays = dict[str, Shaped[np.ndarray, "..."]]
# In place of a supersample's digest that there is nothing to compare with.
UNKNOWN = ""
# The fields of a record that `design.npz` has under their own names: arrays, and single values.
_ARRAYS = ("labels", "label_order", "classes", "positions", "trusted_runs")
_VALUES = ("data_digest", "name", "method", "fitted_numbers")
# The parts of a JAX learner. The second also names the scope in which `sgld` tracks its information.
PROGRAM, TRACKING = "its traced program", "SGLD's tracking"


class Kind(enum.Enum):
    """What made a folder of runs: `genbound design`, `sweep`, `study` or `genbound run`."""

    JOBS = "jobs"
    SWEEP = "sweep"
    STUDY = "study"
    TASK = "task"


class Fingerprint(NamedTuple):
    """A learner's digest, which decides, and the digests of its parts, which only say what has changed.

    Attributes:
        parts: by a path such as `fit -> args.depth` or `estimator.steps[0]`. It holds no values.
    """

    digest: str
    parts: Mapping[str, str]

    def changes_from(self, earlier: Fingerprint) -> str:
        """The innermost parts that differ, as text.

        >>> before = Fingerprint("a", {"fit": "1", "fit -> RATE": "2", "fit -> DEPTH": "3"})
        >>> Fingerprint("b", {"fit": "4", "fit -> RATE": "5", "fit -> DEPTH": "3"}).changes_from(before)
        'fit -> RATE'
        """
        changed = [path for path, digest in self.parts.items() if earlier.parts.get(path, digest) != digest]
        innermost = [
            path
            for path in changed
            if not any(other.startswith((f"{path} ", f"{path}.", f"{path}[")) for other in changed)
        ]
        return first_few(innermost, 5) or "its code, a value that it reads, or a library"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Identity:
    """All that decides what a design's runs give. A user's learner has a key, and a built-in one settings.

    Attributes:
        key: the two words of the key.
        learner: None if the learner has no digest that can be compared.
        supersamples: the digest of each one's samples, so that data may grow with k1.
        pool: in a study, the digest of all the data.
        settings: a task's flags, with the digest of its data.
        files: the digest of each file that the learner reads.
        epochs: those that have outputs. It is empty for a learner without epochs.
    """

    key: tuple[int, ...] = ()
    learner: Fingerprint | None = None
    supersamples: tuple[str, ...] = ()
    pool: str | None = None
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    epochs: tuple[int, ...] = ()


class StoredMeasure(NamedTuple):
    """A measure as JSON. One with a function of the user's keeps only its names, and has no options."""

    name: str | None
    loss: str
    options: Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Record:
    """What a folder holds, apart from its design and its runs.

    Attributes:
        labels: arranged like the design's indices.
        label_order: the categories of ordered labels, lowest first.
        classes: the label of each column of an estimator's scores.
        positions: each sample's place in the user's data, if the pool is only a part of it.
        data_digest: of the pool and its labels. It tells reports of different data apart.
        notes: what each report must say of the data.
        name: the learner's name in its study.
        params: its hyper-parameters, as its reports have them.
        method: the method of an estimator that gave the array `outputs`, if one did.
        fitted_numbers: for SGLD's bounds. With None, a run's summary is not taken for SGLD's information.
        trusted_runs: those that `trust_runs` kept through a change, and no retraining has confirmed since.
        further: any other arrays, such as thresholds that the user has added to a design for jobs.
    """

    kind: Kind
    identity: Identity = Identity()
    labels: Shaped[np.ndarray, "k1 rows 2 *tags"] | None = None
    label_order: Shaped[np.ndarray, " categories"] | None = None
    classes: Shaped[np.ndarray, " classes"] | None = None
    positions: Int[np.ndarray, " pool"] | None = None
    data_digest: str | None = None
    notes: Sequence[Note] = ()
    name: str | None = None
    params: Mapping[str, Setting] = dataclasses.field(default_factory=dict)
    method: str | None = None
    measures: Sequence[StoredMeasure] = ()
    fitted_numbers: int | None = None
    trusted_runs: Bool[np.ndarray, "k1 k2"] | None = None
    further: Arrays = dataclasses.field(default_factory=dict)

    @property
    def largest_m(self) -> int:
        """The largest size of a tuple that a measure was given, or 0."""
        return max(((measure.options or {}).get("m", 0) for measure in self.measures), default=0)

    def identified(self, **changes: Any) -> Record:
        """This record, with some fields of its identity set anew."""
        return dataclasses.replace(self, identity=dataclasses.replace(self.identity, **changes))

    def to_arrays(self) -> Arrays:
        """The record under the keys of `design.npz`. What has no value is left out."""
        identity, learner = self.identity, self.identity.learner
        values = {name: getattr(self, name) for name in (*_ARRAYS, *_VALUES)} | {
            "kind": self.kind.value,
            "key": np.array(identity.key, np.uint32) if identity.key else None,
            "learner_digest": learner.digest if learner else None,
            "learner_parts": json.dumps(learner.parts).encode() if learner else None,
            "data_digests": identity.supersamples or None,
            "pool_digest": identity.pool,
            "settings": _as_json(identity.settings),
            "files": json.dumps(identity.files).encode() if identity.files else None,
            "epochs": identity.epochs or None,
            "data_notes": _as_json([(note.kind, str(note)) for note in self.notes]),
            "params": None if self.name is None else json.dumps(dict(self.params)),
            "measures": _as_json([measure._asdict() for measure in self.measures]),
        }
        return self.further | {name: np.asarray(value) for name, value in values.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Record:
        """Undoes `to_arrays`."""
        rest = dict(arrays)

        def value(name: str, default: object = None) -> Any:
            return rest.pop(name).tolist() if name in rest else default

        digest, parts = value("learner_digest"), json.loads(value("learner_parts", "{}"))
        identity = Identity(
            key=tuple(value("key", ())),
            learner=Fingerprint(digest, parts) if digest else None,
            supersamples=tuple(value("data_digests", ())),
            pool=value("pool_digest"),
            settings=json.loads(value("settings", "{}")),
            files=json.loads(value("files", "{}")),
            epochs=tuple(value("epochs", ())),
        )
        plain: dict[str, Any] = {name: value(name) for name in _VALUES}
        plain |= {name: rest.pop(name, None) for name in _ARRAYS}
        return cls(
            kind=Kind(value("kind")),
            identity=identity,
            notes=[Note(text, kind) for kind, text in json.loads(value("data_notes", "[]"))],
            params=json.loads(value("params", "{}")),
            measures=[StoredMeasure(**each) for each in json.loads(value("measures", "[]"))],
            further=rest,
            **plain,
        )


def _as_json(value: object) -> str | None:
    return json.dumps(value) if value else None
