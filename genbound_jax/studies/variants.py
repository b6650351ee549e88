"""From named learners and a grid of hyper-parameters to variants, and from each variant to its trainer.

In JAX floats are arguments, so a new value compiles nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree

from genbound_jax import devices
from genbound_jax.design import Design, Key
from genbound_jax.report import Setting, as_params
from genbound_jax.studies.measures import are_names
from genbound_jax.training.estimator_methods import Estimator, MethodChoices, is_estimator, with_params
from genbound_jax.training.learners import (
    Function,
    checked_function,
    fit_and_predict,
    looped_trainer,
    mapped_trainer,
)
from genbound_jax.training.program import as_partial
from genbound_jax.training.python_run import Learner
from genbound_jax.training.trainer import Trainer

# (estimator, predict), (fit, predict) or (init, train_epoch, predict).
_Parts = tuple[Estimator | Function | str | None, ...]
GivenLearner = Estimator | _Parts
# From a function, and the values of the hyper-parameters that it takes, to the function with those.
_Bind = Callable[[Function, dict[str, object]], Function]
# A report has these already, and a plot's `x` could not tell which was meant.
_RESERVED = ("n", "m", "epoch", "name")


class Variant(NamedTuple):
    """A learner with one value of each hyper-parameter that it takes, `shown` as reports have them."""

    name: str
    parts: _Parts
    values: dict[str, object]
    shown: dict[str, Setting]


def _arguments_of(function: object) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values()) if callable(function) else []
    except ValueError:  # Some compiled functions have no signature.
        return []


def _takes(parts: _Parts, place: int, name: str) -> bool:
    """Whether a part is an estimator with a hyper-parameter, or has an argument for it after its first two.

    `**kwargs` does not count in `predict`: one such as Flax's `apply` has them for other ends.
    """
    part = parts[place]
    if is_estimator(part):
        return not isinstance(part, type) and name in part.get_params()
    arguments = _arguments_of(part)
    if place < len(parts) - 1 and any(each.kind == each.VAR_KEYWORD for each in arguments):
        return True
    keywords = [each for each in arguments if each.kind == each.KEYWORD_ONLY]
    return name in [each.name for each in (*arguments[2:], *keywords)]


def _takes_at_all(parts: _Parts, name: str) -> bool:
    return any(_takes(parts, place, name) for place in range(len(parts)))


def _parts(name: object, learner: GivenLearner) -> _Parts:
    if is_estimator(learner):
        return learner, None
    if not isinstance(learner, tuple | list) or len(learner) not in (2, 3):
        raise ValueError(
            "A learner must be an estimator, a pair (fit, predict) or a triple (init, train_epoch, predict), "
            f"but {name} is {learner!r:.60}. Give several in a dict, by name."
        )
    if any(map(is_estimator, learner[1:])):
        raise ValueError("Several estimators need names. Give `learners` as a dict.")
    return tuple(learner)


def _named(learners: GivenLearner | Mapping[str, GivenLearner]) -> dict[str, _Parts]:
    if not isinstance(learners, Mapping):
        parts = _parts("this one", learners)
        name = getattr(parts[0], "__name__", type(parts[0]).__name__)
        return {name if name.isidentifier() else "learner": parts}
    if not are_names(learners):
        raise ValueError(f"`learners` needs one or more names, as text, but has {list(learners)}.")
    return {name: _parts(name, learner) for name, learner in learners.items()}


def _choices(name: str, given: object) -> dict[Setting, object]:
    """The values of a hyper-parameter, by the labels that reports show."""
    if not isinstance(name, str) or name in _RESERVED:
        raise ValueError(f"A hyper-parameter cannot be called {name!r}. Give it another name.")
    if hasattr(given, "shape"):
        given = np.asarray(given)[()]
    if isinstance(given, Mapping):
        labels, values = list(given), list(given.values())
    elif isinstance(given, list | tuple | range | np.ndarray):
        labels = values = list(given)
    elif isinstance(given, str | int | float | np.generic | None):
        labels = values = [given]
    else:
        raise ValueError(f"The values of {name} must be a list, or a dict by name, but are {given!r:.60}.")
    shown = [as_params({name: label})[name] for label in labels]
    if not shown or len(set(shown)) < len(shown) or any(" at 0x" in str(label) for label in shown):
        raise ValueError(
            f"{name} needs one or more values that read differently, and alike each time, but has "
            f"{shown!r:.200}. To name values, give them as a dict."
        )
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    return dict(zip(shown, plain, strict=True))


def grid_of(params: object) -> dict[str, dict[Setting, object]]:
    """For each of a user's `params`, its values by their labels."""
    if not isinstance(params, Mapping):
        raise ValueError(f"`params` must be a dict such as {{'width': [64, 512]}}, but is {params!r:.60}.")
    return {name: _choices(name, given) for name, given in params.items()}


