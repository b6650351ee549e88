"""What 4 to 200 trainings find of flipped labels and of membership, on scikit-learn's digits and on noise.

A tenth of the labels are flipped, and the learners ignore half of the samples, so that a flag on one of those
is known to be false. Each data set has 200 runs, and every smaller study is a slice of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score, roc_curve

import genbound_jax as gb
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.report.leakage import BY_CHANCE
from genbound_jax.uncertainty.assessment import Uncertainty

RUNS = (4, 8, 16, 40, 200)
CLASSES, FLIPPED, IGNORED, ROWS = 10, 0.1, 0.5, 300
# A data set gives at most so many studies of one size.
SLICES = 3
# Seeds 0 and 1 were looked at while the methods were chosen.
FIRST_SEED = 100
Kernel = Float[np.ndarray, "train train"]
Labels = Int[np.ndarray, " samples"]
Outputs = Float[np.ndarray, "k2 rows 2 classes"]
SampleLosses = Float[np.ndarray, "k2 rows 2"]
Figures = dict[str, float]


def _fit_classes(kernel: Kernel, labels: Labels, rng: np.random.Generator) -> np.ndarray:
    """Kernel logistic regression, by gradient descent on random halves of the training set."""
    weights, targets = np.zeros((len(labels), CLASSES), np.float32), np.eye(CLASSES)[labels]
    for _ in range(60):
        batch = rng.random((len(labels), 1)) < 0.5
        weights -= batch * (softmax(kernel @ weights, 1) - targets)
    return weights


def _fit_pairs(kernel: Kernel, labels: Labels, rng: np.random.Generator) -> np.ndarray:
    """A kernel embedding from a random start, by gradient descent on the logistic loss of all pairs."""
    weights = 0.05 * rng.standard_normal((len(labels), CLASSES), np.float32)
    same = (labels[:, None] == labels).astype(np.float32)
    for _ in range(60):
        embeddings = kernel @ weights
        gradient = (expit(embeddings @ embeddings.T - 3) - same) @ embeddings
        weights -= 0.05 * gradient / np.sqrt(1 + (gradient**2).sum(1, keepdims=True))
    return weights


def _pair_loss(embeddings: Float[Array, "2 d"], labels: Int[Array, " 2"]) -> Float[Array, ""]:
    logit = embeddings[0] @ embeddings[1] - 3
    return jax.nn.softplus(jnp.where(labels[0] == labels[1], -logit, logit))


class Trained(NamedTuple):
    """The runs of one data set. Each array of samples has the layout of the design's indices."""

    design: gb.Design
    outputs: Outputs
    labels: Int[np.ndarray, "rows 2"]
    flipped: Bool[np.ndarray, "rows 2"]
    ignored: Bool[np.ndarray, "rows 2"]

    @property
    def members(self) -> Bool[np.ndarray, "k2 rows 2"]:
        return self.design.masks[0, :, :, None] == np.arange(2)

    def slices(self, k2: int) -> Iterator[Trained]:
        for start in range(0, min(SLICES * k2, max(RUNS)), k2):
            runs = slice(start, start + k2)
            design = self.design._replace(masks=self.design.masks[:, runs])
            yield self._replace(design=design, outputs=self.outputs[runs])


def _train(
    fit: Callable[[Kernel, Labels, np.random.Generator], np.ndarray], seed: int, k2: int = max(RUNS)
) -> Trained:
    rng = np.random.default_rng(seed)
    pixels, clean = load_digits(return_X_y=True)
    design = gb.draw_design(seed, pool_size=len(clean), n=ROWS, k1=1, k2=k2)
    chosen = design.indices.ravel()
    flipped, ignored = rng.random(len(chosen)) < FLIPPED, rng.random(len(chosen)) < IGNORED
    labels = (clean[chosen] + flipped * rng.integers(1, CLASSES, len(chosen))) % CLASSES
    x = pixels[chosen].astype(np.float32) / 16
    lengths = (x**2).sum(1)
    kernel = np.exp((2 * x @ x.T - lengths - lengths[:, None]) / 4)

    outputs = []
    for mask in design.masks[0]:
        train = 2 * np.arange(ROWS) + mask
        used = train[~ignored[train]]
        outputs.append(kernel[:, used] @ fit(kernel[np.ix_(used, used)], labels[used], rng))
    by_row = (each.reshape(ROWS, 2) for each in (labels, flipped, ignored))
    return Trained(design, np.reshape(outputs, (-1, ROWS, 2, CLASSES)), *by_row)


