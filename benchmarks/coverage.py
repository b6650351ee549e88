"""How often the 95% intervals cover the truth about new data, how wide they are, and how `gb.compare` fares.

Each *case* is a learner, an n and a design, with or without groups. Each of its repeats draws a new data set.
Further cases try every bound at 8, 16 and 40 masks, and set the test risk's interval beside those of
cross-validation.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from jaxtyping import Float
from scipy import stats

import genbound_jax as gb
from benchmarks.new_learners import FEW_CHOICES, IN_WIDE_RANGES, NEW_LEARNERS
from benchmarks.simulation import POOL, DataSet, Learner, truth, tuple_values
from benchmarks.truth import BOUNDS
from benchmarks.tuning_learners import TUNING_LEARNERS
from genbound_jax.counting.tuples import at_most
from genbound_jax.design import prefix
from genbound_jax.exports.text import print_table
from genbound_jax.report.quoting import quoted

FOLDS, ROUNDS = 10, 4
# One repeat in so many also trains a second learner of equal risk.
_COMPARED_EVERY = 3
# All learners get so many repeats before any gets more, so that a cache is of use before the end.
_BATCH = 6
_METHODS = {"test_risk": "ours", "corrected": "Nadeau and Bengio", "naive": "naive"}


class Cases(NamedTuple):
    """Every combination of these is a case of each learner.

    Attributes:
        shares: n, as a share of the data set.
        designs: k1 and k2 of each design.
        grouped: whether samples come in groups.
        bounds: "all" tries every bound, and "core" tries three and compares learners of equal risk.
        tuples: the most tuples that a report counts.
    """

    shares: tuple[float, ...] = (0.1, 0.5, 0.9)
    designs: tuple[tuple[int, int], ...] = ((1, 4), (1, 16), (5, 8))
    grouped: tuple[bool, ...] = (False, True)
    bounds: str = "core"
    tuples: int = 2048


# As many trainings as cross-validation takes here, of the same size.
BESIDE_CROSS_VALIDATION = Cases(shares=(0.9,), designs=((5, 8),), grouped=(False,))
# The default study, and a fifth of its runs.
AT_THE_DEFAULTS = Cases(shares=(0.9,), designs=((5, 8), (5, 40)), grouped=(False,))
EVERY_BOUND = Cases(
    shares=(0.5,), designs=((1, 8), (1, 16), (1, 40)), grouped=(False,), bounds="all", tuples=512
)


class Outcome(NamedTuple):
    """One interval of one repeat. `p_value` is that against a learner of equal risk, if there was one."""

    learner: str
    share: float
    design: str
    grouped: bool
    figure: str
    truth: float
    estimate: float
    low: float
    high: float
    is_limit: bool = False
    p_value: float | None = None

    @property
    def kind(self) -> str:
        """The figure, with the bounds taken together."""
        if self.figure in ("gap", *_METHODS):
            return self.figure
        return "limits" if self.is_limit else "plug-ins"


def _figures(report: gb.Report, true: dict[str, dict[str, float]], cases: Cases) -> dict[str, tuple]:
    """By name: the truth, the estimate, both ends of its interval, and whether it is a limit."""
    assert report.test_risk_interval and report.gap_interval
    found: dict[str, tuple] = {
        "test_risk": (true["2"]["test_risk"], report.test_risk, *report.test_risk_interval, False),
        "gap": (true["2"]["gap"], report.gap, *report.gap_interval, False),
    }
    for name in BOUNDS if cases.bounds == "core" else report.bounds:
        bound = report.bounds[name]
        of_grid = true[str(bound.grid or 2)]
        if name in of_grid:  # By chance, `interpolating` can seem to apply.
            low, high = bound.interval or (np.nan, np.nan)
            found[name] = (of_grid[name], quoted(bound), low, high, bound.limit is not None)
    return found


def _cross_validation(data: DataSet, rng: np.random.Generator) -> dict[str, tuple]:
    """Four rounds of ten folds, with the naive t-interval of a round and with Nadeau and Bengio's."""
    learner, view, size = data.learner, data.view(), POOL // FOLDS
    tuples, risks = at_most(rng, size, learner.m, 4096), []
    for order, fold in itertools.product([rng.permutation(POOL) for _ in range(ROUNDS)], range(FOLDS)):
        held_out, trained = np.split(np.roll(order, fold * size), [size])
        outputs = learner.rule(rng, view[trained][None], data.labels[trained][None], view[held_out])
        losses, valid = tuple_values(learner, outputs, data.labels[held_out][None], tuples)
        if valid.any():  # A fold of one class has no AUC.
            risks.append(losses.sum() / valid.sum())
    mean, variance = float(np.mean(risks)), float(np.var(risks, ddof=1))
    margins = {
        "naive": stats.t.ppf(0.975, FOLDS - 1) * np.sqrt(variance / FOLDS),
        "corrected": stats.t.ppf(0.975, len(risks) - 1)
        * np.sqrt(variance * (1 / len(risks) + 1 / (FOLDS - 1))),
    }
    return {name: (mean, mean - margin, mean + margin, False) for name, margin in margins.items()}


