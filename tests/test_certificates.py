"""Certificates for one model: the formulas by enumeration, and `certify` against plain loops."""

import functools
import itertools
import json
import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.datasets import load_wine
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.metrics import roc_auc_score

import genbound_jax as gb
from genbound_jax.certificates import confidence, evidence, tally
from genbound_jax.certificates.confidence import Histogram

BOUNDS = confidence.binomial_shortfall, confidence.chernoff, confidence.betting


def histogram(*counts):
    return Histogram(np.array(counts, float))


def clusters(sizes, noise, seed=0):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    offsets = np.random.default_rng(seed).normal(size=(len(labels), 4))
    return np.eye(len(sizes), 4)[labels] + noise * offsets, labels


def cosines(embeddings):
    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    return unit @ unit.T


def test_reference_values():
    shortfall = confidence.binomial_shortfall
    assert shortfall(histogram(95, 5), 500, 0.05) == pytest.approx(0.072931, abs=1e-6)
    interval = confidence.two_sided(shortfall, histogram(95, 5), 500, 0.05)
    assert interval == pytest.approx((0.030659, 0.076339), abs=1e-6)
    assert shortfall(histogram(1, 0), 100, 0.05) == pytest.approx(0.029513, abs=1e-6)
    assert confidence.chernoff(histogram(9, 1), 213_800 / 6_890, 0.05) == pytest.approx(0.278512, abs=1e-6)
    assert 2 * confidence.betting(histogram(5, 94, 1), 500, 0.05) - 1 == pytest.approx(-0.008807, abs=1e-6)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 50), min_size=2, max_size=5).filter(any), st.integers(1, 10**7))
def test_bounds_lie_above_the_mean_and_rise_with_the_confidence(counts, samples):
    losses = histogram(*counts)
    for bound in BOUNDS:
        assert losses.mean <= bound(losses, samples, 0.1) <= bound(losses, samples, 0.01) <= 1