def variants(learners: GivenLearner | Mapping[str, GivenLearner], params: object) -> list[Variant]:
    """Each learner with every combination of the hyper-parameters that it takes."""
    grid = {} if params is None else grid_of(params)
    found = []
    for name, parts in _named(learners).items():
        own = [param for param in grid if _takes_at_all(parts, param)]
        for labels in itertools.product(*(grid[param] for param in own)):
            shown = dict(zip(own, labels, strict=True))
            found.append(Variant(name, parts, {param: grid[param][shown[param]] for param in own}, shown))
    if unused := [param for param in grid if not any(param in each.values for each in found)]:
        raise ValueError(
            f"No learner takes {', '.join(unused)}. A function needs a keyword argument of that name, and "
            "an estimator must have it in get_params(), where a pipeline's are step__name."
        )
    return found


def variant_shown_as(
    shown: Mapping[str, Setting], present: Sequence[Variant], folder: Path
) -> Variant | None:
    """The learner of the `present` variants, with the hyper-parameters that a stored cell in `folder` shows.

    It is None if a label among them is not one of the present ones, since its value is then not known.
    """
    name, parts = present[0].name, present[0].parts
    if unknown := [param for param in shown if not _takes_at_all(parts, param)]:
        raise ValueError(
            f"The runs in {folder} were made with another learner called {name}, which took "
            f"{', '.join(unknown)}. Give this one a new name, or choose another `out`."
        )
    values = {}
    for param, label in shown.items():
        known = {each.shown[param]: each.values[param] for each in present if param in each.values}
        are_labels = any(str(value) != str(its_label) for its_label, value in known.items())
        is_plain_text = bool(known) and all(isinstance(value, str | None) for value in known.values())
        if label in known:
            values[param] = known[label]
        elif are_labels or (isinstance(label, str) and label != "None" and not is_plain_text):
            return None
        else:
            values[param] = None if label == "None" else label
    return Variant(name, parts, values, dict(shown))


def _information(state: PyTree) -> dict[str, object]:
    from genbound_jax.langevin.information import sgld_information  # Other learners need not wait for optax.

    return sgld_information(state)._asdict()


def _with_tracking(learner: Learner, variant: Variant) -> Learner:
    """The learner, with the held-out half and a summary of SGLD's information if it asks for `held_out`."""
    training = [[each.name for each in _arguments_of(function)] for function in variant.parts[:-1]]
    if "held_out" in variant.values or not any("held_out" in names for names in training):
        return learner
    for place, names in enumerate(training, 2):  # It follows (key, train), and then (key, state, train).
        if names[place : place + 1] != ["held_out"]:
            raise ValueError(
                "To get the held-out half, write fit(key, train, held_out, ...), or both "
                "init(key, train, held_out, ...) and train_epoch(key, state, train, held_out, ...). "
                f"One of the functions takes ({', '.join(names)})."
            )
    return learner._replace(held_out=True, summarize=_information)


def _call(
    fixed: dict[str, object], function: Function, traced: dict[str, float], *arguments: PyTree
) -> PyTree:
    return function(*arguments, **fixed, **traced)


def _is_traceable(value: object) -> bool:
    """Whether a value means the same when it is traced. Then `10 ** -2` is 0, and so is 1e-50."""
    limits = np.finfo(np.float32)
    return type(value) is float and (value == 0 or float(limits.tiny) <= abs(value) <= float(limits.max))


