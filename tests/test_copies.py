"""Copies of samples: what counts as one, what does not, and their way from a sweep to its report."""

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb
from genbound_jax.reading.copies import find_copies
from genbound_jax.reading.pool import read_pool

RNG = np.random.default_rng(0)
ORIGINAL = np.arange(100).repeat(4)
X, Y = RNG.normal(size=(100, 5))[ORIGINAL], RNG.integers(2, size=100)[ORIGINAL]
CLEAN, ROW = RNG.normal(size=X.shape), np.arange(400)
TEXTS = [f"The text of letter {number}." for number in ORIGINAL]
COPIED = {
    "exact": X,
    "noise": X + 1e-7 * CLEAN,
    "two decimals": np.where(ROW[:, None] % 2, X.round(2), X),
    "other units": (X + 1e-7 * CLEAN) * [1e9, 1, 1e-9, 1, 1] + 1e3 * np.eye(5)[1],
    "missing values": np.where(X > 1.5, np.nan, X + 1e-7 * CLEAN),
    "one column": X[:, 0],
    "pictures": RNG.integers(256, size=(100, 9, 9), dtype=np.uint8)[ORIGINAL],
    "row number": np.c_[RNG.permutation(400), X],
    "row number and noise": pd.DataFrame(X + 1e-7 * CLEAN).assign(row_id=RNG.permutation(400) * 17),
    "serial number": pd.DataFrame(X).assign(key=[f"R{row:04}" for row in ROW]),
    "many categories": pd.DataFrame(RNG.choice(list("abcd"), (100, 12))[ORIGINAL]),
    "sparse": sparse.csr_array(np.where(X > -1, X, 0)),
    "texts": TEXTS,
    "records": [{"row": row, "text": text} for row, text in enumerate(TEXTS)],
    "sequences": [[number] * (1 + number % 3) for number in ORIGINAL.tolist()],
}


@pytest.mark.parametrize("x", COPIED.values(), ids=COPIED)
def test_copies_are_found(x):
    (note,) = read_pool((x, Y)).notes
    assert note.is_serious and note.startswith("300 of 400 samples repeat") and "letter" not in note
    assert (find_copies((x, Y), Y).originals == 4 * ORIGINAL).all()
    assert not read_pool((x, Y), groups=ORIGINAL).notes


def test_a_regressions_targets_may_be_rounded_too():
    (note,) = read_pool((X, X.sum(1) + 1e-7 * CLEAN[:, 0])).notes
    assert note.is_serious and "rounding" in note


@pytest.mark.parametrize("seed", range(25))
def test_independent_samples_raise_no_alarm(seed):
    """Tables of a few categories, grades or rounded measurements, which depend on each other."""
    rng = np.random.default_rng(seed)
    size, columns = rng.integers(30, 1500), rng.integers(1, 9)
    values = rng.normal(size=(size, 1)) * rng.uniform(0, 2) + rng.normal(size=(size, columns))
    x = np.floor(values * rng.choice([0.3, 1, 3, 30], columns))
    labels = x[:, 0] + rng.choice([0, 1]) * rng.normal(size=size) > 0
    one_hot = pd.get_dummies(pd.DataFrame(x.clip(-3, 3)).astype(str))
    for features in (x, x / 7, one_hot, values):
        assert not any(note.is_serious for note in read_pool((features, labels)).notes)


def test_a_coarse_table_that_stands_twice_is_no_chance():
    x = np.random.default_rng(0).integers(3, size=(200, 4))
    for times in (1, 2):
        tiled = np.tile(x, (times, 1))
        assert read_pool((tiled, tiled[:, 0])).notes[0].is_serious == (times == 2)


def test_one_copy_is_a_routine_remark():
    (note,) = read_pool((np.r_[CLEAN, CLEAN[:1]], np.r_[Y, Y[:1]])).notes
    assert not note.is_serious and note.startswith("1 of 401")


@pytest.mark.usefixtures("plug_in_only")
def test_an_estimate_gets_the_notes_of_its_own_sweep():
    design = gb.draw_design(0, pool_size=400, n=100, k1=1, k2=4)
    labels = Y[design.indices]

    def swept(x):
        with joblib.parallel_config(n_jobs=1):
            return gb.sweep(0, KNeighborsClassifier(1), "predict_proba", (x, Y), design, jit=False)

    def is_noted(losses, masks=design):
        return "duplicates" in [note.kind for note in gb.estimate(masks, losses).notes]

    outputs = []
    for x, has_copies in [(X, True), (CLEAN, False), (X + 1e-7 * CLEAN, True), (CLEAN + 1, False)]:
        outputs.append((swept(x), has_copies))
        for probabilities, expected in outputs:
            predictions = probabilities.argmax(-1)
            assert is_noted(gb.tuple_losses("zero_one", probabilities, labels)) == expected
            assert is_noted(gb.tuple_losses("zero_one", predictions, labels), design.masks) == expected
            assert is_noted(gb.stored_losses(predictions != labels[:, None])) == expected


@pytest.mark.usefixtures("plug_in_only", "quick_compilation")
def test_a_jax_sweep_notes_copies_too():
    design = gb.draw_design(0, pool_size=400, n=100, k1=1, k2=4)
    outputs = gb.sweep(0, lambda key, x: x.mean(), lambda mean, x: x[:, 0] > mean, X, design)
    assert "duplicates" in [note.kind for note in gb.estimate(design, gb.stored_losses(outputs)).notes]


def test_the_pure_sweep_warns_of_copies_if_only_its_design_is_traced(recwarn):
    def traced_sweep(x):
        def outputs(key):
            design = gb.functional.draw_design(key, pool_size=400, n=100, k1=1, k2=4)
            return gb.functional.sweep(0, lambda key, x: x.mean(), lambda mean, x: x - mean, x, design)

        return jax.eval_shape(outputs, jax.random.key(0))

    traced_sweep(CLEAN)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="300 of 400 samples repeat"):
        traced_sweep(X)