def _reports(data: DataSet, design: gb.Design, cases: Cases) -> list[gb.Report]:
    """A learner's reports. The smaller designs are the first runs of the largest."""
    outputs = data.outputs(data.view(), design)
    return [
        data.report(prefix(design, k1, k2), outputs[:k1, :k2], cases.bounds, cases.tuples)
        for k1, k2 in cases.designs
    ]


def outcomes_of(
    name: str, learner: Learner, repeats: range, cases: Cases, folder: Path | None
) -> Iterable[Outcome]:
    """The outcomes of all of one learner's cases."""
    for share, grouped in itertools.product(cases.shares, cases.grouped):
        n = round(share * POOL)
        path = folder and folder / f"{name} {n} {grouped} {learner.grid} truth.json"
        true = _kept(path, lambda: truth(learner, n, grouped=grouped))  # noqa: B023
        for repeat in repeats:
            rng = np.random.default_rng([1, n, grouped, repeat])
            data = DataSet(learner, rng, grouped=grouped)
            design = data.design(n, *np.max(cases.designs, 0).tolist())
            reports = _reports(data, design, cases)
            has_rival = cases.bounds == "core" and repeat % _COMPARED_EVERY == 0
            rivals = _reports(data, design, cases) if has_rival else []
            for report, rival in itertools.zip_longest(reports, rivals):
                case = name, share, f"{report.k1} x {report.k2}", grouped
                tests = gb.compare(report, rival) if rival else {}
                for figure, found in _figures(report, true, cases).items():
                    p_value = tests[figure].p_value if figure in tests else None
                    yield Outcome(*case, figure, *found, p_value)  # type: ignore[call-arg]
            if cases == BESIDE_CROSS_VALIDATION:
                for method, found in _cross_validation(data, rng).items():
                    yield Outcome(*case, method, true["2"]["test_risk"], *found)


def _kept(path: Path | None, compute: Callable[[], object]) -> dict:
    """The value in the file, which is computed first if it is not there."""
    if path and path.exists():
        return json.loads(path.read_text())
    text = json.dumps(compute())
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(text)


def _split(outcomes: Iterable[Outcome], key: Callable[[Outcome], object]) -> dict[object, list[Outcome]]:
    parts: dict[object, list[Outcome]] = {}
    for outcome in outcomes:
        parts.setdefault(key(outcome), []).append(outcome)
    return parts


def _by_case(outcomes: list[Outcome]) -> Float[np.ndarray, "cases 3"]:
    """The coverage, the width as a multiple of the narrowest that would cover, and the half-width itself.

    The narrowest is the estimate plus or minus 1.96 times its root mean square error.
    """
    found = []
    for case in _split(outcomes, lambda outcome: outcome[:5]).values():
        true, estimate, low, high = np.array([outcome[5:9] for outcome in case]).T
        half = (high - low).mean() / 2
        narrowest = 1.96 * np.sqrt(np.mean((estimate - true) ** 2))
        found.append([((low <= true) & (true <= high)).mean(), half / narrowest, half])
    return np.array(found)


def _cell(outcomes: list[Outcome]) -> str:
    if not outcomes:
        return ""
    coverage, width, _ = _by_case(outcomes).mean(0)
    return f"{coverage:.1%} ({width:.2f})"


def _false_alarms(outcomes: list[Outcome]) -> str:
    p_values = np.array([outcome.p_value for outcome in outcomes if outcome.p_value is not None])
    return f"{(p_values < 0.05).mean():.1%} of {len(p_values)}" if len(p_values) else ""


def show(outcomes: list[Outcome]) -> None:
    """Prints the coverage, and in brackets the width as a multiple of the narrowest that would cover."""
    kinds = ("test_risk", "gap", "limits", "plug-ins")
    ours = [outcome for outcome in outcomes if outcome.kind in kinds]
    parts = _split(ours, lambda each: each.learner) | _split(
        ours, lambda each: f"n = {each.share}, {each.design}"
    )
    parts |= _split(ours, lambda each: "groups" if each.grouped else "no groups") | {"all": ours}
    rows = []
    for label, part in parts.items():
        of_kinds = [[outcome for outcome in part if outcome.kind == kind] for kind in kinds]
        rows.append([str(label), *map(_cell, of_kinds), *map(_false_alarms, of_kinds[:3])])
    print_table(["", *kinds, *(f"false alarms: {kind}" for kind in kinds[:3])], rows)
    print("Targets: 93% on average and 90% for each learner, a width of 1.6, and 6% of false alarms.")
    for kind in kinds:
        if of_kind := [outcome for outcome in ours if outcome.kind == kind]:
            coverages = _by_case(of_kind)[:, 0]
            print(f"{kind}: {(coverages < 0.9).sum()} of {len(coverages)} cases cover under 90%,", end=" ")
            print(f"and the worst covers {coverages.min():.0%}.")


