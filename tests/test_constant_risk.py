"""A report's `constant_risk` is the risk that a learner with the best constant output is measured to have."""

import itertools

import numpy as np
import pytest

import genbound_jax as gb
from genbound_jax.losses.builtin import _related_share

DESIGN = gb.draw_design(0, pool_size=1000, n=12, k1=2, k2=2)
LABELS = np.random.default_rng(0).choice(3, (2, 12, 2), p=[0.2, 0.6, 0.2])
SHARES = np.bincount(LABELS.ravel()) / LABELS.size


def measured(loss, output, labels=LABELS, **options):
    outputs = np.broadcast_to(output, (2, 2, 12, 2, *np.shape(output)))
    return gb.estimate(DESIGN, gb.tuple_losses(loss, outputs, labels, **options))


@pytest.mark.parametrize(
    ("loss", "output", "options"),
    [
        ("zero_one", 1, {}),
        ("cross_entropy", SHARES, {"loss_range": (0, 1), "clip": True}),
        ("squared_error", LABELS.mean(), {"loss_range": (0, 4)}),
    ],
)
def test_it_is_the_risk_of_the_constant(loss, output, options):
    report = measured(loss, output, **options)
    assert report.constant_risk == pytest.approx(report.test_risk, rel=1e-5)


@pytest.mark.slow
def test_padding_is_left_out_and_a_loss_of_ones_own_has_none():
    padded = np.where(LABELS == 1, -100, LABELS)
    report = measured("zero_one", 0, padded, where=lambda labels: labels[0] != -100)
    assert report.constant_risk == pytest.approx(min(SHARES[[0, 2]]) / SHARES[[0, 2]].sum())
    assert measured(lambda outputs, labels: outputs[0] != labels[0], 1, m=1).constant_risk is None


@pytest.mark.parametrize("m", [2, 3, 4])
def test_the_share_of_related_tuples_is_that_of_a_list_of_them(m):
    codes = LABELS[0, :4].ravel()
    related = [a == b and a not in rest for a, b, *rest in itertools.permutations(codes, m)]
    assert _related_share(codes, m) == pytest.approx(np.mean(related))