def _cross_entropy(runs: Trained) -> tuple[TupleLosses, SampleLosses]:
    losses = -np.take_along_axis(log_softmax(runs.outputs, -1), runs.labels[None, ..., None], -1)[..., 0]
    return gb.stored_losses(losses[None], loss_range=(0, 4.6), clip=True), losses


def _zero_one(runs: Trained) -> tuple[TupleLosses, SampleLosses]:
    errors = runs.outputs.argmax(-1) != runs.labels
    return gb.stored_losses(errors[None]), errors.astype(float)


def _pairs(runs: Trained) -> tuple[TupleLosses, SampleLosses]:
    """With each sample's mean loss over the pairs that it makes in its own half."""
    means = np.empty(runs.members.shape)
    for run, (outputs, members) in enumerate(zip(runs.outputs, runs.members, strict=True)):
        for half in (members, ~members):
            logits = outputs[half] @ outputs[half].T - 3
            losses = np.logaddexp(
                0, np.where(runs.labels[half][:, None] == runs.labels[half], -logits, logits)
            )
            means[run, half] = (losses.sum(1) - losses.diagonal()) / (ROWS - 1)
    losses = gb.tuple_losses(_pair_loss, runs.outputs[None], runs.labels, m=2, loss_range=(0, 4.6), clip=True)
    return losses, means


def _likelihood_ratios(
    losses: SampleLosses, members: Bool[np.ndarray, "k2 rows 2"]
) -> Iterator[SampleLosses]:
    """The online attack of Carlini et al. (2022), with one variance for all samples and with each one's own.

    Its shadow models are all runs but the target and its antithetic partner.
    """
    logits = -np.log(np.expm1(np.maximum(losses, 1e-12)))
    by_pair, members_by_pair = logits.reshape(-1, 2, ROWS, 2), members.reshape(-1, 2, ROWS, 2)
    by_role = np.stack([(by_pair * role).sum(1) for role in (members_by_pair, ~members_by_pair)])
    shadows = by_role.shape[1] - 1
    mean = (by_role.sum(1, keepdims=True) - by_role) / shadows
    own = np.maximum(((by_role**2).sum(1, keepdims=True) - by_role**2) / shadows - mean**2, 0)
    for variance in (own.mean((1, 2, 3), keepdims=True), own):
        floored = variance[:, :, None] + 1e-12
        inside, outside = (by_pair - mean[:, :, None]) ** 2 / floored + np.log(floored)
        yield (outside - inside).reshape(losses.shape)


def _figures(runs: Trained, losses: TupleLosses, by_sample: SampleLosses) -> Figures:
    report = gb.estimate(runs.design, losses, grid=2)
    assert report.samples and report.leakage
    flagged = np.isin(runs.design.indices[0], report.samples.flagged().index)
    planted, members = runs.flipped & ~runs.ignored, runs.members.ravel()
    ratios = [each.ravel() for each in _likelihood_ratios(by_sample, runs.members)]
    return {
        "mirror": report.samples.method == "mirror",
        "flagged": flagged.mean(),
        "found": (flagged & planted).sum() / max(planted.sum(), 1),
        "false": (flagged & runs.ignored).sum() / max(flagged.sum(), 1),
        "guesses": report.leakage.guess_rate,
        "AUC": report.leakage.auc,
        "margin": np.ptp(report.leakage.auc_interval) / 2,
        "threshold": roc_auc_score(members, -by_sample.ravel()),
        "ratio": max(roc_auc_score(members, each) for each in ratios),
        "TPR": report.leakage.true_positive_rate,
        "ratio TPR": max(np.interp(0.01, *roc_curve(members, each)[:2]) for each in ratios),
        "AUC low": report.leakage.auc_interval[0],
        "AUC high": report.leakage.auc_interval[1],
    }


