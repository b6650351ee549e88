"""Whether stored runs may be used, from tables. Nothing is trained, and no file is touched."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genbound_jax as gb
from genbound_jax.report import Note
from genbound_jax.runs import decision
from genbound_jax.runs.decision import Contents, Retraining, Stored, Verdict, decide
from genbound_jax.runs.older import in_present_format
from genbound_jax.runs.record import UNKNOWN, Fingerprint, Identity, Kind, Record, StoredMeasure

KEEP, SAME, NO_DIGESTS, REFUSE = Verdict
LEARNER = Identity(
    key=(0, 1),
    learner=Fingerprint("a", {"fit": "1"}),
    supersamples=("x", "y"),
    pool="p",
    files={"f.npy": "1"},
)
TASK = Identity(settings={"seed": 0}, files={"the checkpoint": "1"}, epochs=(5,))


def design(key=0, n=4, k1=2, k2=2, **options):
    return gb.draw_design(key, pool_size=20, n=n, k1=k1, k2=k2, **options)


def record(identity=LEARNER, **changes):
    return Record(kind=Kind.STUDY, identity=dataclasses.replace(identity, **changes))


def wanted(identity=LEARNER, on=None, **changes):
    return Contents(on or design(), record(identity, **changes))


def stored(identity=LEARNER, on=None, finished=((1, 1), (1, 1)), **changes):
    return Stored(on or design(), record(identity, **changes), np.array(finished, bool))


FIRST_ONLY, LATER_ONLY = ((1, 1), (0, 0)), ((0, 0), (1, 1))
# What is wanted, what is stored, the verdict or a refusal's words, and whether `trust_runs` keeps the runs.
TABLE = {
    "nothing stored": (wanted(), None, KEEP, True),
    "the same": (wanted(), stored(), SAME, True),
    "more runs": (wanted(on=design(k1=3, k2=4), supersamples=("x", "y", "z")), stored(), SAME, True),
    "fewer runs": (wanted(on=design(k1=1), supersamples=("x",)), stored(), SAME, True),
    "another key": (wanted(key=(0, 2)), stored(), "another key", True),
    "other samples": (wanted(supersamples=("x", "z")), stored(), "other data", True),
    "other samples, without runs": (wanted(supersamples=("x", "z")), stored(finished=FIRST_ONLY), SAME, True),
    "another pool": (wanted(pool="q"), stored(), "other data", True),
    "a sweep has no pool": (wanted(pool=None), stored(), SAME, True),
    "another learner": (wanted(learner=Fingerprint("b", {"fit": "2"})), stored(), "changed: fit", True),
    "another file": (wanted(files={"f.npy": "2"}), stored(), "changed: f.npy", True),
    "a file that was not looked at": (wanted(files={}), stored(), SAME, True),
    "another design": (wanted(on=design(key=1)), stored(), "another design", False),
    "another n": (wanted(on=design(n=5)), stored(), "another design", False),
    "a base": (wanted(on=design(n=16)), stored(), "another design", False),
    "another base": (
        wanted(on=design(n=16)._replace(base=design(n=16).base[:, ::-1])),
        stored(on=design(n=16)),
        "another design",
        False,
    ),
    "another order of training": (
        wanted(on=design(n=16)._replace(order=design(n=16)._asdict()["order"][:, ::-1])),
        stored(on=design(n=16)),
        "another design",
        False,
    ),
    "groups": (wanted(on=design(groups=np.arange(20) // 2)), stored(), "another design", False),
    "other epochs": (wanted(epochs=(1,)), stored(), "epochs [], not [1]", False),
    "a lost record": (wanted(), stored(Identity()), "missing or damaged", True),
    "format 1": (wanted(), stored(learner=None), NO_DIGESTS, True),
    "format 1, other data": (wanted(supersamples=("z", "y")), stored(learner=None), "other data", True),
    "format 1, a frame": (wanted(), stored(supersamples=(UNKNOWN, UNKNOWN)), NO_DIGESTS, True),
    "format 1, no run to check": (
        wanted(on=design(k1=1), supersamples=("x",)),
        stored(learner=None, finished=LATER_ONLY),
        "none lies within",
        True,
    ),
    "a task": (wanted(TASK), stored(TASK), SAME, True),
    "other settings": (wanted(TASK, settings={"seed": 1}), stored(TASK), "seed 0, not 1", False),
    "another checkpoint": (wanted(TASK, files={"the checkpoint": "2"}), stored(TASK), "the checkpoint", True),
    "an unknown checkpoint": (wanted(TASK), stored(TASK, files={}), NO_DIGESTS, True),
    "lost settings": (wanted(TASK), stored(TASK, settings={}), "missing or damaged", True),
}


@pytest.mark.parametrize(("asked", "held", "expected", "may_be_trusted"), TABLE.values(), ids=TABLE)
def test_the_table(asked, held, expected, may_be_trusted):
    found = decide(asked, held)
    if isinstance(expected, str):
        assert found.verdict is REFUSE and expected in found.reason
    else:
        assert found.verdict is expected and not found.reason
    trusting = decide(asked, held, trust_runs=True)
    assert trusting.verdict is (KEEP if may_be_trusted else REFUSE)
    if may_be_trusted and held:
        assert (trusting.contents.record.trusted_runs is None) == (
            expected is SAME
        ) or "damaged" in found.reason


@given(*[st.integers(1, 3)] * 4, st.sampled_from([4, 16]))
def test_a_folder_goes_on_holding_what_it_held_and_what_is_wanted(old_k1, old_pairs, k1, pairs, n):
    def contents(k1, pairs):
        drawn = design(n=n, k1=k1, k2=2 * pairs)
        return Contents(
            drawn, dataclasses.replace(record(supersamples=tuple("xyz"[:k1])), labels=drawn.indices % 3)
        )

    old, new = contents(old_k1, old_pairs), contents(k1, pairs)
    both, its_record = decide(new, Stored(*old, np.ones((old_k1, 2 * old_pairs), bool))).contents
    for part, _ in (old, new):
        some, masks, _ = part.masks.shape
        np.testing.assert_array_equal(both.train_indices[:some, :masks], part.train_indices)
    np.testing.assert_array_equal(its_record.labels, both.indices % 3)
    assert its_record.identity.supersamples == tuple("xyz"[: max(k1, old_k1)])


@pytest.mark.parametrize(
    ("found", "is_traced", "refusal"),
    [
        (Retraining(0), False, ""),
        (Retraining(1e-3, 1e-3), True, ""),
        (Retraining(1e-3, 1e-3), False, "does not repeat"),
        (Retraining(1e-3, 1e-5), True, "another learner"),
        (Retraining(0.2, 0.1), True, "does not repeat"),
        (Retraining(0.2), False, "does not seed"),
    ],
)
def test_retraining_without_digests(found, is_traced, refusal):
    finding = decision.without_digests(found, is_traced=is_traced)
    assert refusal in finding.refusal and bool(finding.refusal) == bool(refusal)


@pytest.mark.parametrize(
    ("found", "was_trusted", "is_refused", "is_doubted"),
    [
        (Retraining(0), False, False, False),
        (Retraining(0.1), False, True, False),
        (Retraining(0.1), True, False, True),
        (Retraining(0.1, 0.1), False, False, True),
    ],
)
def test_retraining_with_the_same_digests(found, was_trusted, is_refused, is_doubted):
    assert tuple(map(bool, decision.with_same_digests(found, was_trusted=was_trusted))) == (
        is_refused,
        is_doubted,
    )


def test_a_record_survives_its_file():
    whole = Record(
        kind=Kind.STUDY,
        identity=dataclasses.replace(LEARNER, settings={"a": [1]}, epochs=(0, 3)),
        labels=np.array([[["é", "b"]]]),
        label_order=np.array(["b", "é"]),
        classes=np.arange(2),
        positions=np.array([3, 5]),
        data_digest="d",
        notes=[Note("Two are copies.", "duplicates")],
        name="树",
        params={"rate": 0.1},
        method="predict",
        measures=[StoredMeasure("a", "pair", {"m": 2}), StoredMeasure("b", "custom", None)],
        fitted_numbers=0,
        trusted_runs=np.eye(2, dtype=bool),
        further={"thresholds": np.ones(2)},
    )
    for each in (whole, Record(kind=Kind.JOBS)):
        np.testing.assert_equal(vars(Record.from_arrays(each.to_arrays())), vars(each))
    assert Record.from_arrays(whole.to_arrays()).notes[0].kind == "duplicates"


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"train_indices": [0]}, Kind.JOBS),
        ({"learner_digest": "a", "epochs": [1]}, Kind.SWEEP),
        ({"learner_digest": "a", "name": "near"}, Kind.STUDY),
        ({"epochs": [1], "loss": "pair", "m": 2}, Kind.TASK),
    ],
)
def test_older_files_get_their_kind(keys, kind):
    found = Record.from_arrays(in_present_format({key: np.array(value) for key, value in keys.items()}, 1))
    assert found.kind is kind and found.identity.learner is None
    assert found.largest_m == keys.get("m", 0)
