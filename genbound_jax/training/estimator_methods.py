"""Which methods an estimator offers, and their outputs in a form that is the same for every run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeGuard

import numpy as np
from jaxtyping import Float, Shaped

from genbound_jax.reading.labels import plain_array
from genbound_jax.reading.parts import count_samples, take
from genbound_jax.support.arrays import ArrayInput

if TYPE_CHECKING:
    from jaxtyping import PyTree

Classes = Shaped[np.ndarray, " classes"]
# The methods that give a column for each class, and what each gives a class that training did not see.
UNSEEN_SCORES = {"predict_proba": 0.0, "predict_log_proba": -np.inf, "decision_function": -np.inf}
# Wider embeddings are not kept unless a measure reads them, since they would fill the disk.
_WIDEST_SPARE = 256


class Estimator(Protocol):
    """scikit-learn's interface, which XGBoost, LightGBM and skorch also have."""

    def fit(self, *data: ArrayInput, **metadata: ArrayInput) -> object: ...

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...

    def set_params(self, **params: object) -> Self: ...


class MethodChoices(NamedTuple):
    """The methods of an estimator among which a study's measures choose.

    Attributes:
        methods: for each measure, the methods that can serve it, the best first. An empty tuple stands for
            a loss of the user's own, which does not say what it reads.
        keep_all: also keep its other predictions and its embeddings, which a further loss may read.
    """

    methods: tuple[tuple[str, ...], ...]
    keep_all: bool = False


def is_estimator(learner: object) -> TypeGuard[Estimator]:
    """Whether a learner has scikit-learn's interface."""
    return hasattr(learner, "fit") and hasattr(learner, "get_params")


def with_params(estimator: Estimator, params: Mapping[str, object]) -> Estimator:
    """An unfitted copy, with some hyper-parameters changed. A frozen estimator stays itself."""
    if isinstance(estimator, type):
        raise ValueError(f"An estimator must be an instance, not a class. Give {estimator.__name__}().")
    from sklearn.base import clone

    copied = clone(estimator)
    if params:
        copied.set_params(**clone(dict(params), safe=False))
    return copied


def _listed(values: object) -> list[object]:
    """The values that a search tries for one setting, as Python's own. A distribution lists none."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Sequence):
        return []
    return [value.item() if isinstance(value, np.generic) else value for value in values]


def _choices_of_kind(grid: Mapping[str, object]) -> dict[str, list[object]]:
    """The part of a search's grid that can change its methods: steps, names and switches, not numbers."""
    listed = {name: _listed(values) for name, values in grid.items()}
    return {
        name: values
        for name, values in listed.items()
        if any(isinstance(value, str | bool | None) or is_estimator(value) for value in values)
    }


def _last_steps(estimator: Any) -> Iterator[Estimator]:
    """Each estimator that may give the outputs after fitting, which a search has yet to choose."""
    from sklearn.ensemble import StackingClassifier, StackingRegressor
    from sklearn.linear_model import LogisticRegression, RidgeCV
    from sklearn.model_selection import ParameterGrid
    from sklearn.pipeline import Pipeline

    settings = estimator.get_params(deep=False)
    grids = settings.get("param_grid") or settings.get("param_distributions")
    if grids and "estimator" in settings:
        grids = [grids] if isinstance(grids, Mapping) else grids
        for choice in ParameterGrid([_choices_of_kind(grid) for grid in grids]):
            yield from _last_steps(with_params(settings["estimator"], choice))
    elif isinstance(estimator, Pipeline) and is_estimator(estimator.steps[-1][1]):
        yield from _last_steps(estimator.steps[-1][1])
    elif isinstance(estimator, StackingClassifier | StackingRegressor) and estimator.final_estimator is None:
        default = LogisticRegression() if isinstance(estimator, StackingClassifier) else RidgeCV()
        yield with_params(estimator, {"final_estimator": default})
    else:
        yield estimator


def scores_pairs_of_classes(estimator: Estimator) -> bool:
    """Whether `decision_function` may have a column for each pair of classes, as a one-against-one SVC's."""
    from sklearn.frozen import FrozenEstimator

    for step in _last_steps(estimator):
        if isinstance(step, FrozenEstimator) and scores_pairs_of_classes(step.estimator):
            return True
        settings = step.get_params().items()
        if any(name.endswith("decision_function_shape") and value == "ovo" for name, value in settings):
            return True
    return False


def offered_methods(estimator: Estimator, names: Collection[str]) -> list[str]:
    """Those of the named methods that the estimator will have once fitted, whatever its training half."""
    steps = list(_last_steps(estimator))
    return [name for name in names if all(hasattr(step, name) for step in steps)]


