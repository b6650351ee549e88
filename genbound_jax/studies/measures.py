"""`Measure`: a loss with its options, as a user gives it, as flags spell it and as a folder keeps it."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from genbound_jax.counting.planning import check_exhaustive
from genbound_jax.design import Design, check_tuples_fit
from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.builtin import Builtin, builtin
from genbound_jax.losses.describe import TupleFunction, loss_name, tuple_losses
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.options import OPTION_NAMES
from genbound_jax.losses.outputs import ESTIMATOR_METHODS, names_for
from genbound_jax.losses.sources import check_labels
from genbound_jax.plugin.point import recipe_of
from genbound_jax.reading.labels import with_order
from genbound_jax.report import Setting, as_params
from genbound_jax.runs.record import Record, StoredMeasure

Loss = str | TupleFunction
# The value of one entry of `measures`: a loss, or a dict with `loss` and its options.
GivenMeasure = Loss | Mapping[str, object]
# The keywords of each function, with their defaults.
_OF_LOSS, _OF_ESTIMATE = tuple_losses.__kwdefaults__ or {}, estimate.__kwdefaults__ or {}
_KNOWN = {*_OF_LOSS, *_OF_ESTIMATE} - {"members", "name", "params"}
# In place of a loss, for arrays that hold the losses themselves.
STORED = "stored"


@dataclasses.dataclass(frozen=True)
class Measure:
    """A loss, with the way to measure it.

    Attributes:
        name: its key in `measures`, or None for a study's only `loss`.
        loss: a built-in name, a user's function, `STORED`, or None for the one that the outputs suggest.
        options: keywords of `tuple_losses` and `estimate`.
    """

    name: str | None
    loss: Loss | None
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if unknown := sorted(self.options.keys() - _KNOWN):
            raise ValueError(
                f"A study has no option {', '.join(unknown)}. Hyper-parameters go in `params`, a learner "
                "asks for the held-out half by an argument named held_out, and the options of measuring are "
                f"{', '.join(sorted(_KNOWN))}."
            )
        if isinstance(self.options.get("grid"), Mapping):
            raise ValueError("`grid` is a number of loss levels. Give hyper-parameters as `params`.")

    @classmethod
    def of_flags(cls, flags: Mapping[str, Any]) -> Measure:
        """The measure that a command's flags spell. Other flags, and those left out, are passed over."""
        options = {name: value for name, value in flags.items() if name in _KNOWN and value is not None}
        if options.get("clip") is False:
            del options["clip"]
        if (tuples := options.get("tuples", "all")) not in ("auto", "all"):
            if not tuples.isdecimal() or not int(tuples):
                raise ValueError(f"`tuples` must be auto, all or a count of at least 1, but is {tuples!r}.")
            options["tuples"] = int(tuples)
        return cls(None, flags["loss"], options)

    @property
    def record(self) -> Builtin | None:
        """The record of a built-in loss."""
        return builtin(self.loss) if isinstance(self.loss, str) and self.loss != STORED else None

    @property
    def m(self) -> int | None:
        """The size of a tuple. None stands for n."""
        asked = self.options.get("m")
        return self.record.checked_m(asked) if self.record else asked

    @property
    def of_loss(self) -> dict[str, Any]:
        """The keywords for `tuple_losses`."""
        return {name: value for name, value in self.options.items() if name in _OF_LOSS}

    @property
    def of_estimate(self) -> dict[str, Any]:
        """The keywords for `estimate`."""
        return {name: value for name, value in self.options.items() if name in _OF_ESTIMATE}

    def with_options(self, options: Mapping[str, object]) -> Measure:
        """This measure with some options set anew."""
        return dataclasses.replace(self, options={**self.options, **options})

    def methods(self, classes: int | None, *, ordered: bool) -> tuple[str, ...]:
        """The methods of an estimator that serve it, the best first. A user's function names none."""
        output = self.options.get("output")
        if not self.record and not output:
            return ()
        reads = self.record.reads if self.record else "values"
        names = names_for(reads, classes, ordered=ordered, output=output)
        return tuple(name for name in names if name in ESTIMATOR_METHODS) or names

    def takes(self, option: str, value: Any) -> bool:
        """Whether a flag of the command applies to this built-in loss."""
        record = self.record
        assert record, "A folder keeps only built-in losses."
        if option == "m":
            return record.allows(value)
        if option in OPTION_NAMES:
            return option in record.takes
        return record.takes_range or option not in ("loss_range", "clip")

    def shown(self) -> dict[str, object]:
        """The loss and its options for a results file, which people share, and so without users' arrays."""
        options = {name: _shown(name, value) for name, value in self.options.items()}
        return {"loss": self.stored().loss, **options}

    def stored(self) -> StoredMeasure:
        """What a folder keeps, to measure in the same way again. Of a function it keeps only the name."""
        assert self.loss, "A loss is chosen before it is stored."
        if callable(self.loss) or "where" in self.options:
            return StoredMeasure(self.name, loss_name(self.loss), None)
        options = {name: _as_json(value) for name, value in self.options.items() if name != "custom_bounds"}
        return StoredMeasure(self.name, self.loss, options)