def show_beside_cross_validation(outcomes: list[Outcome]) -> None:
    """Prints the coverage of each interval of the test risk, and in brackets its half-width."""
    beside = [outcome for outcome in outcomes if outcome.figure in _METHODS]
    rows = []
    for label, part in (_split(beside, lambda each: each.learner) | {"all": beside}).items():
        by_method = [_by_case(each).mean(0) for each in _split(part, lambda each: each.figure).values()]
        rows.append([str(label), *(f"{coverage:.1%} ({half:.4f})" for coverage, _, half in by_method)])
    methods = [_METHODS[str(figure)] for figure in _split(beside, lambda each: each.figure)]
    print_table(["test risk from 40 trainings (half-width)", *methods], rows)


def show_every_bound(outcomes: list[Outcome]) -> None:
    """Prints the least coverage that any bound has in each case, and each bound's figures over all cases."""
    of_bounds = [outcome for outcome in outcomes if outcome.kind in ("limits", "plug-ins")]
    designs = list(map(str, _split(of_bounds, lambda each: each.design)))
    rows = []
    for learner, part in _split(of_bounds, lambda each: each.learner).items():
        by_design = [_by_case(each)[:, 0] for each in _split(part, lambda each: each.design).values()]
        rows.append([str(learner), *(f"{each.mean():.1%} ({each.min():.0%})" for each in by_design)])
    print_table(["mean over bounds (the least)", *designs], rows)

    rows = []
    for bound, part in _split(of_bounds, lambda each: each.figure).items():
        cells = map(_cell, _split(part, lambda each: each.design).values())
        rows.append([str(bound), *cells, f"{_by_case(part)[:, 0].min():.0%}"])
    print_table(["mean over learners (width)", *designs, "the least"], rows)

    rows = []
    at_most_masks = [outcome for outcome in of_bounds if outcome.design == designs[-1]]
    for learner, part in _split(at_most_masks, lambda each: each.learner).items():
        means = [np.mean([each[5:7] for each in part if each.figure == bound], 0) for bound in BOUNDS]
        rows.append([str(learner), *(f"{limit:.4f} ({true:.4f})" for true, limit in means)])
    print_table([f"mean limit at {designs[-1]} (the truth)", *BOUNDS], rows)
    coverages = _by_case(of_bounds)[:, 0]
    print(f"{(coverages < 0.9).sum()} of {len(coverages)} cases cover under the target of 90%.")


def show_defaults(outcomes: list[Outcome]) -> None:
    """Prints the coverage and the width for each learner, with 5 x 40 runs and then with 5 x 8."""
    kinds = ("test_risk", "gap", "limits", "plug-ins")
    for design, of_design in reversed(_split(outcomes, lambda each: each.design).items()):
        rows = []
        for learner, part in (_split(of_design, lambda each: each.learner) | {"all": of_design}).items():
            by_kind = _split(part, lambda each: each.kind)
            rows.append([str(learner), *(_cell(by_kind.get(kind, [])) for kind in kinds)])
        rows.append(["false alarms", *(_false_alarms(by_kind.get(kind, [])) for kind in kinds)])
        print_table([f"n = 0.9, {design}", *kinds], rows)


def _run(learners: dict[str, Learner], repeats: int, cases: Cases, cache: Path | None) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for start, (name, learner) in itertools.product(range(0, repeats, _BATCH), learners.items()):
        batch = range(start, min(start + _BATCH, repeats))
        path = cache and cache / f"{name} {batch} {tuple(cases)}.json"
        kept = _kept(path, lambda: list(outcomes_of(name, learner, batch, cases, cache)))  # noqa: B023
        outcomes += map(Outcome._make, kept)
    return outcomes


def main(
    repeats: int = 24,
    bound_repeats: int = 96,
    default_repeats: int = 96,
    peer_repeats: int = 96,
    tuning: bool = False,
    cache: Path | None = None,
) -> None:
    """Runs every case. With the defaults that takes about half an hour of one core.

    Args:
        repeats: the number of data sets for each case.
        bound_repeats: the number of data sets for each learner whose every bound is tried.
        default_repeats: the number of data sets for each learner at the default n and design.
        peer_repeats: the number of data sets for each learner beside cross-validation.
        tuning: use the learners that the rule was chosen on, in place of the new ones.
        cache: a folder in which to keep the truths and the outcomes.
    """
    learners = TUNING_LEARNERS if tuning else NEW_LEARNERS
    if repeats:
        show(_run(learners, repeats, Cases(), cache))
    if bound_repeats:
        with_ranges = learners if tuning else learners | IN_WIDE_RANGES
        show_every_bound(_run(with_ranges, bound_repeats, EVERY_BOUND, cache))
    if default_repeats:
        with_choices = learners if tuning else learners | FEW_CHOICES
        show_defaults(_run(with_choices, default_repeats, AT_THE_DEFAULTS, cache))
    if peer_repeats:
        show_beside_cross_validation(_run(learners, peer_repeats, BESIDE_CROSS_VALIDATION, cache))


if __name__ == "__main__":
    tyro.cli(main)