@dataclasses.dataclass(eq=False, repr=False)
class Trainers:
    """Makes the trainer of each variant of a study. `reads` is the kind of output that its loss needs.

    A variant's trainer depends on that variant alone, so a study can gain values and keep its runs.
    """

    key: Key
    data: PyTree
    epochs: tuple[int, ...]
    jit: bool
    reads: MethodChoices | None
    chunk_size: int | None
    # JAX knows a function by its identity, so variants that can share a program share these objects.
    _functions: dict[int, Partial] = dataclasses.field(default_factory=dict)
    _callers: dict[tuple[int, str], Function] = dataclasses.field(default_factory=dict)

    def _learner(self, variant: Variant, bind: _Bind) -> Learner:
        parts = variant.parts
        if (len(parts) == 3) != bool(self.epochs):
            raise ValueError(
                "`epochs` goes with learners (init, train_epoch, predict), and they with it, but "
                f"{variant.name} has {len(parts)} parts and `epochs` is {list(self.epochs) or None}."
            )

        def values_for(place: int) -> dict[str, object]:
            return {name: value for name, value in variant.values.items() if _takes(parts, place, name)}

        def bound(place: int, role: str) -> Function:
            return bind(checked_function(role, parts[place]), values_for(place))

        if self.epochs:
            learner = Learner(bound(0, "init"), bound(1, "train_epoch"), bound(2, "predict"), self.epochs)
        elif not is_estimator(parts[0]):
            learner = Learner(bound(0, "fit"), None, bound(1, "predict"))
        else:
            tuned = with_params(parts[0], values_for(0))
            method = parts[1] if isinstance(parts[1], str | None) else bound(1, "predict")
            fit, predict = fit_and_predict(tuned, method, self.data, self.reads)
            learner = Learner(fit, None, predict)
        return _with_tracking(learner, variant)

    def _shared(self, function: Function) -> Partial:
        """One pytree for a function, however many variants call it."""
        return self._functions.setdefault(id(function), as_partial(function))

    def _mapped(self, variant: Variant, design: Design, traced: Collection[str]) -> Trainer:
        """The trainer whose program takes the hyper-parameters named in `traced` as arguments."""

        def bind(function: Function, values: dict[str, object]) -> Function:
            fixed = {name: value for name, value in values.items() if name not in traced}
            arguments = {name: value for name, value in values.items() if name in traced}
            # Only the values that are not traced tell one variant's program from another's.
            settings = [(name, type(value), variant.shown[name]) for name, value in fixed.items()]
            which = id(function), repr(settings)
            caller = self._callers.setdefault(which, devices.fresh(functools.partial(_call, fixed)))
            return Partial(caller, self._shared(function), arguments)

        learner = self._learner(variant, bind)
        if learner.summarize:
            learner = learner._replace(summarize=self._shared(learner.summarize))
        return mapped_trainer(self.key, learner, self.data, design, self.chunk_size)

    def _with_most_traced(self, variant: Variant, design: Design) -> Trainer:
        """Floats are traced unless the learner needs their values, as it does in an `if`."""
        floats = {name for name, value in variant.values.items() if _is_traceable(value)}
        if floats:
            with contextlib.suppress(Exception):
                return self._mapped(variant, design, floats)

        trainer = self._mapped(variant, design, ())  # If this fails, the fault is the learner's own.
        traced: set[str] = set()
        for name in sorted(floats) if len(floats) > 1 else ():
            with contextlib.suppress(Exception):
                trainer = self._mapped(variant, design, traced | {name})
                traced.add(name)
        return trainer

    def of(self, variant: Variant, design: Design) -> Trainer:
        """The trainer of one variant. Estimators are looped whatever `jit` says."""
        if self.jit and not is_estimator(variant.parts[0]):
            return self._with_most_traced(variant, design)
        learner = self._learner(variant, lambda function, values: functools.partial(function, **values))
        return looped_trainer(self.key, learner, self.data, design, self.chunk_size)
