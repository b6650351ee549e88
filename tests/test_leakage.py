"""Guesses of the masks and membership tests: beside plain loops and closed forms, and on noise."""

import dataclasses
import json

import numpy as np
import pytest
import runs_by_hand
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

import genbound_jax as gb
from genbound_jax.membership import leakage as leakage_module

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")
CHANCE = {"guess_rate": 0.5, "auc": 0.5, "true_positive_rate": 0.01}


def covers(leakage, name, value):
    low, high = getattr(leakage, f"{name}_interval")
    return low <= value <= high


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(2, 5), st.integers(1, 9), st.booleans())
def test_the_guess_rate_equals_a_plain_loop(seed, pairs, n, has_ties):
    rng = np.random.default_rng(seed)
    design = gb.draw_design(seed, pool_size=2 * n, n=n, k1=2, k2=2 * pairs)
    losses = rng.integers(2 if has_ties else 1000, size=(2, 2 * pairs, n, 2))
    right = []
    for i, run, row in np.ndindex(design.masks.shape):
        lean = losses[i, :, row, 1] - losses[i, :, row, 0]
        masks = design.masks[i]
        partners = np.flatnonzero((masks != masks[run]).all(1))
        if len(partners) > 1:
            return  # Which of them is its partner is not settled.
        others = np.delete(lean, [run, *partners])
        side = np.sign(lean[run] * len(others) - others.sum())
        right.append((1 + side * (1 - 2 * int(masks[run, row]))) / 2)
    assert runs_by_hand.leakage(design.masks, losses).guess_rate == pytest.approx(np.mean(right))


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_two_runs_give_the_auc_of_a_threshold(seed):
    rng = np.random.default_rng(seed)
    masks, held_out = runs_by_hand.drawn("antithetic", rng, 2, 30)
    losses = rng.integers(4, size=held_out.shape) + held_out
    assert runs_by_hand.leakage(masks, losses).auc == pytest.approx(
        roc_auc_score(held_out.ravel(), losses.ravel())
    )


@pytest.mark.parametrize("sampled", [False, True])
def test_normal_losses_leak_what_their_closed_form_says(monkeypatch, sampled):
    """Samples differ far more than their roles do, so a threshold on the loss would find little."""
    if sampled:
        monkeypatch.setattr(leakage_module, "_LEAST_LOSSES", 2**14)
        monkeypatch.setattr(leakage_module, "_LOSSES_A_PAIR", 4)
    rng = np.random.default_rng(0)
    masks, held_out = runs_by_hand.drawn("antithetic", rng, 200, 150)
    losses = 10 * rng.normal(size=(150, 2)) + 1.5 * held_out + rng.normal(size=held_out.shape)
    found = runs_by_hand.leakage(masks, losses)
    best = stats.norm.cdf([1.5 / np.sqrt(2), 1.5 / np.sqrt(2), 1.5 + stats.norm.ppf(0.01)])
    for name, value in zip(CHANCE, best, strict=True):
        assert covers(found, name, value) and getattr(found, name) == pytest.approx(value, abs=0.04)
    assert found.beyond_chance and "At least so much leaks" in found.summary()


@pytest.mark.parametrize("design", runs_by_hand.DESIGNS)
@pytest.mark.parametrize("errors", [False, True])
def test_noise_reads_chance(design, errors):
    """Each sample has a level of its own, and a larger run has lower losses."""
    found = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        masks, held_out = runs_by_hand.drawn(design, rng, 8, 100)
        size = held_out.mean((2, 3), keepdims=True)
        losses = np.exp(rng.normal(size=held_out.shape[2:]) + rng.normal(size=held_out.shape) + 3 * size)
        found.append(runs_by_hand.leakage(masks, losses > 4 if errors else losses))
    for name, chance in CHANCE.items():
        values = [getattr(each, name) for each in found]
        assert np.mean(values) == pytest.approx(chance, abs=3.5 * stats.sem(values))
        assert sum(not covers(each, name, chance) for each in found) <= stats.binom.ppf(0.99, 30, 0.05)


