"""The immutable result of an estimate, as text and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self, get_type_hints

import numpy as np
import typeguard
from jaxtyping import Float

FORMAT = 1
# The value of a hyper-parameter, as JSON holds it.
Setting = bool | int | float | str


def check_format(stored: object, what: object) -> None:
    """Refuses a stored format that this release cannot read."""
    if stored != FORMAT:
        raise ValueError(
            f"{what} has format {stored}, but this release reads format {FORMAT}. "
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


class Note(str):
    """A note's text. Notes of one `kind` differ only in their figures. Files do not keep it."""

    kind: str

    def __new__(cls, text: str, kind: str = "") -> Self:
        note = super().__new__(cls, text)
        note.kind = kind or text
        return note


class _ReadOnly(Mapping[str, Any]):
    """Unlike a mapping proxy, this can be copied and sent to another process."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = {name: _freeze(value) for name, value in items.items()}

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


def _freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _ReadOnly(value)
    return tuple(map(_freeze, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _check_types(record: Bound | Report) -> None:
    """Refuses fields that a damaged or edited file left without their type."""
    every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
    for name, hint in get_type_hints(type(record)).items():
        value = getattr(record, name)
        try:
            typeguard.check_type(value, hint, collection_check_strategy=every_item)
        except typeguard.TypeCheckError as error:
            raise TypeError(f"its {name} is {value!r:.60}") from error


def _thresholds_by_name(loss: str) -> int:
    """Reports that were stored without `thresholds` have only the name of their loss to tell by."""
    return sum(word in ("pair", "triplet", "npair", "quadruplet", "clip") for word in loss.split())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bound:
    """One bound. All but `risk` are on the scale of the gap.

    Attributes:
        gap: the bound on test risk less training risk.
        risk: the bound on the test risk, at most the largest loss.
        floor: what the bound reads when the masks are shuffled.
        interval: a 95% interval for the value that the bound would have with unlimited runs.
        sampling_error: the standard error from sampling tuples.
        vacuous: the bound allows the largest loss, and so says nothing.
    """

    gap: float
    risk: float
    floor: float | None = None
    interval: tuple[float, float] | None = None
    sampling_error: float | None = None
    vacuous: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "interval", _freeze(self.interval))


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Each row's share of I_difference (within supersamples) and of the gap. Shares add up to the totals.

    A tuple counts towards its first row, whose mask bit it reveals.
    """

    information: Float[np.ndarray, "k1 n"]
    gap: Float[np.ndarray, "k1 n"]

    def __post_init__(self) -> None:
        for name in ("information", "gap"):
            values = np.array(getattr(self, name), float)
            values.flags.writeable = False
            object.__setattr__(self, name, values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows) and _plain(self) == _plain(other)

    def most_memorised(self, count: int = 10) -> list[tuple[int, int]]:
        """The (supersample, row) of the `count` largest shares of information, largest first."""
        order = np.argsort(-self.information, axis=None, kind="stable")[:count]
        return [divmod(int(index), self.information.shape[1]) for index in order]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """Risks, informations in nats, and bounds. docs/formats.md describes every field.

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
    loss: str = "stored"
    loss_range: tuple[float, float] = (0.0, 1.0)
    thresholds: int = 0
    clipped: float | None = None
    sampled: bool = False
    pool: str = "none"
    estimator: str = "plugin"
    grid: int | None = None
    gap_interval: tuple[float, float] | None = None
    gap_sampling_error: float | None = None
    information_estimates: Mapping[str, Mapping[str, float]] | None = None
    diverged_runs: int = 0
    epoch: int | None = None
    sgld: Mapping[str, Any] | None = None
    notes: tuple[str, ...] = ()
    rows: Rows | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _freeze(getattr(self, field.name)))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, ready for `json.dump`."""
        return {"format": FORMAT} | _plain(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Report:
        """Undoes `to_dict`."""
        try:
            check_format(stored["format"], "The report")
            names = [field.name for field in dataclasses.fields(cls)]
            values = {name: stored[name] for name in names if name in stored}
            values["bounds"] = {name: Bound(**bound) for name, bound in stored["bounds"].items()}
            values["rows"] = Rows(**stored["rows"]) if "rows" in stored else None
            values.setdefault("thresholds", _thresholds_by_name(stored.get("loss", "")))
            report = cls(**values)
            _check_types(report)
            for bound in report.bounds.values():
                _check_types(bound)
            if report.rows and not report.rows.information.shape == report.rows.gap.shape == (
                report.k1,
                report.n,
            ):
                raise TypeError("its rows do not have the shape (k1, n)")
            return report
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"This is not a genbound report ({error}). Estimate it again.") from error

    def __repr__(self) -> str:
        return "\n".join([self.table(), *(f"Note: {note}" for note in self.notes)])

    def table(self) -> str:
        """The report as printed, without its notes."""
        measured = Bound(
            gap=self.gap,
            risk=self.test_risk,
            interval=self.gap_interval,
            sampling_error=self.gap_sampling_error,
        )
        width = max(len(name) for name in (*self.bounds, "measured"))
        header = f"{'':{width}}{'gap':>8}  {'risk':>7}  {'floor':>7}  {'95% interval':>17}"
        lines = [self._title(), f"{header}  sampling" if self.sampled else header]
        for name, bound in (("measured", measured), *self.bounds.items()):
            lines.append(f"{name:{width}}{self._cells(bound)}".rstrip())
        return "\n".join(lines)

    def _title(self) -> str:
        epoch = "" if self.epoch is None else f", epoch {self.epoch}"
        tuples = "sampled tuples" if self.sampled else "tuples"
        return (
            f"{self.loss} loss, m = {self.m}, n = {self.n}{epoch}: {self.k1} x {self.k2} runs, "
            f"{self.tuples:,} {tuples}, training risk {self.train_risk:.4f}"
        )

    def _cells(self, bound: Bound) -> str:
        floor = "" if bound.floor is None else f"{bound.floor:.4f}"
        interval = "[{:.4f}, {:.4f}]".format(*bound.interval) if bound.interval else ""
        cells = [f"{bound.gap:8.4f}", f"{bound.risk:7.4f}", f"{floor:>7}", f"{interval:>17}"]
        if self.sampled:
            error = "" if bound.sampling_error is None else f"{bound.sampling_error:.4f}"
            cells.append(f"{error:>8}")
        if bound.vacuous:
            cells.append("vacuous")
        return "  ".join(cells)