def _shown(name: str, value: Any) -> Setting | list[float] | list[str]:
    if callable(value):
        return loss_name(value)
    if isinstance(value, Mapping):
        return list(map(str, value))
    if name == "loss_range":
        return [float(end) for end in value]
    return f"an array of shape {np.shape(value)}" if np.ndim(value) else as_params({name: value})[name]


def _measure(name: str | None, given: GivenMeasure, common: Mapping[str, object]) -> Measure:
    options = {**common, **(given if isinstance(given, Mapping) else {"loss": given})}
    loss = options.pop("loss", None)
    if not isinstance(loss, str) and not callable(loss):
        raise ValueError(
            "A measure needs a loss, which is a built-in name or a function, as in dict(loss='zero_one'). "
            f"It is {given!r:.80}."
        )
    return Measure(name, loss, {key: value for key, value in options.items() if value is not None})


def are_names(keys: Collection[object]) -> bool:
    """Whether there are one or more, each of which is some text."""
    return bool(keys) and all(isinstance(name, str) and name.strip() for name in keys)


def given_measures(
    loss: Loss | None, measures: Mapping[str, GivenMeasure] | None, common: Mapping[str, object]
) -> list[Measure]:
    """The measures of a call of `study`. The `common` options hold for each that does not set its own."""
    if (loss is None) == (measures is None):
        raise ValueError("Give either one `loss`, or several in `measures`.")
    if loss is not None:
        return [_measure(None, loss, common)]
    if not isinstance(measures, Mapping) or not are_names(measures):
        raise ValueError(
            "`measures` must be a dict with a name for each, such as {'error': dict(loss='zero_one')}, "
            f"but is {measures!r:.80}."
        )
    return [_measure(name, given, common) for name, given in measures.items()]


def _as_json(value: Any) -> object:
    """Through text, a float32 0.1 stays 0.1."""
    array = np.asarray(value)
    return (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()


def requested_measures(stored: Sequence[StoredMeasure], flags: Measure) -> list[Measure]:
    """The loss that a command names, or else a folder's own, each with the flags that apply to it."""
    own = []
    for name, loss, options in stored:
        if options is not None:
            own.append(Measure(name, loss, options))
        elif flags.loss is None:
            warnings.warn(
                f"The study measured {name or loss} with a function of your own, which a folder does not "
                "keep. To measure that again, repeat the call of study with this folder.",
                stacklevel=2,
            )
    given = flags.options
    if flags.loss is not None:
        trained_for = own[0].m if len(own) == 1 else None
        keeps_m = trained_for and "m" not in given and flags.record and flags.record.allows(trained_for)
        return [flags.with_options({"m": trained_for}) if keeps_m else flags]
    own = [measure for measure in own if "m" not in given or measure.takes("m", given["m"])]

    def applies(flag: str, measure: Measure) -> bool:
        # A flag that applies to none goes to all, so that it is refused.
        return measure.takes(flag, given[flag]) or not any(other.takes(flag, given[flag]) for other in own)

    with_flags = [
        each.with_options({flag: given[flag] for flag in given if applies(flag, each)}) for each in own
    ]
    return with_flags or [flags]


def check_measure(measure: Measure, design: Design, record: Record) -> None:
    """Refuses options, sizes and labels with which a measure cannot be taken, whatever the outputs."""
    assert measure.loss, "Runs are trained for a loss that has been chosen."
    needs_labels = measure.record and (measure.record.needs_labels or "where" in measure.options)
    if needs_labels and record.labels is None:
        raise ValueError(
            f"The {measure.loss} loss needs labels: a number or text for each sample, with none missing. "
            "Give `data` as (x, y) with y of shape (samples,), or give `labels`."
        )
    with_defaults = _OF_ESTIMATE | measure.of_estimate
    recipe_of(**{name: with_defaults[name] for name in inspect.signature(recipe_of).parameters})
    labels = with_order(record.labels, record.label_order)
    losses = tuple_losses(measure.loss, None, labels, **measure.with_options({"output": None}).of_loss)
    if measure.m:
        check_tuples_fit(design, measure.m)
        if str(measure.options.get("tuples")) == "all":
            check_exhaustive(design.row_count, measure.m, design.masks[..., 0].size)
    check_labels(losses.builtin, losses.binding(MaskedRuns(design.masks, traced=False)))
