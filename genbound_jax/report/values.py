"""The immutable result of an estimate, as text and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from genbound_jax.report.leakage import Leakage
from genbound_jax.report.notes import Note, recognised_note
from genbound_jax.report.pairing import Pairing
from genbound_jax.report.per_sample import Samples
from genbound_jax.report.tabular import PrintedAsTable, TextTable, interval_cell, number_cell
from genbound_jax.support.records import Record, plain

# The format of design and run folders, and that of reports and the results files that hold them.
FORMAT, REPORT_FORMAT = 1, 4
# The value of a hyper-parameter, as JSON holds it.
Setting = bool | int | float | str
_ON_ESTIMATES = "estimate: for a bound, its limit at unlimited masks. This is the value to quote."
_ON_PLUG_INS = "plug-in: the bound on the counts of these masks, with no correction for their small number."


def check_format(stored: object, what: object, newest: int = FORMAT) -> None:
    """Refuses a stored format that this release cannot read."""
    if stored not in range(1, newest + 1):
        known = "format 1" if newest == 1 else f"formats 1 to {newest}"
        raise ValueError(
            f"{what} has format {stored}, but this release reads {known}. "
            "If it came from a later genbound-jax, upgrade."
        )


def as_params(params: Mapping[str, object] | None) -> dict[str, Setting]:
    """Hyper-parameters as a report keeps them: finite numbers and booleans as such, all else as its text.

    >>> as_params({"rate": np.float32(0.1), "layers": (64, 64), "depth": None})
    {'rate': 0.1, 'layers': '(64, 64)', 'depth': 'None'}
    """
    if not isinstance(params or {}, Mapping):
        raise ValueError(f"params must be a dict such as {{'width': 512}}, but is {params!r:.60}.")
    return {str(name): _as_setting(value) for name, value in (params or {}).items()}


def _as_setting(value: object) -> Setting:
    if getattr(value, "shape", None) == ():
        scalar = np.asarray(value)[()]
        # Through text, a float32 0.1 stays 0.1.
        value = float(str(scalar)) if isinstance(scalar, np.floating) else np.asarray(value).item()
    if isinstance(value, int | str) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return getattr(value, "__name__", str(value))


def _stored_notes(stored: Mapping[str, Any]) -> list[Note]:
    texts, kinds = stored.get("notes", []), stored.get("note_kinds")
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"its notes are {texts!r:.60}")
    if kinds is None or len(kinds) != len(texts):
        return [recognised_note(text) for text in texts]
    return [Note(text, str(kind)) for text, kind in zip(texts, kinds, strict=True)]


def _thresholds_by_name(loss: str) -> int:
    """Reports that were stored without `thresholds` have only the name of their loss to tell by."""
    return sum(word in ("pair", "triplet", "npair", "quadruplet", "clip") for word in loss.split())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bound(Record):
    """One bound. All but `risk` are on the scale of the gap.

    Attributes:
        gap: the plug-in bound on test risk less training risk.
        risk: the bound on the test risk, at most the largest loss.
        limit: an estimate of the value that the bound would have with unlimited masks. It is no bound.
        floor: what the bound reads when the masks are shuffled.
        interval: a 95% interval for the value that the bound would have with unlimited runs.
        sampling_error: the standard error from sampling tuples.
        vacuous: the bound allows the largest loss, and so says nothing.
        grid: the number of levels that its losses were counted on, if they are not 0/1.
        withheld: the measured gap refuted the value that was computed, and a note says why. `gap` and `risk`
            then allow the largest loss.
    """

    gap: float
    risk: float
    limit: float | None = None
    floor: float | None = None
    interval: tuple[float, float] | None = None
    sampling_error: float | None = None
    vacuous: bool = False
    grid: int | None = None
    withheld: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByMasks(Record):
    """The plug-in value of each bound at each number of masks in `k2`, which rises to the report's."""

    k2: tuple[int, ...]
    bounds: Mapping[str, tuple[float, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class RowShares:
    """Each row's share of I_difference (within supersamples) and of the gap. Shares add up to the totals.

    A tuple counts towards its first row, whose mask bit it reveals.

    Attributes:
        information: shape (k1, row_count), in nats.
        gap: shape (k1, row_count), in the units of the loss.
    """

    information: Float[np.ndarray, "k1 rows"]
    gap: Float[np.ndarray, "k1 rows"]

    def __post_init__(self) -> None:
        for name in ("information", "gap"):
            values = np.array(getattr(self, name), float)
            values.flags.writeable = False
            object.__setattr__(self, name, values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowShares) and plain(self) == plain(other)

    def most_memorised(self, count: int = 10) -> list[tuple[int, int]]:
        """The (supersample, row) of the largest shares of information, largest first.

        Args:
            count: how many rows to return.
        """
        order = np.argsort(-self.information, axis=None, kind="stable")[:count]
        return [divmod(int(index), self.information.shape[1]) for index in order]


# The fields of a report that are records of their own.
_PARTS = {"rows": RowShares, "samples": Samples, "by_masks": ByMasks, "pairing": Pairing, "leakage": Leakage}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report(Record, PrintedAsTable):
    """The risks, informations and bounds of one learner, for one loss and one size of training set.

    Risks, gaps and bounds are in the units of the loss, and informations in nats. A field that does not
    apply, or that the runs cannot give, is None.

    Attributes:
        n: the size of a training set, in groups if there are any. Without pairs, the number of samples.
        m: the number of samples in a loss. A mixture has the largest of its parts.
        k1: the number of supersamples.
        k2: the number of runs on each supersample.
        tuples: the number of tuples that were counted.
        train_risk: the mean training loss.
        test_risk: the mean held-out loss.
        gap: the test risk less the training risk.
        information: the mean information about the mask bit of a tuple's `difference` of losses, of the
            `pair` of them, and of `minus` and `plus` alone.
        bounds: each `Bound` on the gap, by name.
        name: the learner's name.
        params: its hyper-parameters.
        measure: the name that a study gave to this loss, among its `measures`.
        data_digest: a digest of the data, which tells reports of different data apart.
        loss: the name of the loss.
        loss_range: its least and largest value.
        thresholds: how many thresholds each run fitted for the loss.
        clipped: the share of the losses that were moved into the range.
        valid_share: the share of the tuples that are valid, for a risk over valid tuples.
        constant_risk: the risk of one output for all samples, such as the commonest class.
        keep_ratio: for runs without pairs, the share of the samples that a run trained on.
        sampled: whether the tuples are a random sample of all.
        pool: what the count tables were added over.
        estimator: "plugin" or "reference".
        grid: for losses that are not 0/1, the number of levels behind `information`, `rows` and the
            fast-rate bound. Each bound has a `grid` of its own too.
        row_count: the number of rows of a supersample, whose masks vary. It is less than n if the design has
            a base, which every run trains on. It is n unless it is given.
        outputs: how the outputs were read, such as "logits of 3 classes".
        test_risk_interval: a 95% confidence interval for the test risk.
        gap_interval: a 95% confidence interval for the gap.
        gap_sampling_error: the gap's standard error from sampling tuples.
        information_estimates: `information` by estimators with less bias, which give no bounds.
        overlap: the mean share of samples, or of groups, that two supersamples have in common.
        pool_size: the number of samples that the design drew from, if it says so.
        unexamined: how many of those have no entry in `samples`.
        included: how many samples `include` put into every supersample.
        per_group: for a design of groups, how many samples each group gave to a training set.
        by_masks: the bounds at smaller numbers of masks.
        pairing: what `compare` needs.
        diverged_runs: the number of runs with an output that is not finite.
        epoch: the epoch of the outputs.
        sgld: the mean and standard error of each form of the information that SGLD tracked.
        notes: what to know before quoting the report. Each is a text with a `kind` and a `severity`.
        rows: each row's share of the information and of the gap.
        samples: each sample's losses and memorisation, and whether that is more than chance.
        leakage: how well the losses tell training samples from held-out ones. At least so much leaks.

    >>> import genbound_jax as gb
    >>> report = gb.estimate(np.array([[0], [1]]), gb.stored_losses(np.array([[[0, 1]], [[1, 0]]])))
    >>> report.gap, Report.from_dict(report.to_dict()) == report
    (1.0, True)
    """

    n: int
    m: int
    k1: int
    k2: int
    tuples: int
    train_risk: float
    test_risk: float
    gap: float
    information: Mapping[str, float]
    bounds: Mapping[str, Bound]
    name: str | None = None
    params: Mapping[str, Setting] = dataclasses.field(default_factory=dict)
    measure: str | None = None
    data_digest: str | None = None
    loss: str = "stored"
    loss_range: tuple[float, float] = (0.0, 1.0)
    thresholds: int = 0
    clipped: float | None = None
    valid_share: float | None = None
    constant_risk: float | None = None
    keep_ratio: float | None = None
    sampled: bool = False
    pool: str = "none"
    estimator: str = "plugin"
    grid: int | None = None
    row_count: int = 0
    outputs: str | None = None
    test_risk_interval: tuple[float, float] | None = None
    gap_interval: tuple[float, float] | None = None
    gap_sampling_error: float | None = None
    information_estimates: Mapping[str, Mapping[str, float]] | None = None
    overlap: float | None = None
    pool_size: int | None = None
    unexamined: int | None = None
    included: int = 0
    per_group: int | None = None
    by_masks: ByMasks | None = None
    pairing: Pairing | None = None
    diverged_runs: int = 0
    epoch: int | None = None
    sgld: Mapping[str, Any] | None = None
    notes: tuple[Note, ...] = ()
    rows: RowShares | None = None
    samples: Samples | None = None
    leakage: Leakage | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        notes = (note if isinstance(note, Note) else recognised_note(note) for note in self.notes)
        object.__setattr__(self, "notes", tuple(notes))
        if not self.row_count:
            object.__setattr__(self, "row_count", self.n)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, ready for `json.dump`."""
        notes = {
            "notes": [str(note) for note in self.notes],
            "note_kinds": [note.kind for note in self.notes],
            "note_severities": [note.severity for note in self.notes],
        }
        return {"format": REPORT_FORMAT} | plain(self) | notes

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Report:
        """Undoes `to_dict`, of this release or any earlier one.

        Args:
            stored: a report as plain values, such as `json.load` gives.
        """
        try:
            check_format(stored["format"], "The report", REPORT_FORMAT)
            names = [field.name for field in dataclasses.fields(cls)]
            values = {name: stored[name] for name in names if name in stored}
            values["bounds"] = {name: Bound(**bound) for name, bound in stored["bounds"].items()}
            values |= {name: part(**stored[name]) for name, part in _PARTS.items() if name in stored}
            values["notes"] = _stored_notes(stored)
            values.setdefault("thresholds", _thresholds_by_name(stored.get("loss", "")))
            report = cls(**values)
            report.check_types()
            report._check_shapes()
            return report
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"This is not a genbound report ({error}). Estimate it again.") from error

    def _check_shapes(self) -> None:
        if self.rows and {self.rows.information.shape, self.rows.gap.shape} != {(self.k1, self.row_count)}:
            raise TypeError("its rows do not have the shape (k1, row_count)")
        if self.by_masks and set(map(len, self.by_masks.bounds.values())) != {len(self.by_masks.k2)}:
            raise TypeError("its by_masks do not have one value for each k2")

    def _table(self) -> TextTable:
        return findings_table(self).with_notes(self.notes)

    def table(self) -> str:
        """The figures as printed, with the serious notes and no others."""
        return _figures_table(self).with_notes([note for note in self.notes if note.is_serious]).text()

    @property
    def has_base(self) -> bool:
        """Whether some samples trained in every run of a supersample, so that only the others were masked."""
        return self.row_count < self.n

    @property
    def learner(self) -> str:
        """The name with the hyper-parameters, such as "wide (width=512)". It is empty without both."""
        settings = ", ".join(f"{name}={value}" for name, value in self.params.items())
        return f"{self.name} ({settings})" if self.name and settings else self.name or settings


def _title(report: Report) -> str:
    learner = f"{report.learner}: " if report.learner else ""
    epoch = "" if report.epoch is None else f", epoch {report.epoch}"
    if report.keep_ratio is not None:
        sizes = f"{report.n:,} samples{epoch}: {report.k2} runs that each kept {report.keep_ratio:.0%}"
    else:
        tuples = "sampled tuples" if report.sampled else "tuples"
        groups = "" if report.per_group is None else f" groups of {report.per_group}"
        rows = f" ({report.row_count} rows masked)" if report.has_base else ""
        runs = f"{report.k1} x {report.k2} runs"
        sizes = f"m = {report.m}, n = {report.n}{groups}{rows}{epoch}: {runs}, {report.tuples:,} {tuples}"
    valid = "" if report.valid_share is None else f", {100 * report.valid_share:.3g}% valid"
    risks = f"training risk {report.train_risk:.4f}, test risk {report.test_risk:.4f}"
    return f"{learner}{report.loss} loss, {sizes}{valid}\n{risks}"


def _figures_table(report: Report) -> TextTable:
    """The report's figures as they are printed, without its notes."""
    rows = [["", "estimate", "95% interval", "plug-in", ""]]
    if report.test_risk_interval:
        rows.append(["test risk", number_cell(report.test_risk), interval_cell(report.test_risk_interval)])
    rows.append(["measured gap", number_cell(report.gap), interval_cell(report.gap_interval)])
    for name, bound in report.bounds.items():
        if bound.withheld:
            rows.append([name, "", "", "", "withheld"])
        else:
            figures = [number_cell(bound.limit), interval_cell(bound.interval), number_cell(bound.gap)]
            rows.append([name, *figures, "vacuous" if bound.vacuous else ""])
    has_limits = any(bound.limit is not None for bound in report.bounds.values())
    legend = [_ON_ESTIMATES, _ON_PLUG_INS] if has_limits else [_ON_PLUG_INS]
    return TextTable(_title(report), rows, legend)


def sample_verdict(report: Report) -> str:
    """How much the most memorised samples stand out, and how many samples were never examined."""
    if report.samples is None:
        return ""
    found = report.samples.summary()
    if report.unexamined is None or report.pool_size is None:
        return found
    if report.unexamined == 0:
        return f"{found} Every sample of the pool was examined."
    return f"{found} {report.unexamined:,} of the pool's {report.pool_size:,} samples were never examined."


def findings_table(report: Report) -> TextTable:
    """The figures, and below them how the outputs were read, what was memorised and what leaks."""
    table = _figures_table(report)
    outputs = f"The outputs were read as {report.outputs}." if report.outputs else ""
    leakage = report.leakage.summary() if report.leakage else ""
    findings = filter(None, [outputs, sample_verdict(report), leakage])
    return table._replace(legend=[*table.legend, *findings])
