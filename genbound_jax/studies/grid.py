"""Named learners and a grid of hyper-parameters, as a list of variants to train."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from genbound_jax.report import Setting, as_params
from genbound_jax.training.estimator_methods import Estimator, is_estimator
from genbound_jax.training.learners import Function

# An estimator, (estimator, predict), (fit, predict) or (init, train_epoch, predict).
GivenLearner = Estimator | tuple[Estimator | Function | str | None, ...]
# A report has these already, and a plot's `x` could not tell which was meant.
_RESERVED = ("n", "m", "epoch", "name")


class Variant(NamedTuple):
    """A learner with one value of each hyper-parameter that it takes, `shown` as reports have them."""

    name: str
    parts: tuple[Estimator | Function | str | None, ...]
    values: dict[str, object]
    shown: dict[str, Setting]


def arguments_of(function: object) -> list[inspect.Parameter]:
    """Those of a function, as far as they can be told."""
    try:
        return list(inspect.signature(function).parameters.values()) if callable(function) else []
    except ValueError:  # Some compiled functions have no signature.
        return []


def takes(part: object, name: str, *, any_keyword: bool) -> bool:
    """Whether an estimator has a hyper-parameter, or a function an argument for it after its first two.

    `**kwargs` counts only with `any_keyword`: a `predict` such as Flax's `apply` has them for other ends.
    """
    if is_estimator(part):
        return not isinstance(part, type) and name in part.get_params()
    arguments = arguments_of(part)
    if any_keyword and any(each.kind == each.VAR_KEYWORD for each in arguments):
        return True
    return name in [
        each.name for place, each in enumerate(arguments) if place > 1 or each.kind == each.KEYWORD_ONLY
    ]


def _takes_at_all(parts: Sequence[object], name: str) -> bool:
    *training, predict = parts
    return takes(predict, name, any_keyword=False) or any(
        takes(part, name, any_keyword=True) for part in training
    )


def _parts(name: object, learner: GivenLearner) -> tuple[Estimator | Function | str | None, ...]:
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


def _named(learners: GivenLearner | Mapping[str, GivenLearner]) -> dict[str, GivenLearner]:
    if not isinstance(learners, Mapping):
        first = _parts("this one", learners)[0]
        name = getattr(first, "__name__", type(first).__name__)
        return {name if name.isidentifier() else "learner": learners}
    if not learners or not all(isinstance(name, str) and name.strip() for name in learners):
        raise ValueError(f"`learners` needs one or more names, as text, but has {list(learners)}.")
    return dict(learners)


def _choices(name: str, given: object) -> list[tuple[object, Setting]]:
    """Each value of a hyper-parameter, with its label."""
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
    return list(zip(plain, shown, strict=True))


def labels_of(name: str, given: object) -> list[Setting]:
    """The checked values of a hyper-parameter, as reports show them."""
    return [label for _, label in _choices(name, given)]


def variants(
    learners: GivenLearner | Mapping[str, GivenLearner], params: Mapping[str, object] | None
) -> list[Variant]:
    """Each learner with every combination of the hyper-parameters that it takes."""
    if not isinstance(params, Mapping | None):
        raise ValueError(f"`params` must be a dict such as {{'width': [64, 512]}}, but is {params!r:.60}.")
    choices = {name: _choices(name, given) for name, given in (params or {}).items()}
    found = []
    for name, learner in _named(learners).items():
        parts = _parts(name, learner)
        own = [param for param in choices if _takes_at_all(parts, param)]
        for chosen in itertools.product(*(choices[param] for param in own)):
            values = {param: value for param, (value, _) in zip(own, chosen, strict=True)}
            shown = {param: label for param, (_, label) in zip(own, chosen, strict=True)}
            found.append(Variant(name, parts, values, shown))
    if unused := [param for param in choices if not any(param in each.values for each in found)]:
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
