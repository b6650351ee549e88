"""The words that go with the table: its caption, and a paragraph for a paper's methods. All is plain text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from genbound_jax.exports.differences import CORRECTION
from genbound_jax.exports.short_table import PLUG_IN_MARK, VACUOUS_MARK, WITHHELD, ShortTable
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.titles import bound_title, listed, loss_title, range_text, shown

CITATION = """@inproceedings{dong2024beyond,
  title     = {Towards Generalization beyond Pointwise Learning: A Unified Information-theoretic Perspective},
  author    = {Dong, Yuxin and Gong, Tieliang and Chen, Hong and He, Zhongjiang and Li, Mengxiang
               and Song, Shuangyong and Li, Chen},
  booktitle = {Proceedings of the 41st International Conference on Machine Learning},
  series    = {PMLR},
  volume    = {235},
  year      = {2024}
}"""
_INTERVALS = (
    "Confidence intervals are at 95%. They come from the spread of each figure over the pairs of samples and "
    "over runs, with allowances for the overlap of supersamples and for the effect of each sample on the "
    "others through training. That of the held-out risk is a Wilson score interval."
)
_TESTS = (
    "Learners shared their samples and masks, and were compared in held-out risk and in gap by t-tests on "
    f"their differences row by row, with {CORRECTION}."
)


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _alternatives(numbers: Iterable[int]) -> str:
    return " or ".join(f"{number:,}" for number in sorted(set(numbers)))


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _clipping(reports: Sequence[Report]) -> str:
    least, most = (pick(report.clipped or 0.0 for report in reports) for pick in (min, max))
    if not most:
        return ""
    share = f"{100 * most:.3g}%" if least == most else f"up to {100 * most:.3g}%"
    return f"{share} of the losses were clipped to it"


def _grids(reports: Sequence[Report], bounds: Sequence[str]) -> list[int]:
    """The numbers of levels behind the bounds that are shown. Before format 3, a report had one for all."""
    counted = [name for name in bounds if not quoting.is_sgld(name)]
    grids = [
        each.bounds[name].grid or each.grid for each in reports for name in counted if name in each.bounds
    ]
    return list(filter(None, grids))


def _loss_sentence(block: series.MeasureBlock, bounds: Sequence[str]) -> str:
    """What a measure is: its loss, range, clipping, tuples and grid."""
    first, reports = block.reports[0], block.reports
    loss = loss_title(first.loss)
    subject = block.title if loss.lower() in block.title.lower() else f"{block.title} ({loss})"
    facts = [
        f"{subject} has the range {' or '.join(_distinct(map(range_text, reports)))}",
        _clipping(reports),
    ]
    if first.m > 1:
        valid = "" if first.valid_share is None else "valid "
        which = "a random sample of" if any(report.sampled for report in reports) else "all"
        facts.append(f"it is averaged over {which} {valid}tuples of m samples")
    if readings := _distinct(filter(None, (report.outputs for report in reports))):
        facts.append(f"outputs were read as {' or as '.join(readings)}")
    if grids := _grids(reports, bounds):
        facts.append(f"bounds count it on {_alternatives(grids)} levels")
    return "; ".join(filter(None, facts)) + "."


def _runs_of(report: Report) -> str:
    if report.keep_ratio is not None:
        return f"{report.k2:,} runs that each trained on about {report.keep_ratio:.0%} of the samples"
    supersamples = "1 supersample" if report.k1 == 1 else f"{report.k1:,} supersamples"
    return f"{report.k1 * report.k2:,} runs ({supersamples} \N{MULTIPLICATION SIGN} {report.k2:,} masks)"


def _runs(reports: Sequence[Report]) -> str:
    epochs = [report.epoch for report in reports if report.epoch is not None]
    after = f", after epoch {_alternatives(epochs)}" if epochs else ""
    return " or ".join(_distinct(map(_runs_of, reports))) + after


def _meaning_of_n(reports: Sequence[Report]) -> str:
    if sizes := [report.per_group for report in reports if report.per_group]:
        return (
            f"n counts training groups, each of which gave {_alternatives(sizes)} rows; held-out risks are "
            "those of new groups"
        )
    if all(report.keep_ratio is not None for report in reports):
        return "n is the number of samples"
    return "n is the size of the training set"


def _base_sentence(reports: Sequence[Report]) -> str:
    sizes = sorted({(report.n, report.row_count) for report in reports if report.has_base})
    if not sizes:
        return ""
    unit = "groups" if any(report.per_group for report in reports) else "samples"
    cases = listed([f"r = {rows:,} at n = {n:,}" for n, rows in sizes])
    return (
        f"Masks choose only r of the training {unit} ({cases}). The others are a base that trains in every "
        "run of its supersample. Risks and bounds are measured on the r pairs."
    )


def _scope_sentence(reports: Sequence[Report]) -> str:
    """Reports from before the test risk had an interval had another rule for the others."""
    with_intervals = [report for report in reports if report.gap_interval]
    if not with_intervals:
        return ""
    if all(report.test_risk_interval for report in with_intervals):
        return "Intervals and tests are for new data from the same distribution."
    return "95% intervals and tests from an earlier release may hold only for the samples that were drawn."


def _in_a_sentence(name: str) -> str:
    """A bound's title in lower case. A name that the user gave stays as it is."""
    title = bound_title(name)
    return title if title == name else title[:1].lower() + title[1:]


