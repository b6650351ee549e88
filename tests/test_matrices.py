"""No batch of matrices reaches LAPACK where it could hang, and the results are those of the batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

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
    "pinv": jnp.linalg.pinv,
    "eig": jnp.linalg.eigvals,
    "tridiagonal": lambda a: lax.linalg.tridiagonal_solve(a[0].at[0].set(0), a[1] + 9, a[2].at[2].set(0), a),
}


def batches_given_to_lapack(text):
    """The number of axes before the last two, in the first operand of each call."""
    calls = re.findall(r"custom_call @lapack_(\w+)\(.* : \(tensor<((?:\d+x)+)", text)
    return [shape.count("x") - (1 if "gtsv" in name else 2) for name, shape in calls]


@pytest.fixture(autouse=True)
def a_version_that_can_hang(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 1))


def guarded(function):
    return rewriting.rewritten(function, rewriting.one_matrix_at_a_time)


def assert_alike_without_a_batch(function, with_guard, *arguments):
    batched, looped = (jax.jit(each).lower(*arguments) for each in (function, with_guard))
    assert max(batches_given_to_lapack(batched.as_text())) > 0
    assert set(batches_given_to_lapack(looped.as_text())) == {0}
    expected, found = (jax.tree.leaves(each.compile()(*arguments)) for each in (batched, looped))
    for one, other in zip(expected, found, strict=True):
        np.testing.assert_allclose(other, one, rtol=1e-4, atol=1e-5, strict=True)


ROOTS = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype(np.float32)
MATRICES = ROOTS @ ROOTS.mT + np.eye(3, dtype=np.float32)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_loop_over_matrices_gives_what_their_batch_gives(name):
    of_three = jax.vmap(OPERATIONS[name])
    assert_alike_without_a_batch(jax.vmap(of_three), jax.vmap(guarded(of_three)), MATRICES)


@jax.custom_vjp
def own_solve(a):
    return jnp.linalg.solve(a, jnp.ones(3))


own_solve.defvjp(lambda a: (own_solve(a), a), lambda a, g: (jnp.outer(jnp.linalg.solve(a.T, g), g),))
DIFFERENTIABLE = {
    "solve": OPERATIONS["solve"],
    "cholesky": lambda a: jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(a), a[0], lower=True),
    "custom_jvp": lambda a: jnp.linalg.slogdet(a)[1],
    "custom_vjp": own_solve,
    "lu": lambda a: lax.linalg.lu(a)[0],
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_later_grad_and_vmap_give_lapack_no_batch(name):
    def transformed(function):
        return jax.vmap(jax.grad(lambda matrices: jnp.sin(jax.vmap(function)(matrices)).sum()))

    function = DIFFERENTIABLE[name]
    assert_alike_without_a_batch(transformed(function), transformed(guarded(function)), MATRICES)


@pytest.mark.slow
def test_the_pure_functions_give_lapack_no_batch_under_a_users_transformations():
    x = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    design = gb.draw_design(0, pool_size=20, n=4, k1=1, k2=2)

    def distance(pair):
        return jnp.tanh(pair[0] @ jnp.linalg.solve(jnp.outer(pair[1], pair[1]) + jnp.eye(3), pair[0]))

    def gap(penalty):
        def fit(key, train):
            return jnp.linalg.solve(train.T @ train + penalty * jnp.eye(3), train.sum(0))

        outputs = gb.functional.sweep(0, fit, jnp.multiply, x, design)
        return gb.functional.estimate(design.masks, gb.tuple_losses(distance, outputs, m=2), grid=2).gap

    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "d"), jax.sharding.PartitionSpec("d")
    slopes = jax.vmap(jax.grad(gap))
    on_devices = jax.shard_map(slopes, mesh=mesh, in_specs=spec, out_specs=spec)
    assert set(batches_given_to_lapack(jax.jit(on_devices).lower(jnp.ones(2)).as_text())) == {0}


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
