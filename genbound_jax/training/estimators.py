"""A scikit-learn estimator as a `fit` and a `predict`. scikit-learn is imported only once one is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol, Self, TypeGuard

import numpy as np
from jaxtyping import Shaped

from genbound_jax.support.arrays import ArrayInput
from genbound_jax.training.python_data import labels_in

if TYPE_CHECKING:
    from jaxtyping import PyTree

# What each method gives a class that the training half did not have.
_UNSEEN = {"predict_proba": 0.0, "predict_log_proba": -np.inf, "decision_function": -np.inf}
# The methods that can give each kind of output, the best first.
_METHODS = {
    "classes": ("predict",),
    "scores": ("decision_function", "predict_proba", "predict"),
    "embeddings": ("transform",),
}


class Estimator(Protocol):
    """scikit-learn's interface, which XGBoost, LightGBM and skorch also have."""

    def fit(self, *data: ArrayInput) -> object: ...

    def get_params(self, deep: bool = True) -> dict[str, object]: ...

    def set_params(self, **params: object) -> Self: ...


def is_estimator(learner: object) -> TypeGuard[Estimator]:
    """Whether a learner has that interface."""
    return hasattr(learner, "fit") and hasattr(learner, "get_params")


def with_params(estimator: Estimator, params: Mapping[str, object]) -> Estimator:
    """An unfitted copy, with some hyper-parameters changed."""
    if isinstance(estimator, type):
        raise ValueError(f"An estimator must be an instance, not a class. Give {estimator.__name__}().")
    from sklearn.base import clone

    return clone(estimator).set_params(**clone(dict(params), safe=False))


def _arguments(samples: PyTree) -> tuple[ArrayInput, ...]:
    return samples if isinstance(samples, tuple) else (samples,)


@dataclasses.dataclass(frozen=True)
class _Fit:
    estimator: Estimator

    def __call__(self, seed: int, train: PyTree) -> Estimator:
        settings = self.estimator.get_params().items()
        unseeded = [name for name, value in settings if name.endswith("random_state") and value is None]
        # Two steps of a pipeline must not draw the same numbers.
        seeds = {name: (seed + step) % 2**31 for step, name in enumerate(sorted(unseeded))}
        fitted = with_params(self.estimator, seeds)
        fitted.fit(*_arguments(train))
        return fitted


@dataclasses.dataclass(frozen=True)
class _Predict:
    """Scores get a column for each of `classes`, whichever of them a run has seen."""

    method: str
    classes: Shaped[np.ndarray, " classes"] | None
    one_score: bool

    def __call__(self, fitted: Estimator, samples: PyTree) -> ArrayInput:
        outputs = getattr(fitted, self.method)(_arguments(samples)[0])
        seen = getattr(fitted, "classes_", None)
        if self.classes is None or seen is None or np.shape(outputs)[1:] != (len(seen),):
            return outputs
        columns = np.full((len(outputs), len(self.classes)), _UNSEEN[self.method], np.asarray(outputs).dtype)
        columns[:, self.classes.searchsorted(np.asarray(seen, self.classes.dtype))] = outputs
        return columns[:, 1] if self.one_score and len(self.classes) == 2 else columns


def functions_of(
    estimator: Estimator, predict: Callable[..., PyTree] | str | None, data: PyTree, reads: str | None
) -> tuple[Callable[..., PyTree], Callable[..., PyTree]]:
    """`predict` is a function, a method's name, or None for the method that gives what a loss `reads`."""
    fit = _Fit(with_params(estimator, {}))
    if isinstance(data, Mapping) or len(_arguments(data)) > 2:
        raise ValueError(
            f"An estimator needs `data` to be (x, y) or x, but it is a {type(data).__name__} of {len(data)}. "
            "For anything else, write a `fit` and a `predict`."
        )
    if callable(predict):
        return fit, predict
    labels = labels_in(data)
    classes = None if labels is None else np.unique(labels)
    if reads == "scores" and classes is not None and len(classes) > 2:
        reads = "classes"  # There is then no single score but the predicted label.
    wanted = (predict,) if predict else _METHODS.get(reads or "", ("predict", "transform"))
    offered = [name for name in wanted if hasattr(estimator, name)]
    if not offered:
        raise ValueError(
            f"{type(estimator).__name__} has no method {' or '.join(wanted)}. "
            "Give `predict` as the name of one that it has, or as a function of (fitted, samples)."
        )
    return fit, _Predict(offered[0], classes if offered[0] in _UNSEEN else None, reads == "scores")