@functools.cache
def cached(bound, counts, samples, delta):
    return bound(histogram(*counts), samples, delta)


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 2, 3, 4])
def test_no_bound_misses_more_often_than_delta_on_all_tuples(m):
    """Every data set of three sample values. A tuple fails if any member is bad, or by a random table."""
    n, delta = 8, 0.2
    patterns = np.array(list(itertools.product(range(3), repeat=m)))
    uses = (patterns[..., None] == np.arange(3)).sum(1)
    data_sets = [(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)]
    tuples = np.array([[math.prod(map(math.perm, held, used)) for used in uses] for held in data_sets])
    tables = 2 * (patterns == 0).any(1), np.random.default_rng(m).integers(3, size=len(patterns))
    misses = []
    for bound, levels in itertools.product(BOUNDS, tables):
        counts = tuples @ (levels[:, None] == np.arange(3))
        uppers = np.array([cached(bound, tuple(each), n // m, delta) for each in counts])
        for law in np.random.default_rng(0).dirichlet(np.ones(3), 100):
            risk = law[patterns].prod(1) @ levels / 2
            misses.append(stats.multinomial.pmf(data_sets, n, law) @ (uppers < risk))
    assert delta / 4 < max(misses) <= delta


@pytest.mark.parametrize("bound", [confidence.chernoff, confidence.betting])
@pytest.mark.parametrize("grouped", [False, True])
def test_no_bound_misses_more_often_than_delta_on_a_list(bound, grouped):
    """Valid triplets of unequal classes, whose samples are bad by chance, alone or a group at a time."""
    delta = 0.3
    labels = np.repeat([0, 1, 2], [5, 4, 3])
    units = np.array([0, 0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9]) if grouped else np.arange(12)
    triplets = [
        t for t in itertools.permutations(range(12), 3) if labels[t[0]] == labels[t[1]] != labels[t[2]]
    ]
    members = units[np.array(triplets)]
    samples = len(members) / np.bincount(tally.units_in(members)[1]).max()
    is_bad = np.array(list(itertools.product([False, True], repeat=units.max() + 1)))
    misses = []
    for fails in (is_bad[:, members].any(-1), is_bad[:, members[:, 0]]):
        errors = fails.sum(1)
        uppers = np.array([cached(bound, (len(members) - each, each), samples, delta) for each in errors])
        for of_classes in np.random.default_rng(0).random((60, 3)):
            chances = of_classes[labels[np.unique(units, return_index=True)[1]]]
            weights = np.where(is_bad, chances, 1 - chances).prod(1)
            misses.append(weights @ (uppers < weights @ fails.mean(1)))
    assert 0 < max(misses) <= delta


def test_a_classifier_gets_the_exact_binomial_interval():
    labels = np.array(["cat", "dog"] * 100)
    predictions = np.where(np.arange(200) < 14, "cat", labels)
    found = gb.certify(gb.tuple_losses("zero_one", predictions, labels), confidence=0.9)
    assert (found.risk, found.effective_samples) == (7 / 200, 200)
    assert found.interval == pytest.approx(tuple(stats.binomtest(7, 200).proportion_ci(0.9)))
    assert found.upper == pytest.approx(stats.binomtest(7, 200, alternative="less").proportion_ci(0.9).high)


def test_valid_triplets_are_worth_their_number_over_the_most_that_share_a_sample():
    embeddings, labels = clusters([50, 30, 20], 0.4)
    near, same = cosines(embeddings), labels[:, None] == labels
    valid = (same & ~np.eye(100, dtype=bool))[:, :, None] & ~same[:, None]
    risk = (near[:, :, None] <= near[:, None])[valid].mean()
    found = gb.certify(gb.tuple_losses("triplet_order", embeddings, labels))
    assert (found.tuples, found.effective_samples) == (213_800, 213_800 / 6_890)
    assert found.risk == pytest.approx(risk, abs=1e-5)
    assert found.upper == pytest.approx(
        confidence.chernoff(histogram(1 - risk, risk), 213_800 / 6_890, 0.05), abs=1e-4
    )
    assert "same mix of labels" in " ".join(str(found).split())


def test_auc_is_worth_the_smaller_class():
    rng = np.random.default_rng(0)
    labels = rng.permutation(400) < 30
    scores = (labels + rng.normal(size=400)).round(1)
    found = gb.certify(gb.tuple_losses("auc_error", scores, labels))
    assert found.risk == pytest.approx(1 - roc_auc_score(labels, scores))
    assert (found.effective_samples, found.method, found.sampled) == (30, "binomial_shortfall", False)


@pytest.mark.parametrize("quick_route", [False, True])
def test_pairs_alone_against_another_model_and_in_groups(quick_route, monkeypatch):
    monkeypatch.setattr(evidence, "_ENOUGH_TUPLES", 0 if quick_route else 2**21)
    (good, labels), (poor, _) = clusters([70, 80], 0.3), clusters([70, 80], 0.5, seed=1)
    distinct = ~np.eye(150, dtype=bool)
    a, b = (((cosines(each) >= 0.5) != (labels[:, None] == labels))[distinct] for each in (good, poor))
    first, second = (gb.tuple_losses("pair", each, labels, thresholds=0.5) for each in (good, poor))

    alone = gb.certify(first)
    assert (alone.risk, alone.effective_samples, alone.tuples) == (pytest.approx(a.mean()), 75, 150 * 149)
    assert alone.upper == pytest.approx(confidence.binomial_shortfall(histogram(*np.bincount(a)), 75, 0.05))

    difference = gb.certify(first, against=second)
    upper = 2 * confidence.betting(histogram(*np.bincount(1 + a.astype(int) - b)), 75, 0.05) - 1
    assert (difference.risk, difference.upper) == pytest.approx((a.mean() - b.mean(), upper))
    assert gb.certify(second, against=first).interval == pytest.approx(-np.flip(difference.interval))

    patients = np.array([f"patient {place // 3}" for place in range(145)] + ["last"] * 5)
    in_last = patients == "last"
    grouped = gb.certify(first, groups=patients)
    assert grouped.effective_samples == pytest.approx(len(a) / (in_last[:, None] | in_last)[distinct].sum())
    assert (grouped.groups, grouped.method) == (50, "chernoff") and grouped.upper > alone.upper


def test_rounds_stand_in_for_too_many_tuples(monkeypatch):
    monkeypatch.setattr(evidence, "_BLOCK_ROWS", 2**15)
    monkeypatch.setattr(evidence, "_ENOUGH_TUPLES", 2**14)
    values = np.random.default_rng(0).random(1003)
    found = gb.certify(gb.tuple_losses(lambda five: 2 + 3 * five.max(), values, m=5, loss_range=(2, 5)))
    chance_of_being_largest = np.array([math.comb(below, 4) for below in range(1003)]) / math.comb(1003, 5)
    assert found.risk == pytest.approx(2 + 3 * chance_of_being_largest @ np.sort(values), abs=0.01)
    assert (found.sampled, found.effective_samples, found.method) == (True, 200, "betting")
    assert found.tuples % 200 == 0 and found.interval[0] < 4.5 < found.upper < found.interval[1] < 4.7


def test_the_bound_follows_from_the_type_of_a_loss_and_not_from_its_values():
    wrong = np.arange(100) < 5
    assert gb.certify(gb.stored_losses(wrong)).method == "clopper_pearson"
    assert gb.certify(gb.stored_losses(wrong.astype(float))).method == "betting"


def test_where_leaves_samples_out_and_a_mixture_shares_delta():
    wrong, labels = np.arange(100) % 10 == 0, np.where(np.arange(100) < 60, 1, -100)
    labelled = gb.stored_losses(wrong, labels=labels, where=lambda labels: labels[0] >= 0)
    assert gb.certify(labelled).upper == gb.certify(gb.stored_losses(wrong[:60])).upper
    parts = gb.stored_losses(wrong), gb.tuple_losses(jnp.any, wrong, m=2)
    uppers = [gb.certify(part, confidence=0.975).upper for part in parts]
    assert gb.certify(gb.mixture((0.25, parts[0]), (0.75, parts[1]))).upper == pytest.approx(
        np.dot([0.25, 0.75], uppers)
    )


def test_what_cannot_be_certified_is_refused():
    embeddings, labels = clusters([6, 6], 0.3)
    order = gb.tuple_losses("triplet_order", embeddings, labels)
    refused = {
        "gallery": lambda: gb.certify(gb.tuple_losses("recall_error", embeddings, labels)),
        "threshold": lambda: gb.certify(gb.tuple_losses("pair", embeddings, labels)),
        "confidence": lambda: gb.certify(order, confidence=95),
        "12 samples": lambda: gb.certify(order, groups=np.arange(11)),
        "different labels": lambda: gb.certify(
            order, against=gb.tuple_losses("triplet_order", embeddings, labels[::-1])
        ),
        "same samples": lambda: gb.certify(order, against=gb.stored_losses(np.zeros(11))),
        "one loss": lambda: gb.certify(order, against=gb.stored_losses(np.zeros(12))),
        "range": lambda: gb.certify(gb.stored_losses(np.full(12, 1.5))),
    }
    for cause, call in refused.items():
        with pytest.raises(ValueError, match=cause):
            call()


def delong_margin(differences):
    """From each positive's loss against each negative, by DeLong's structural components."""
    variance = sum(each.var(ddof=1) / len(each) for each in (differences.mean(0), differences.mean(1)))
    return stats.norm.ppf(0.975) * math.sqrt(variance)


def margin_of(certificate):
    low, high = certificate.approximate_interval
    assert (low + high) / 2 == pytest.approx(certificate.risk)
    return (high - low) / 2


def test_the_approximate_interval_of_aucs_is_delongs():
    rng = np.random.default_rng(0)
    labels = rng.permutation(300) < 90
    first = (labels + rng.normal(size=300)).round(1)
    second = first + 0.5 * rng.normal(size=300)
    a, b = ((1 - np.sign(each[labels, None] - each[~labels])) / 2 for each in (first, second))
    losses = [gb.tuple_losses("auc_error", each, labels) for each in (first, second)]
    assert margin_of(gb.certify(losses[0])) == pytest.approx(delong_margin(a))
    difference = gb.certify(losses[0], against=losses[1])
    assert margin_of(difference) == pytest.approx(delong_margin(a - b))
    assert "approximate interval" in str(difference)


def test_the_approximate_interval_of_a_mean_alone_in_groups_and_in_a_mixture():
    a, b = np.random.default_rng(0).random((2, 120))
    first, second = gb.stored_losses(a), gb.stored_losses(b)
    assert margin_of(gb.certify(first)) == pytest.approx(stats.norm.ppf(0.975) * stats.sem(a))
    mixed = gb.certify(gb.mixture((0.25, first), (0.75, second)), confidence=0.9)
    assert margin_of(mixed) == pytest.approx(stats.norm.ppf(0.95) * stats.sem(0.25 * a + 0.75 * b))
    by_group = stats.ttest_1samp(a.reshape(20, 6).mean(1), 0).confidence_interval()
    assert gb.certify(first, groups=np.arange(120) // 6).approximate_interval == pytest.approx(by_group)
    assert gb.certify(gb.stored_losses(np.zeros(50, bool))).approximate_interval is None


def test_the_approximate_interval_from_rounds_is_that_of_hoeffdings_projection(monkeypatch):
    monkeypatch.setattr(evidence, "_BLOCK_ROWS", 2**15)
    monkeypatch.setattr(evidence, "_ENOUGH_TUPLES", 2**13)
    values = np.random.default_rng(0).random(4000)
    found = gb.certify(gb.tuple_losses(lambda five: five.mean(), values, m=5))
    # In a round, the mean over tuples is the mean over samples. Its own noise is what must not count 5 times.
    assert found.sampled and margin_of(found) == pytest.approx(1.96 * stats.sem(values), rel=0.08)


def test_the_quick_route_has_the_approximate_interval_of_the_plain_one(monkeypatch):
    embeddings, labels = clusters([70, 80], 0.5)
    losses = gb.tuple_losses("pair", embeddings, labels, thresholds=0.5)
    plain = margin_of(gb.certify(losses))
    monkeypatch.setattr(evidence, "_ENOUGH_TUPLES", 0)
    assert margin_of(gb.certify(losses)) == pytest.approx(plain, rel=0.08)


def test_an_auc_is_certified_for_the_classes_that_were_seen():
    """A rare third grade, which the model ranks lowest, would raise the risk above the bound."""
    labels = np.arange(100) % 2
    assert gb.certify(gb.tuple_losses("auc_error", labels + 0.0, labels)).at_these_labels
    assert not gb.certify(gb.tuple_losses("auc_error", labels + 0.0, labels == 1)).at_these_labels


@pytest.mark.parametrize(
    ("loss", "first", "second"),
    [
        ("recall_error", {"m": 6, "k": 3}, {"m": 6}),
        ("triplet_order", {"margin": 0.1}, {}),
        (lambda outputs: outputs[0, 0], {"m": 1, "clip": True}, {"m": 1}),
    ],
)
def test_two_models_need_the_same_options(loss, first, second):
    embeddings, labels = clusters([6, 6], 0.3)
    a, b = (gb.tuple_losses(loss, embeddings, labels, **options) for options in (first, second))
    with pytest.raises(ValueError, match=f"one loss, but theirs differ in `{[*first][-1]}`"):
        gb.certify(a, against=b)


def kinds(certificate):
    return [note.kind for note in certificate.notes]


def test_a_certificate_says_how_much_was_clipped():
    errors = np.linspace(0, 4, 200)
    found = gb.certify(gb.stored_losses(errors, loss_range=(0, 1), clip=True))
    assert kinds(found) == ["clipped"] and found.notes[0].startswith("75% of the losses")
    assert str(found).index("75% of") < str(found).index("measured risk")
    assert not gb.certify(gb.stored_losses(errors, loss_range=(0, 4), clip=True)).notes


def test_a_certificate_notes_copies_and_outputs_that_are_not_finite():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(100, 3)), rng.integers(3, size=100)
    copies = np.arange(100).repeat(3)
    copied = gb.tuple_losses("zero_one", {"logits": logits[copies]}, labels[copies])
    assert kinds(gb.certify(copied)) == ["duplicates"] and not gb.certify(copied, groups=copies).notes
    assert "logits" in gb.certify(copied).outputs

    confident = special.softmax(40 * logits, axis=1).astype(np.float32)
    for outputs in ({"probabilities": confident}, {"predictions": labels}):
        assert not gb.certify(gb.tuple_losses("zero_one", outputs, logits.argmax(1))).notes

    logits[:7] = np.nan
    (note,) = gb.certify(gb.tuple_losses("zero_one", {"logits": logits}, labels)).notes
    assert note.is_serious and "7 of 100 samples" in note


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(20, max_depth=3, random_state=0),
        AdaBoostClassifier(n_estimators=30, random_state=0),
    ],
)
def test_equal_outputs_of_a_few_trees_are_not_called_copies(model):
    x, y = load_wine(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(x))[:139], [89])
    chances = model.fit(x[train], y[train]).predict_proba(x[test])
    assert len(np.unique(chances, axis=0)) < len(np.unique(x[test], axis=0)) == 50
    assert kinds(gb.certify(gb.tuple_losses("zero_one", chances, y[test]))) == ["alike_samples"]