def test_no_interval_has_zero_width_and_no_text_promises_privacy():
    masks, held_out = runs_by_hand.drawn("antithetic", np.random.default_rng(0), 8, 50)
    perfect, constant = (runs_by_hand.leakage(masks, each) for each in (held_out, np.ones(held_out.shape)))
    for name, chance in CHANCE.items():
        assert getattr(perfect, name) == pytest.approx(1, abs=0.02) and covers(perfect, name, 0.95)
        assert getattr(constant, name) == pytest.approx(chance) and covers(constant, name, chance + 0.02)
    assert not constant.beyond_chance
    for text in (perfect.summary(), constant.summary(), repr(constant)):
        assert "no guarantee of privacy" in text


@pytest.mark.slow
def test_leakage_needs_no_range_and_a_note_says_what_the_grid_hides():
    design, rng = gb.draw_design(0, pool_size=120, n=60, k1=1, k2=8), np.random.default_rng(0)
    held_out = design.masks[..., None] != np.arange(2)
    values = rng.uniform(2, 4, (60, 2)) + 0.5 * held_out + rng.normal(0, 0.2, held_out.shape)
    wide, narrow = (
        gb.estimate(design, gb.stored_losses(values, loss_range=(0, high), clip=True), grid=2)
        for high in (64, 1)
    )
    assert wide.leakage == narrow.leakage and wide.leakage.auc > 0.9 and narrow.gap == 0
    for report in (wide, narrow):
        assert "coarse_grid" in [note.kind for note in report.notes]
    resolved = gb.estimate(design, gb.stored_losses(0.05 + 0.9 * held_out), grid=2)
    assert resolved.leakage.auc == 1 and "coarse_grid" not in [note.kind for note in resolved.notes]
    assert gb.Report.from_dict(json.loads(json.dumps(wide.to_dict()))) == wide

    values[0, 0, :5] = np.inf
    assert (
        gb.estimate(design, gb.stored_losses(values, loss_range=(0, 1), clip=True), grid=2).leakage.auc > 0.9
    )


def test_a_samples_luck_counts_for_both_places_of_a_pair_and_for_its_training():
    rows, pairs = 2000, 400
    row, run = np.divmod(np.arange(rows * pairs), pairs)
    successes = np.random.default_rng(0).normal(0.5, 0.1, rows)[row]

    def margin(places):
        targets = leakage_module._Targets(*[None] * 4, row, run, leakage_module.Reach(1, places))
        return np.ptp(leakage_module._rate(successes, targets).interval) / 2

    assert margin(1) == pytest.approx(1.96 * 0.1 / np.sqrt(rows), rel=0.05)
    assert margin(2) == pytest.approx(np.sqrt(3 * 2**2) * margin(1), rel=0.05)


def test_larger_tuples_leak_by_each_samples_mean_loss():
    """Each pair is mostly noise, so it is no fault of the grid that pairs reveal less than their means do."""
    design, rng = gb.draw_design(0, pool_size=80, n=40, k1=1, k2=8), np.random.default_rng(0)
    train, test = 0.9 * rng.random((2, 1, 8, 40, 40)) + np.reshape([0, 0.1], (2, 1, 1, 1, 1))
    report = gb.estimate(design, gb.stored_losses(train=train, test=test), grid=2)
    means = np.stack([np.mean(each, -1, where=~np.eye(40, dtype=bool)) for each in (train, test)], -1)
    by_hand = runs_by_hand.leakage(
        design.masks, np.where(design.masks[..., None], means[..., ::-1], means), m=2
    )
    assert np.hstack(dataclasses.astuple(report.leakage)) == pytest.approx(
        np.hstack(dataclasses.astuple(by_hand))
    )
    assert report.leakage.auc > 0.9 and "coarse_grid" not in [note.kind for note in report.notes]
