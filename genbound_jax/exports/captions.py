"""The words that go with the table: its caption, and a paragraph for a paper's methods. All is plain text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from genbound_jax.exports.columns import PLUG_IN_MARK, VACUOUS_MARK, WITHHELD
from genbound_jax.exports.differences import CORRECTION
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.quoting import bound_title
from genbound_jax.report.series import listed, loss_title, range_text, shown
from genbound_jax.report.shared_notes import shared_notes

_MARKS = {
    PLUG_IN_MARK: f"{PLUG_IN_MARK}A plug-in value, for want of a limit.",
    VACUOUS_MARK: f"{VACUOUS_MARK}Vacuous.",
    WITHHELD: "A bound is withheld where the measured gap refutes it.",
}
_INTERVALS = (
    "Confidence intervals are at 95%. They come from the spread of each figure over the pairs of samples and "
    "over runs, with allowances for the overlap of supersamples and for the effect of each sample on the "
    "others through training. That of the test risk is a Wilson score interval."
)


def _either(values: Iterable[str | int | None]) -> str:
    """The distinct values that there are, as "5 or 1,000"."""
    texts = [f"{value:,}" if isinstance(value, int) else value for value in values if value]
    return " or ".join(dict.fromkeys(texts))


def _runs(report: Report) -> str:
    if report.keep_ratio is not None:
        return f"{report.k2:,} runs that each trained on about {report.keep_ratio:.0%} of the samples"
    supersamples = "1 supersample" if report.k1 == 1 else f"{report.k1:,} supersamples"
    return f"{report.k1 * report.k2:,} runs ({supersamples} \N{MULTIPLICATION SIGN} {report.k2:,} masks)"


def _on_sizes(reports: Sequence[Report]) -> Iterator[str]:
    per_group = _either(report.per_group for report in reports)
    if per_group:
        meaning = f"counts training groups, each of which gave {per_group} rows; test risks are on new groups"
    elif all(report.keep_ratio is not None for report in reports):
        meaning = "is the number of samples"
    else:
        meaning = "is the size of the training set"
    epochs = _either(report.epoch for report in reports)
    after = f", after epoch {epochs}" if epochs else ""
    yield f"Each result averages {_either(map(_runs, reports))}{after}; n {meaning}."
    if sizes := sorted({(report.n, report.row_count) for report in reports if report.has_base}):
        cases = listed([f"r = {rows:,} at n = {n:,}" for n, rows in sizes])
        yield f"Masks choose only r of the training {'groups' if per_group else 'samples'} ({cases})."
        yield "The others are a base that trains in every run of its supersample."
        yield "Risks and bounds are measured on the r pairs."


def _on_a_measure(title: str, reports: Sequence[Report], counted: Sequence[str]) -> Iterator[str]:
    """The clauses of a sentence on its loss, range, clipping, tuples and grid."""
    first, loss = reports[0], loss_title(reports[0].loss)
    subject = title if loss.lower() in title.lower() else f"{title} ({loss})"
    yield f"{subject} has the range {_either(map(range_text, reports))}"
    clipped = {report.clipped or 0.0 for report in reports}
    if max(clipped):
        most = "up to " if len(clipped) > 1 else ""
        yield f"{most}{100 * max(clipped):.3g}% of the losses were clipped to it"
    if first.m > 1:
        valid = "" if first.valid_share is None else "valid "
        which = "a random sample of" if any(report.sampled for report in reports) else "all"
        yield f"it is averaged over {which} {valid}tuples of m samples"
    if readings := _either(report.outputs for report in reports):
        yield f"outputs were read as {readings}"
    # Before format 3, a report had one grid for all its bounds.
    grids = [
        each.bounds[name].grid or each.grid for each in reports for name in counted if name in each.bounds
    ]
    if any(grids):
        yield f"bounds count it on {_either(grids)} levels"


def _on_bounds(reports: Sequence[Report], counted: Sequence[str]) -> Iterator[str]:
    limit = "the limit at unlimited masks, which is an estimate and not itself a bound"
    for has_limits, meaning in ((True, limit), (False, "the plug-in value from these runs")):
        titles = [bound_title(name) for name in counted if quoting.has_limits(reports, name) == has_limits]
        if titles:
            yield f"For the {listed(titles)} bound{'s' if titles[1:] else ''} on the gap we give {meaning}."
    if sections := [report.sgld for report in reports if report.sgld and quoting.tracked_information(report)]:
        yield "SGLD's information is an upper bound on the mutual information of weights and training set."
        yield "It is averaged over runs, and SGLD's bounds on the gap follow from it."
        if fitted := max(section.get("fitted_information", 0) for section in sections):
            yield f"They add up to {fitted:.4g} nats for numbers that were fitted outside SGLD."
        if any(section.get("is_estimate") for section in sections):
            yield "Where only some steps were tracked, these figures are estimates and not bounds."


def _on_figures(reports: Sequence[Report], bounds: Sequence[str]) -> Iterator[str]:
    """What both the caption and the methods paragraph say."""
    counted = [name for name in bounds if not quoting.is_sgld(name)]
    yield from _on_sizes(reports)
    for title, members in series.into_blocks(reports):
        yield "; ".join(_on_a_measure(title, members, counted)) + "."
    yield from _on_bounds(reports, counted)
    # Reports from before the test risk had an interval had another rule for the others.
    if any(report.gap_interval and not report.test_risk_interval for report in reports):
        yield "95% intervals and tests from an earlier release may hold only for the samples that were drawn."
    elif any(report.gap_interval for report in reports):
        yield "Intervals and tests are for new data from the same distribution."


def caption(reports: Sequence[Report], bounds: Sequence[str], cells: str, baseline: str | None) -> str:
    """All that a reader needs to follow the table of these reports, whose `cells` have this text."""
    whose = f" of {shown(reports[0].name)}" if reports[0].name and not series.varies(reports, "name") else ""
    has_intervals = any(report.gap_interval for report in reports)
    brackets = ", with 95% confidence intervals in brackets" if has_intervals else ""
    sentences = [f"Training and held-out (test) risk{whose}, and their gap{brackets}."]
    sentences += _on_figures(reports, bounds)
    if baseline is not None:
        sentences.append(f"Each difference is a learner less the baseline, {baseline or 'unnamed'}.")
        sentences.append(f"Its p-value is from a paired test, with {CORRECTION}.")
    sentences += [meaning for mark, meaning in _MARKS.items() if mark in cells]
    return " ".join([*sentences, *(note.marked() for note in shared_notes(reports))])


def methods_paragraph(last: Sequence[Report], bounds: Sequence[str], version: str, *, has_tests: bool) -> str:
    """How the figures of the last epochs were made, for the methods section of a paper."""
    program = f"genbound-jax {version}".strip()
    sentences = [
        "We measured the generalization gap, the held-out (test) risk less the training risk, and the "
        f"information-theoretic bounds on it of Dong et al. (2024), with {program}, "
        f"at n = {_either(sorted(report.n for report in last))}."
    ]
    if any(report.keep_ratio is None for report in last):
        unit = "groups" if any(report.per_group for report in last) else "samples"
        pools = _either(report.pool_size for report in last)
        source = f", drawn from a pool of {pools}" if pools and unit == "samples" else ""
        sentences.append(f"A supersample is a set of pairs of {unit}{source}.")
        sentences.append("A random mask trains a model on one of each pair, and holds out the other.")
    sentences += _on_figures(last, bounds)
    if any(report.test_risk_interval for report in last):
        sentences.append(_INTERVALS)
    if has_tests:
        sentences.append("Learners shared their samples and masks.")
        sentences.append(f"They were compared by t-tests on their differences row by row, with {CORRECTION}.")
    return " ".join([*sentences, *(note.caution() for note in shared_notes(last))])