def test_two_mixtures_must_have_the_same_labels():
    predicted = np.arange(20) % 2
    first, second = (
        gb.mixture((1, gb.tuple_losses("zero_one", predicted, y))) for y in (predicted, 1 - predicted)
    )
    with pytest.raises(ValueError, match="different labels"):
        gb.certify(first, against=second)


def test_groups_in_the_names_of_rows_get_a_note():
    names = [f"voice_S{row // 5:02}_{row % 5}" for row in range(60)]
    losses = gb.stored_losses(pd.Series(np.arange(60) < 9, names))
    assert kinds(gb.certify(losses)) == ["hidden_groups"] and "S0" not in str(gb.certify(losses))
    assert not gb.certify(losses, groups=False).notes


def test_indexes_are_aligned_or_refused():
    labels = pd.Series(np.arange(60) % 3, np.arange(60) + 100)
    mixed = labels.sample(frac=1, random_state=0)
    assert gb.certify(gb.tuple_losses("zero_one", mixed, labels)).risk == 0

    wrong, patients = labels.index.to_series() < 112, labels.index.to_series() // 4
    losses = gb.stored_losses(wrong)
    assert gb.certify(losses, groups=patients[mixed.index]) == gb.certify(losses, groups=patients.to_numpy())
    with pytest.raises(ValueError, match="indexes"):
        gb.certify(losses, against=gb.stored_losses(wrong[mixed.index]))
    assert gb.certify(losses, against=gb.stored_losses(wrong[mixed.index].loc[wrong.index])).risk == 0


