"""What a study measures: a loss with its options, as the user gives it and as a folder keeps it."""

from __future__ import annotations

import dataclasses
import inspect
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from genbound_jax.estimation.estimate import estimate
from genbound_jax.losses.builtin import Builtin, builtin
from genbound_jax.losses.describe import TupleFunction, loss_name, tuple_losses
from genbound_jax.losses.options import OPTION_NAMES
from genbound_jax.losses.outputs import ESTIMATOR_METHODS, names_for
from genbound_jax.report import Setting, as_params
from genbound_jax.storage.files import Arrays
from genbound_jax.studies.settings import Request, given_values

Loss = str | TupleFunction
# The value of one entry of `measures`: a loss, or a dict with `loss` and its options.
GivenMeasure = Loss | Mapping[str, object]


def _keywords(function: Callable[..., object]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}


_OF_LOSS = _keywords(tuple_losses)
_OF_ESTIMATE = _keywords(estimate) - {"members", "name", "params"}
_KNOWN = _OF_LOSS | _OF_ESTIMATE | {"output"}


@dataclasses.dataclass(frozen=True)
class Measure:
    """A loss, with the way to measure it.

    Attributes:
        name: its key in `measures`, or None for a study's only `loss`.
        loss: a built-in name, or a user's function.
        options: keywords of `tuple_losses` and `estimate`, and `output`, the key of the output to read.
    """

    name: str | None
    loss: Loss
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if unknown := sorted(self.options.keys() - _KNOWN):
            raise ValueError(
                f"A study has no option {', '.join(unknown)}. Hyper-parameters go in `params`, a learner "
                "asks for the held-out half by an argument named held_out, and the options of measuring are "
                f"{', '.join(sorted(_KNOWN))}."
            )
        if isinstance(self.options.get("grid"), Mapping):
            raise ValueError(
                "`grid` is a number of loss levels. Give a grid of hyper-parameters as `params`."
            )

    @property
    def record(self) -> Builtin | None:
        """The record of a built-in loss."""
        return None if callable(self.loss) else builtin(self.loss)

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

    @property
    def lacks_range(self) -> bool:
        """Whether the loss has no range of its own, and was given none."""
        return bool(self.record and self.record.unbounded) and "loss_range" not in self.options

    def with_options(self, options: Mapping[str, object]) -> Measure:
        """This measure with some options set anew."""
        return dataclasses.replace(self, options={**self.options, **options})

    def methods(self, classes: int | None) -> tuple[str, ...]:
        """The methods of an estimator that serve it, the best first. A user's function names none."""
        if "output" in self.options:
            return (self.options["output"],)
        names = names_for(self.record.reads, classes) if self.record else ()
        return tuple(name for name in names if name in ESTIMATOR_METHODS)

    def takes(self, option: str, value: Any) -> bool:
        """Whether a flag of the command applies to this built-in loss."""
        record = self.record
        assert record, "A folder keeps only built-in losses."
        if option == "m":
            return record.allows(value)
        if option in OPTION_NAMES:
            return option in record.takes
        return record.unbounded is not None or option not in ("loss_range", "clip")

    def shown(self) -> dict[str, object]:
        """The loss and its options for a results file, which people share, and so without users' arrays."""
        return {"loss": loss_name(self.loss)} | {
            name: _shown(name, value) for name, value in self.options.items()
        }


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


def given_measures(
    loss: Loss | None, measures: Mapping[str, GivenMeasure] | None, common: Mapping[str, object]
) -> list[Measure]:
    """The measures of a call of `study`. The `common` options hold for each that does not set its own."""
    if loss is not None and measures is None:
        return [_measure(None, loss, common)]
    if loss is not None or measures is None:
        raise ValueError("Give either one `loss`, or several in `measures`.")
    has_names = isinstance(measures, Mapping) and all(
        isinstance(name, str) and name.strip() for name in measures
    )
    if not has_names or not measures:
        raise ValueError(
            "`measures` must be a dict with a name for each, such as {'error': dict(loss='zero_one')}, "
            f"but is {measures!r:.80}."
        )
    return [_measure(name, given, common) for name, given in measures.items()]


def _as_json(value: Any) -> object:
    """Through text, a float32 0.1 stays 0.1."""
    array = np.asarray(value)
    return (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()


def _stored(measure: Measure) -> dict[str, object]:
    """A function cannot be stored, so a measure that has one keeps only what names it."""
    options = {name: value for name, value in measure.options.items() if name != "custom_bounds"}
    if callable(measure.loss) or "where" in options:
        return {"name": measure.name, "loss": loss_name(measure.loss), "options": None}
    as_json = {name: _as_json(value) for name, value in options.items()}
    return {"name": measure.name, "loss": measure.loss, "options": as_json}


def measure_notes(measures: Sequence[Measure]) -> Arrays:
    """What a cell keeps, so that `genbound estimate` measures it as its study did."""
    return {"measures": np.array(json.dumps(list(map(_stored, measures))))}


def stored_measures(shared: Arrays, *, warn: bool) -> list[Measure]:
    """Undoes `measure_notes`, as far as that is possible, and if asked warns of the rest."""
    if "measures" not in shared:
        return _measures_of_format_1(shared)
    measures = []
    for stored in json.loads(str(shared["measures"])):
        if stored["options"] is not None:
            measures.append(Measure(stored["name"], stored["loss"], stored["options"]))
        elif warn:
            warnings.warn(
                f"The study measured {stored['name'] or stored['loss']} with a function of your own, which "
                "a folder does not keep. To measure that again, repeat the call of study with this folder.",
                stacklevel=2,
            )
    return measures


def _measures_of_format_1(shared: Arrays) -> list[Measure]:
    """A study had one loss then, and an m of 0 stood for n."""
    if "loss" not in shared:
        return []
    options = json.loads(str(shared["loss_options"])) | {"m": int(shared["m"]) or None}
    return [_measure(None, str(shared["loss"]), options)]


def requested_measures(stored: Sequence[Measure], request: Request) -> list[Measure]:
    """The loss that the command names, or else the study's own, each with the flags that apply to it."""
    flags = given_values(request)
    if request.loss is not None:
        trained_for = stored[0].m if len(stored) == 1 else None
        if trained_for and builtin(request.loss).allows(trained_for):
            flags.setdefault("m", trained_for)
        return [Measure(None, request.loss, flags)]
    if request.m is not None:
        stored = [measure for measure in stored if measure.takes("m", request.m)]
    # A flag that applies to none goes to all, so that it is refused.
    unused = {name for name, value in flags.items() if not any(each.takes(name, value) for each in stored)}
    return [
        each.with_options(
            {name: value for name, value in flags.items() if name in unused or each.takes(name, value)}
        )
        for each in stored
    ]
