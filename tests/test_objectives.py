"""The objectives in every precision and at every length, and with arguments that cannot be right."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from genbound_jax import objectives

pytestmark = pytest.mark.usefixtures("quick_compilation")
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


@pytest.mark.slow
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


A, B, C = np.random.default_rng(1).normal(size=(3, 6, 6)).astype(np.float32)
ONES = np.ones(6, np.float32)
ARGUMENTS = {
    "cross_entropy": {"logits": A, "labels": LABELS, "weights": ONES},
    "contrastive": {"first": A, "second": B, "same": LABELS, "margin": ONES, "weights": ONES},
    "triplet": {"anchor": A, "positive": B, "negative": C, "margin": ONES, "weights": ONES},
    "quadruplet": {"anchor": A, "positive": B, "third": C, "fourth": A, "margin": ONES, "weights": ONES},
    "npair": {"anchor": A, "positive": B, "negatives": np.stack([C, A], 1), "weights": ONES},
    "supervised_contrastive": {"embeddings": A, "labels": LABELS},
    "nt_xent": {"first": A, "second": B},
    "info_nce": {"first": A, "second": B},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_any_argument_that_would_broadcast_is_refused_even_under_a_trace(name):
    """The batch is as long as the vectors, so that every one of these shapes could broadcast."""
    function, arguments = getattr(objectives, name), ARGUMENTS[name]
    assert jax.eval_shape(function, **arguments).shape == ()
    for key, value in arguments.items():
        misshapen = [value[:, None], value[None], value[:3]]
        if key != "margin":
            misshapen += [value[:1], value[0], value[..., 0]]
        for wrong in misshapen:
            with pytest.raises(ValueError, match="shape"):
                jax.eval_shape(function, **arguments | {key: wrong})


@pytest.mark.parametrize("logits", [A[:, :1], A[:, 0]])
def test_a_single_logit_is_refused(logits):
    with pytest.raises(ValueError, match="sigmoid_binary_cross_entropy"):
        jax.eval_shape(objectives.cross_entropy, logits, LABELS)


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("cross_entropy", "labels", LABELS + 5, "from 0 to 5, but one is 6"),
        ("cross_entropy", "labels", 2 * LABELS - 1, "but one is -1"),
        ("cross_entropy", "labels", LABELS / 2, "but one is 0.5"),
        ("contrastive", "same", 2 * LABELS - 1, "give same > 0"),
        ("triplet", "weights", 2.0 * LABELS - 1, "0 or more"),
        ("info_nce", "temperature", -0.1, "positive"),
        ("nt_xent", "temperature", 0.0, "positive"),
    ],
)
def test_a_wrong_value_is_refused_or_else_spoils_the_loss_and_its_gradient(name, key, value, cause):
    (first, embeddings), *rest = ARGUMENTS[name].items()

    def loss(embeddings, value):
        return getattr(objectives, name)(**dict(rest) | {first: embeddings, key: value})

    constant = jnp.asarray(value)
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(lambda embeddings: loss(embeddings, constant), embeddings)
    result, gradient = jax.jit(jax.value_and_grad(loss))(embeddings, value)
    assert np.isnan(result) and np.isnan(gradient).any()


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "traced"])
def test_padding_of_weight_zero_may_have_any_label(wrap):
    weights = np.float32([1, 1, 1, 1, 0, 0])
    padded = np.where(weights, LABELS, -100)
    expected = optax.softmax_cross_entropy_with_integer_labels(A[:4], LABELS[:4]).mean()
    assert wrap(objectives.cross_entropy)(A, padded, weights=weights) == pytest.approx(expected)
    expected = objectives.contrastive(A[:4], B[:4], LABELS[:4] == 1)
    assert wrap(objectives.contrastive)(A, B, padded, weights=weights) == pytest.approx(expected)


def test_labels_of_any_type_and_sequences_of_them():
    expected = pytest.approx(objectives.cross_entropy(A, LABELS))
    for labels in (LABELS == 1, LABELS * 1.0, LABELS.astype(np.uint8)):
        assert jax.jit(objectives.cross_entropy)(A, labels) == expected
    assert objectives.cross_entropy(A.reshape(2, 3, 6), LABELS.reshape(2, 3).tolist()) == expected