def test_the_command(genbound, tmp_path):
    (good, labels), (poor, _) = clusters([70, 80], 0.3), clusters([70, 80], 0.5, seed=1)
    patients = np.arange(150) // 2
    np.savez(tmp_path / "new.npz", embeddings=good, labels=labels, groups=patients)
    np.savez(tmp_path / "old.npz", embeddings=poor, labels=labels, thresholds=0.4)
    assert "--threshold" in genbound("certify", tmp_path / "new.npz", status=2).err
    printed = " ".join(genbound("certify", tmp_path / "old.npz").out.split())
    assert "With 95% confidence" in printed and "not used to train or to choose the model" in printed

    flags = "--threshold", 0.5, "--against", tmp_path / "old.npz", "--json"
    found = json.loads(genbound("certify", tmp_path / "new.npz", *flags).out)
    new = gb.tuple_losses("pair", good, labels, thresholds=0.5)
    old = gb.tuple_losses("pair", poor, labels, thresholds=0.4)
    assert found["upper"] == gb.certify(new, against=old, groups=patients).upper

    np.savez(tmp_path / "runs.npz", masks=np.eye(2), losses=np.zeros((2, 2, 2)))
    assert "genbound estimate" in genbound("certify", tmp_path / "runs.npz", status=2).err
    np.savez(tmp_path / "misnamed.npz", losses=np.zeros(4), patients=np.arange(4) // 2)
    assert "patients" in genbound("certify", tmp_path / "misnamed.npz", status=2).err