def _bound_sentences(table: ShortTable) -> list[str]:
    reports = table.reports()
    counted = [name for name in table.bounds if not quoting.is_sgld(name)]
    limits = [name for name in counted if quoting.has_limits(reports, name)]
    plug_ins = [name for name in counted if name not in limits]
    meanings = [
        (limits, "the limit at unlimited masks, which is an estimate and not itself a bound"),
        (plug_ins, "the plug-in value from these runs"),
    ]
    sentences = []
    for names, meaning in meanings:
        titles = list(map(_in_a_sentence, names))
        if titles:
            noun = "bound" if len(titles) == 1 else "bounds"
            sentences.append(f"For the {listed(titles)} {noun} on the gap we give {meaning}.")
    return sentences


def _sgld_sentences(reports: Sequence[Report]) -> list[str]:
    sections = [report.sgld for report in reports if report.sgld and quoting.tracked_information(report)]
    if not sections:
        return []
    sentences = [
        "SGLD's information is an upper bound on the mutual information between its weights and the training "
        "set, averaged over runs. Its bounds on the gap follow from that."
    ]
    if fitted := max(section.get("fitted_information", 0) for section in sections):
        sentences.append(f"They add up to {fitted:.4g} nats for numbers that were fitted outside SGLD.")
    if any(section.get("is_estimate") for section in sections):
        sentences.append("Where only some steps were tracked, these figures are estimates and not bounds.")
    return sentences


def _mark_sentences(table: ShortTable) -> list[str]:
    entries = [entry for part in table.parts for line in part.lines() for entry in line.entries]
    meanings = {PLUG_IN_MARK: "A plug-in value, for want of a limit.", VACUOUS_MARK: "Vacuous."}
    marks = "".join(entry.marks for entry in entries)
    sentences = [f"{mark}{meaning}" for mark, meaning in meanings.items() if mark in marks]
    if any(entry.text == WITHHELD for entry in entries):
        sentences.append("A bound is withheld where the measured gap refutes it.")
    return sentences


def _baseline_sentence(table: ShortTable) -> str:
    if table.baseline is None:
        return ""
    return (
        f"Each difference is a learner less the baseline, {table.baseline or 'unnamed'}. Its p-value is from "
        f"a paired test, with {CORRECTION}."
    )


def _shared_sentences(table: ShortTable) -> list[str]:
    """What both the caption and the methods paragraph say of the figures."""
    reports = table.reports()
    losses = [_loss_sentence(block, table.bounds) for block in table.blocks]
    bounds = [*_bound_sentences(table), *_sgld_sentences(reports)]
    return [_base_sentence(reports), *losses, *bounds, _scope_sentence(reports)]


def caption(table: ShortTable) -> str:
    """All that a reader needs to follow the table without the rest of the paper."""
    reports = table.reports()
    names = _distinct(shown(report.name) for report in reports)
    whose = f" of {names[0]}" if len(names) == 1 and names[0] else ""
    has_intervals = any(report.gap_interval for report in reports)
    interval = ", with 95% confidence intervals in brackets" if has_intervals else ""
    return _joined(
        f"Training and held-out (test) risk{whose}, and their gap{interval}.",
        f"Each line averages {_runs(reports)}; {_meaning_of_n(reports)}.",
        *_shared_sentences(table),
        _baseline_sentence(table),
        *_mark_sentences(table),
        *(note.marked() for note in table.notes),
    )


def _design_sentences(reports: Sequence[Report]) -> list[str]:
    sizes = listed([f"{n:,}" for n in sorted({report.n for report in reports})])
    if all(report.keep_ratio is not None for report in reports):
        return [f"We compared the losses of {sizes} samples trained on and held out, over {_runs(reports)}."]
    unit = "groups" if any(report.per_group for report in reports) else "samples"
    pools = [report.pool_size for report in reports if report.pool_size]
    source = f", drawn from a pool of {_alternatives(pools)}" if pools and unit == "samples" else ""
    pairs = "a set of pairs" if any(report.has_base for report in reports) else "n pairs"
    return [
        f"A supersample is {pairs} of {unit}{source}. A random mask trains a model on one of each pair, and "
        "holds out the other.",
        f"For n = {sizes} each learner had {_runs(reports)}; {_meaning_of_n(reports)}.",
    ]


def methods_paragraph(table: ShortTable, versions: Mapping[str, str], *, has_tests: bool) -> str:
    """How the figures were made, for the methods section of a paper."""
    reports = table.reports()
    program = _joined("genbound-jax", versions.get("genbound-jax", ""))
    return _joined(
        "We measured the generalization gap, the held-out risk less the training risk, and the "
        f"information-theoretic bounds on it of Dong et al. (2024), with {program}.",
        *_design_sentences(reports),
        *_shared_sentences(table),
        _INTERVALS if any(report.test_risk_interval for report in reports) else "",
        _TESTS if has_tests else "",
        *(note.caution() for note in table.notes),
    )
