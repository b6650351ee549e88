"""The objectives in every precision and at every length, against themselves in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from genbound_jax import objectives

LABELS = np.arange(6) % 2
BY_COSINE = {
    "normalize": lambda x: objectives.normalize(x[0])[0, 0],
    "supervised_contrastive": lambda x: objectives.supervised_contrastive(x[0], LABELS),
    "nt_xent": lambda x: objectives.nt_xent(x[0], x[1]),
    "info_nce": lambda x: objectives.info_nce(x[0], x[1]),
}
OBJECTIVES = BY_COSINE | {
    "cross_entropy": lambda x: objectives.cross_entropy(x[0], LABELS),
    "contrastive": lambda x: objectives.contrastive(x[0], x[1], LABELS == 0),
    "triplet": lambda x: objectives.triplet(*x),
    "quadruplet": lambda x: objectives.quadruplet(x[0], x[1], x[1], x[2]),
    "npair": lambda x: objectives.npair(x[0], x[1], x[2][:, None]),
}


def rounding(dtype):
    return max(float(jnp.finfo(dtype).eps), 1e-5)


def check_against_float64(function, dtype, lengths):
    directions = np.random.default_rng(0).normal(size=(3, 6, 4))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    both = jax.jit(jax.value_and_grad(function))
    for length in lengths:
        x = jnp.asarray(length * directions, dtype)
        value, gradient = both(x)
        # A cosine does not depend on the length, so its reference can be taken at an ordinary one.
        scale = length if function in BY_COSINE.values() and length else 1
        with jax.enable_x64():
            true_value, true_gradient = map(np.asarray, both(np.asarray(x, float) / scale))
        true_gradient = true_gradient / scale
        assert float(value) == pytest.approx(true_value, rel=rounding(value.dtype)), length
        assert gradient.dtype == dtype
        error = abs(np.asarray(gradient, float) - true_gradient).max()
        assert error <= rounding(dtype) * abs(true_gradient).max() + float(
            jnp.finfo(dtype).smallest_subnormal
        )


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize(
    ("dtype", "lengths"),
    [(jnp.float16, (0, 0.004, 1, 300, 60_000)), (jnp.bfloat16, (0, 1e-25, 1e-8, 1, 300, 1e25))],
    ids=["float16", "bfloat16"],
)
def test_half_precision_is_right_at_huge_and_tiny_lengths(name, dtype, lengths):
    check_against_float64(OBJECTIVES[name], dtype, lengths)


@pytest.mark.parametrize("name", ["normalize", "info_nce"])
def test_float32_cosines_are_right_over_the_documented_lengths(name):
    check_against_float64(OBJECTIVES[name], jnp.float32, (2e-12, 1e-7, 1e12))


def test_a_sum_of_float16_weights_does_not_overflow():
    logits, weights = jnp.zeros((6, 2), jnp.float16), jnp.full(6, 20_000, jnp.float16)
    assert objectives.cross_entropy(logits, LABELS, weights=weights) == pytest.approx(np.log(2))
