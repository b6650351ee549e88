"""Designs: what they are to users and to JAX, chosen samples, and designs that cannot be right."""

import copy
import hashlib
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import genbound_jax as gb
from genbound_jax.design import Provenance, design_arrays, pop_design, prefix


def test_a_design_is_a_pair_that_remembers_its_pool():
    design = gb.draw_design(0, pool_size=50, n=4, k1=3, k2=4, include=[9, 2])
    indices, masks = design
    assert len(design) == 2 and design[0] is indices and design[1:][0] is masks
    assert (
        design.provenance == Provenance(50, (2, 9)) and gb.Design(indices, masks).provenance == Provenance()
    )
    stored = design_arrays(design) | {"labels": 1}
    kept = [
        copy.deepcopy(design),
        pickle.loads(pickle.dumps(design)),
        prefix(design, 2, 2),
        pop_design(stored),
    ]
    for each in (*kept, design._replace(masks=masks[:, :2])):
        assert each.provenance == design.provenance
    assert stored == {"labels": 1} and design_arrays(gb.Design(*design)).keys() == {"indices", "masks"}
    with pytest.raises(ValueError, match="one whole number"):
        pop_design(design_arrays(design) | {"pool_size": np.array("many")})

    np.testing.assert_array_equal(jax.jit(lambda each: each)(design).train_indices, design.train_indices)
    by_supersample = jax.vmap(lambda each: each.indices.sum(), in_axes=(gb.Design(0, None),))
    np.testing.assert_array_equal(by_supersample(design), indices.sum((1, 2)))


@pytest.mark.parametrize("nothing", [None, [], np.zeros(1000, bool)])
def test_a_design_without_included_samples_is_the_released_one(nothing):
    indices, masks = gb.draw_design(7, pool_size=1000, n=20, k1=3, k2=6, include=nothing)
    assert hashlib.sha256(indices.tobytes() + masks.tobytes()).hexdigest()[:16] == "4365d081c3cdc44f"


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sets(st.integers(0, 29), max_size=10))
def test_included_samples_are_in_every_supersample_once(seed, chosen):
    design = gb.draw_design(seed, pool_size=30, n=5, k1=4, k2=6, include=chosen)
    for supersample in design.indices:
        assert chosen <= set(supersample.flat) and len(set(supersample.flat)) == 10
    as_booleans = np.isin(np.arange(30), list(chosen))
    smaller = gb.draw_design(seed, pool_size=30, n=5, k1=2, k2=2, include=as_booleans)
    np.testing.assert_equal(tuple(smaller), tuple(prefix(design, 2, 2)))


def test_places_and_other_samples_stay_uniform_beside_included_ones():
    indices = gb.draw_design(0, pool_size=12, n=3, k1=1500, k2=2, include=[0, 1]).indices
    assert chisquare(np.bincount(indices.ravel())[2:]).pvalue > 1e-3
    assert chisquare((indices == 0).sum(0).ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("include", "cause"),
    [
        ([20], "from 0 to 19"),
        ([-1], "from 0 to 19"),
        ([1.5], "list of positions"),
        ([True, False], "20 booleans"),
        (["a"], "real numbers"),
        (range(7), "n of at least 4"),
    ],
)
def test_bad_included_samples(include, cause):
    with pytest.raises(ValueError, match=cause):
        gb.draw_design(0, pool_size=20, n=3, include=include)


def test_a_row_with_one_sample_twice_is_refused_before_training():
    indices, masks = gb.draw_design(0, pool_size=20, n=4, k1=2, k2=2)
    indices[1, 2] = 13
    design = gb.Design(indices, masks)
    with pytest.raises(ValueError, match="sample 13 in row 2 of supersample 1"):
        gb.sweep(0, lambda key, train: pytest.fail("It trained."), np.add, np.arange(20.0), design)
    with pytest.raises(ValueError, match="one sample twice"):
        gb.estimate(design, gb.stored_losses(np.zeros((2, 2, 4, 2))))


def test_the_order_of_a_samplers_draws_does_not_change_the_gap():
    """The mean of n standard normal draws has a gap of 2 / n in squared error."""

    def sampler(key, count):
        return np.sort(np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=count))

    data, design = gb.sample_design(0, sampler, n=5, k1=600, k2=8)
    assert (np.sort(design.indices.reshape(600, -1)).ravel() == np.arange(6000)).all()
    train, test = data[design.train_indices], data[design.test_indices]
    fitted = train.mean(-1, keepdims=True)
    gaps = ((test - fitted) ** 2 - (train - fitted) ** 2).mean((1, 2))
    assert gaps.mean() == pytest.approx(2 / 5, abs=3 * gaps.std() / np.sqrt(600))