def _print_table(title: str, by_runs: dict[int, list[Figures]]) -> None:
    """Means over the studies. "covered" is the share of intervals that hold the mean AUC of their size."""
    names = [name for name in by_runs[RUNS[0]][0] if not name.startswith("AUC ")]
    print(f"  {title}\n  runs studies" + "".join(f"{name:>10}" for name in [*names, "covered", "false SE"]))
    for k2, studies in by_runs.items():
        columns = {name: np.array([study[name] for study in studies]) for name in studies[0]}
        auc = columns["AUC"].mean()
        covered = np.mean((columns["AUC low"] <= auc) & (auc <= columns["AUC high"]))
        error = columns["false"].std() / np.sqrt(len(studies))
        cells = [*(columns[name].mean() for name in names), covered, error]
        print(f"  {k2:4}{len(studies):8}" + "".join(f"{cell:10.3f}" for cell in cells), flush=True)


def _noise(seed: int) -> Trained:
    """Outputs that are drawn without a look at the masks, about a level that each sample has."""
    rng = np.random.default_rng(seed)
    design = gb.draw_design(seed, pool_size=2 * ROWS, n=ROWS, k1=1, k2=max(RUNS))
    outputs = 2 * rng.normal(size=(ROWS, 2, CLASSES)) + rng.normal(size=(max(RUNS), ROWS, 2, CLASSES))
    everything = np.ones((ROWS, 2), bool)
    return Trained(design, outputs, rng.integers(CLASSES, size=(ROWS, 2)), everything, everything)


class Case(NamedTuple):
    """How to make a data set from a seed, how many to make, and the losses to measure on each."""

    train: Callable[[int], Trained]
    data_sets: int
    losses: tuple[Callable[[Trained], tuple[TupleLosses, SampleLosses]], ...]


CASES = {
    "classifier": Case(lambda seed: _train(_fit_classes, seed), 8, (_cross_entropy, _zero_one)),
    "pair learner": Case(lambda seed: _train(_fit_pairs, seed), 6, (_pairs,)),
    "noise": Case(_noise, 4, (_cross_entropy,)),
}


# Limits and the bounds' intervals would take most of the time, and play no part here.
@mock.patch("genbound_jax.estimation.estimate.assess", lambda *_, **__: Uncertainty())
def membership() -> None:
    """A table for each learner and loss, beside a threshold on the loss and a likelihood-ratio attack."""
    for name, case in CASES.items():
        figures: list[dict[int, list[Figures]]] = [{k2: [] for k2 in RUNS} for _ in case.losses]
        for trained in map(case.train, range(FIRST_SEED, FIRST_SEED + case.data_sets)):
            for loss, by_runs in zip(case.losses, figures, strict=True):
                for k2, studies in by_runs.items():
                    studies += [_figures(runs, *loss(runs)) for runs in trained.slices(k2)]
        for loss, by_runs in zip(case.losses, figures, strict=True):
            _print_table(f"{name}, {loss.__name__.strip('_')}", by_runs)


@mock.patch("genbound_jax.estimation.estimate.assess", lambda *_, **__: Uncertainty())
def leakage_intervals() -> None:
    """How often the intervals of the leakage hold its mean over 100 data sets, from 4 and from 16 runs."""
    for name, fit, loss in (
        ("classifier", _fit_classes, _cross_entropy),
        ("pair learner", _fit_pairs, _pairs),
    ):
        # The pair learner's seeds from 200 to 259 were looked at while the intervals were tuned.
        data_sets = [_train(fit, seed, 16) for seed in range(300, 400)]
        for k2 in (4, 16):
            studies = [next(trained.slices(k2)) for trained in data_sets]
            found = [gb.estimate(runs.design, loss(runs)[0], grid=2).leakage for runs in studies]
            for figure in BY_CHANCE:
                mean = np.mean([getattr(each, figure) for each in found])
                low, high = np.transpose([getattr(each, f"{figure}_interval") for each in found])
                print(
                    f"  {name}, {k2} runs, {figure}: {np.mean((low <= mean) & (mean <= high)):.0%}",
                    flush=True,
                )
