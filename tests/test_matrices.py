"""No batch of matrices reaches LAPACK where it could hang, and the results are those of the batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

import genbound_jax as gb
from genbound_jax import rewriting
from genbound_jax.devices import spreading

pytestmark = pytest.mark.usefixtures("quick_compilation")
OPERATIONS = {
    "solve": lambda a: jnp.linalg.solve(a, a[0]),
    "gradient of a solve": jax.grad(lambda a: jnp.linalg.solve(a, a[0] + 1).sum()),
    "cholesky": jnp.linalg.cholesky,
    "least squares": lambda a: jnp.linalg.lstsq(a[:, :2], a[:, 2])[0],
    "qr": jnp.linalg.qr,
    "eigh in a loop": lambda a: lax.fori_loop(0, 2, lambda _, b: b + jnp.linalg.eigvalsh(b)[0], a),
    "eig": jnp.linalg.eigvals,
    "tridiagonal": lambda a: lax.linalg.tridiagonal_solve(a[0].at[0].set(0), a[1] + 9, a[2].at[2].set(0), a),
}


def batches_given_to_lapack(text):
    """The number of axes before the last two, in the first operand of each call."""
    calls = re.findall(r"custom_call @lapack_(\w+)\(.* : \(tensor<((?:\d+x)+)", text)
    return [shape.count("x") - (1 if "gtsv" in name else 2) for name, shape in calls]


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_loop_over_matrices_gives_what_their_batch_gives(name):
    roots = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype(np.float32)
    matrices = roots @ roots.swapaxes(-1, -2) + np.eye(3, dtype=np.float32)
    program = jax.make_jaxpr(jax.vmap(jax.vmap(OPERATIONS[name])))(matrices)
    batched, looped = (jax.jit(jaxpr_as_fun(p)) for p in (program, rewriting.one_matrix_at_a_time(program)))
    assert set(batches_given_to_lapack(batched.lower(matrices).as_text())) == {2}
    assert set(batches_given_to_lapack(looped.lower(matrices).as_text())) == {0}
    for expected, found in zip(batched(matrices), looped(matrices), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_a_ridge_learner_and_a_loss_that_solves_give_lapack_no_batch(monkeypatch):
    texts, compile_once = [], spreading.compile_once

    def watched(traced):
        texts.append(traced.lower().as_text())
        return compile_once(traced)

    def fit(key, train):
        x, y = train
        return jnp.linalg.solve(x.T @ x + jnp.eye(3), x.T @ y)

    def is_far(pair):
        return pair[0] @ jnp.linalg.solve(jnp.outer(pair[1], pair[1]) + jnp.eye(3), pair[0]) > 1

    monkeypatch.setattr(spreading, "compile_once", watched)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 1))
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 3)).astype(np.float32), rng.normal(size=20).astype(np.float32)
    design = gb.draw_design(0, pool_size=20, n=6, k1=1, k2=8)
    outputs = gb.sweep(0, fit, lambda weights, samples: samples[0] * weights, (x, y), design)
    in_training = batches_given_to_lapack("".join(texts))
    texts.clear()
    gb.estimate(design, gb.tuple_losses(is_far, outputs, m=2))
    assert set(in_training) == set(batches_given_to_lapack("".join(texts))) == {0}

    train = design.train_indices[0, 5]
    weights = np.linalg.solve(x[train].T @ x[train] + np.eye(3), x[train].T @ y[train])
    np.testing.assert_allclose(outputs[0, 5], x[design.indices[0]] * weights, rtol=1e-4, atol=1e-6)