def _by_class(
    method: str, scores: ArrayInput, seen: ArrayInput, classes: Classes
) -> Float[np.ndarray, "samples *classes"]:
    """Scores with a column for each class of the pool, whichever of them the run has `seen`.

    With two classes in the pool, a decision function stays one score, which speaks for the second class.
    """
    scores, seen = np.asarray(scores), plain_array(seen, "classes_")
    is_one_score = scores.ndim == 1
    if is_one_score and len(classes) <= 2 and len(seen) == 2:
        return scores if seen[1] == classes[-1] else -scores
    if is_one_score and len(seen) <= 2:
        # The score is the log-odds of the second class seen. A lone class has no rival.
        scores = np.stack([-scores, scores], 1) / 2 if len(seen) == 2 else np.zeros((len(scores), 1))
    if scores.shape[1:] != (len(seen),):
        return scores

    columns = np.full((len(scores), len(classes)), UNSEEN_SCORES[method], np.result_type(scores, np.float32))
    in_pool = np.isin(seen, classes)  # A frozen estimator may know classes that the pool lacks.
    columns[:, classes.searchsorted(seen[in_pool])] = scores[:, in_pool]
    return columns[:, 1] - columns[:, 0] if is_one_score and len(classes) == 2 else columns


def features_of(samples: PyTree) -> ArrayInput:
    """The x of samples (x, y) or x."""
    return samples[0] if isinstance(samples, tuple) else samples


@dataclasses.dataclass(frozen=True)
class OneMethod:
    """A `predict` that gives the output of one method.

    Attributes:
        classes: those of the whole pool, for each column of the labels.
        second_column: of two classes' probabilities, give the second alone.
    """

    method: str
    classes: tuple[Classes, ...]
    second_column: bool = False

    @property
    def named(self) -> str:
        """The method that is a part of the learner, as in `SeveralMethods`."""
        return self.method

    def _of_several_outputs(
        self, scores: list[ArrayInput], seen: list[ArrayInput]
    ) -> Float[np.ndarray, "samples outputs classes"]:
        """An output with fewer classes than another is padded as with classes that were never seen."""
        most = max(map(len, self.classes))
        stacked = np.full((len(scores[0]), len(scores), most), UNSEEN_SCORES[self.method])
        for output, classes in enumerate(self.classes):
            stacked[:, output, : len(classes)] = _by_class(self.method, scores[output], seen[output], classes)
        return stacked

    def __call__(self, fitted: Estimator, samples: PyTree) -> PyTree:
        outputs = getattr(fitted, self.method)(features_of(samples))
        seen = getattr(fitted, "classes_", None) if self.method in UNSEEN_SCORES else None
        if seen is None or not self.classes:
            return outputs
        if isinstance(outputs, list):  # A classifier of several outputs gives an array for each.
            return self._of_several_outputs(outputs, seen)
        if len(self.classes) > 1:
            return outputs
        columns = _by_class(self.method, outputs, seen, self.classes[0])
        return columns[:, 1] if self.second_column and columns.shape[1:] == (2,) else columns


@dataclasses.dataclass(frozen=True)
class SeveralMethods:
    """A `predict` that gives a dict of outputs, by the name of their method.

    Attributes:
        needed: the methods that a study's measures read.
        spare: methods that are only kept for later. One that fails in a run, or is too wide, gives NaN.
        classes: as in `OneMethod`.
        ranks: whether the first measure ranks the samples by one score.
        named: the method that the user named, which is then a part of the learner.
    """

    needed: tuple[str, ...]
    spare: tuple[str, ...]
    classes: tuple[Classes, ...]
    ranks: bool = False
    named: str | None = None

    def _spare_output(self, method: str, fitted: Estimator, samples: PyTree) -> PyTree:
        rows = count_samples(samples)
        shape: tuple[int, ...] = (rows, 1) if method == "transform" else (rows,)
        has_class_columns = method in UNSEEN_SCORES and len(self.classes) == 1
        if has_class_columns and (method != "decision_function" or len(self.classes[0]) != 2):
            shape = (rows, len(self.classes[0]))
        with contextlib.suppress(Exception):  # No measure reads it, so it must not stop the study.
            outputs = OneMethod(method, self.classes)(fitted, samples)
            if method == "transform":
                is_usable = len(outputs.shape) == 2 and outputs.shape[1] <= _WIDEST_SPARE
            else:
                is_usable = not has_class_columns or outputs.shape == shape
            if is_usable:
                return outputs
        return np.full(shape, np.nan, np.float32)

    def __call__(self, fitted: Estimator, samples: PyTree) -> dict[str, PyTree]:
        def copied() -> PyTree:  # A step with `copy=False` writes to what it is given.
            return take(samples, np.arange(count_samples(samples)))

        outputs = {method: OneMethod(method, self.classes)(fitted, copied()) for method in self.needed}
        return outputs | {method: self._spare_output(method, fitted, copied()) for method in self.spare}

    def like_stored(self, names: Collection[str]) -> OneMethod | SeveralMethods:
        """The `predict` whose outputs have the names of those in a folder, so that runs can join them."""
        if "outputs" in names and len(self.needed) == 1:
            return OneMethod(self.needed[0], self.classes, second_column=self.ranks)
        stored = dict.fromkeys(name.split(".")[1] for name in names if name.startswith("outputs."))
        if lacking := [method for method in self.needed if method not in stored]:
            raise ValueError(
                f"The measures need the estimator's {' and '.join(lacking)}, but its stored runs have "
                f"{', '.join(stored) or 'one array'} alone. Give the learner a new name, or choose another "
                "`out`."
            )
        return dataclasses.replace(self, spare=tuple(name for name in stored if name not in self.needed))
