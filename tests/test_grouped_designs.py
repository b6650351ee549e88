"""Designs in which a whole group is trained on or held out."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import genbound_jax as gb
from genbound_jax.design import checked_design, design_arrays, pop_design, prefix
from genbound_jax.reading.labels import group_numbers

PATIENTS = np.arange(60) // 3


def drawn(**options):
    return gb.draw_design(0, **{"pool_size": 60, "n": 4, "k1": 3, "k2": 4, "groups": PATIENTS} | options)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([None, 1, 2, 7]))
def test_no_group_is_on_both_sides_and_each_gives_its_samples_evenly(seed, per_group):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 6, size=11)
    groups = rng.permutation(np.repeat(np.arange(11), sizes))
    chosen = rng.integers(len(groups))
    request = {
        "pool_size": len(groups),
        "n": 4,
        "groups": groups,
        "per_group": per_group,
        "include": [chosen],
    }
    design = checked_design(gb.draw_design(seed, k1=3, k2=6, **request))
    assert design.per_group == (per_group or np.median(sizes))
    assert design.train_indices.shape == (3, 6, 4 * design.per_group)
    for i, j in np.ndindex(3, 6):
        train, test = set(groups[design.train_indices[i, j]]), set(groups[design.test_indices[i, j]])
        assert len(train) == len(test) == 4 and not train & test and chosen in design.indices[i]
        assert set(design.indices[i, np.arange(4), design.masks[i, j]]) <= set(design.train_indices[i, j])
    for samples in design.training_samples.reshape(24, -1):
        (group,) = set(groups[samples])
        uses = np.bincount(samples, minlength=len(groups))[groups == group]
        assert uses.max() - uses.min() <= 1
    smaller = gb.draw_design(seed, k1=2, k2=2, **request)
    np.testing.assert_equal(design_arrays(smaller), design_arrays(prefix(design, 2, 2)))


def test_every_group_weighs_the_same_and_any_sample_may_stand_for_it():
    groups = np.repeat(np.arange(4), [1, 2, 3, 6])
    design = gb.draw_design(0, pool_size=12, n=1, k1=1200, k2=2, groups=groups)
    assert chisquare(np.bincount(design.indices.ravel()), 600 / np.bincount(groups)[groups]).pvalue > 1e-3


def test_groups_survive_files_copies_and_jax():
    design = drawn()
    copies = [copy.deepcopy(design), pickle.loads(pickle.dumps(design)), pop_design(design_arrays(design))]
    for each in (*copies, design._replace(masks=design.masks)):
        np.testing.assert_equal(design_arrays(each), design_arrays(design))
    np.testing.assert_array_equal(jax.jit(lambda each: each)(design).train_indices, design.train_indices)
    sums = jax.vmap(lambda each: each.training_samples.sum())(design)
    np.testing.assert_array_equal(sums, design.training_samples.sum((1, 2, 3)))

    ungrouped = gb.Design(*design)
    assert ungrouped.per_group is None and ungrouped.training_samples.shape == (3, 4, 2, 1)
    for changes in ({"indices": design.indices[::-1]}, {"units": 0 * design.units}):
        with pytest.raises(ValueError, match="design of groups"):
            checked_design(design._replace(**changes))


def test_a_report_counts_overlap_in_groups_and_states_their_size():
    design = drawn(n=10, per_group=2)
    report = gb.estimate(design, gb.stored_losses(np.zeros((3, 4, 10, 2), bool)))
    assert (report.overlap, report.per_group) == (1, 2) and "n = 10 groups of 2:" in repr(report)
    assert report.unexamined == 60 - len(np.unique(design.indices)) > 0


@pytest.mark.parametrize(
    "identifiers",
    [
        [7, -1, 7],
        np.array([b"b", b"a", b"b"]),
        pd.Categorical(["z", "a", "z"]),
        pd.Series([2**60 + 1, 2**60, 2**60 + 1], dtype="Int64"),
        pd.to_datetime(["2020-01-02", "2020-01-01", "2020-01-02"]),
        ["1", "01", "1"],
    ],
)
def test_any_identifiers_name_groups(identifiers):
    assert group_numbers(identifiers, 3).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": PATIENTS[1:]}, "each of the 60 samples"),
        ({"groups": [*map(str, PATIENTS[1:]), np.nan]}, "missing values, the first at position 59"),
        ({"groups": [None, *PATIENTS[1:]]}, "missing values"),
        ({"groups": pd.Series([pd.NA, *PATIENTS[1:]], dtype="string")}, "missing values"),
        ({"groups": pd.Categorical([None, *PATIENTS[1:]])}, "missing values"),
        ({"n": 20}, "n of at most 19"),
        ({"n": 40}, "n counts groups"),
        ({"per_group": 0}, "per_group must"),
        ({"groups": None, "per_group": 2}, "Give `groups` too"),
        ({"include": [3, 5]}, "samples 3 and 5 of one group"),
    ],
)
def test_bad_groups(options, cause):
    with pytest.raises(ValueError, match=cause):
        drawn(**options)
