"""A number that a user gives keeps its value on the way, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import draw_masks, leaky_embeddings

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

MASKS = draw_masks(12, 1, 8)
TRAINED = MASKS[..., None] == np.arange(2)
DESIGN = gb.draw_design(0, pool_size=20, n=5, k1=1, k2=4)
TIMESTAMPS = 1.7e9 + np.random.default_rng(0).uniform(0, 30, (12, 2))


def miss(predictions, targets):
    return abs(predictions[0] - targets[0]) > 0.5


def late_when_held_out():
    return gb.estimate(MASKS, gb.tuple_losses(miss, TIMESTAMPS + ~TRAINED, TIMESTAMPS, m=1))


def echo(data):
    return gb.sweep(0, lambda key, train: 0.0, lambda _, samples: samples, data, DESIGN)[:, 0]


@pytest.mark.slow
def test_large_float64_targets_are_refused_or_kept():
    with pytest.raises(ValueError, match=r"near 1\.7e\+09 .* 32 bits would round away"):
        late_when_held_out()
    with jax.enable_x64():
        assert late_when_held_out().gap == 1


@pytest.mark.parametrize("data", [2**33 + 99 + np.arange(20), 1.7e9 + np.arange(20.0)], ids=["int", "float"])
def test_a_sweep_refuses_or_keeps_64_bits(data):
    with pytest.raises(ValueError, match="32 bits"):
        echo(data)
    with jax.enable_x64():
        assert echo(data).tolist() == data[DESIGN.indices].tolist()


def test_a_sweep_keeps_unsigned_outputs():
    data = (2**31 + np.arange(20)).astype(np.uint32)
    assert echo(data).tolist() == data[DESIGN.indices].tolist()


def test_the_end_of_a_range_as_float32_rounds_it():
    capped = np.minimum(np.where(TRAINED, 0, 5).astype(np.float32), 0.3)
    sources = [gb.stored_losses(losses, loss_range=(0, 0.3)) for losses in (capped, capped.astype(float))]
    sources.append(gb.tuple_losses(lambda outputs: outputs[0], capped, m=1, loss_range=(0, 0.3)))
    assert [gb.estimate(MASKS, source).gap for source in sources] == [0.3] * 3
    with pytest.raises(ValueError, match="must lie in the range"):
        gb.estimate(MASKS, gb.stored_losses(capped * 1.001, loss_range=(0, 0.3)))


@pytest.mark.parametrize("loss", [2.0, -0.5, np.nan])
def test_count_tables_drops_no_loss(loss):
    arguments = np.array([0, 1]), np.zeros(2), np.array([loss, 1.0])
    with pytest.raises(ValueError, match=r"test must lie in \[0, 1\]"):
        gb.bounds.count_tables(*arguments)
    assert jnp.isnan(jax.jit(gb.bounds.count_tables)(*arguments).gap)


def test_count_tables_refuses_other_bits():
    with pytest.raises(ValueError, match="s must be 0 or 1"):
        gb.bounds.count_tables(np.array([-1, 1]), np.zeros(2), np.ones(2))


def test_the_sgld_bound_counts_thresholds_and_not_names():
    embeddings, labels, _ = leaky_embeddings(MASKS)
    state = gb.sgld(0.1, noise_std=1.0, key=jax.random.key(0)).init(jnp.zeros(1))
    information = jax.tree.map(lambda leaf: np.full((1, 8), leaf), gb.sgld_information(state))
    information = information._replace(valid=np.ones((1, 8)))

    def pair(outputs):
        return outputs[0, 0] > outputs[1, 0]

    def fitted(losses):
        return gb.with_sgld_bounds(gb.estimate(MASKS, losses), information).sgld["fitted_information"]

    assert fitted(gb.tuple_losses(pair, embeddings, m=2)) == 0
    assert fitted(gb.tuple_losses("pair", embeddings, labels)) == pytest.approx(32 * np.log(2))


def test_a_later_slice_reuses_the_first_keys_as_the_docs_warn():
    def noise(design):
        draw = lambda key, train: jax.random.normal(key)  # noqa: E731
        return gb.sweep(0, draw, lambda value, samples: value + 0 * samples, np.zeros(20), design)

    later = gb.Design(DESIGN.indices, DESIGN.masks[:, 2:])
    np.testing.assert_array_equal(noise(later), noise(DESIGN)[:, :2])
    assert "reuses the keys" in gb.Design.__doc__


def test_rbg_keys_sweep_alike_in_any_chunks():
    def noise(chunk_size):
        fit, predict = lambda key, train: jax.random.normal(key), lambda value, samples: value + 0 * samples
        return gb.sweep(jax.random.key(0), fit, predict, np.zeros(20), DESIGN, chunk_size=chunk_size)

    with jax.default_prng_impl("rbg"):
        alone, together = noise(1), noise(2)
    np.testing.assert_array_equal(alone, together)
    assert len(np.unique(alone)) == 4
