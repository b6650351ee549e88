"""A scikit-learn estimator as a `fit` and a `predict`. scikit-learn is imported only once one is given."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

from genbound_jax.reading.labels import classes_of, labels_in
from genbound_jax.reading.parts import count_samples
from genbound_jax.support.arrays import ArrayInput
from genbound_jax.training.estimator_methods import (
    UNSEEN_SCORES,
    Classes,
    Estimator,
    MethodChoices,
    OneMethod,
    SeveralMethods,
    features_of,
    is_estimator,
    offered_methods,
    scores_pairs_of_classes,
    with_params,
)
from genbound_jax.training.python_run import Refusal

if TYPE_CHECKING:
    from jaxtyping import PyTree


_USUAL_METHODS = ("predict", "predict_proba", "decision_function", "transform")


def _tags(estimator: Estimator) -> Any:
    """scikit-learn's tags of an estimator. One that merely has the interface gets the default ones."""
    from sklearn.base import BaseEstimator
    from sklearn.utils import get_tags

    try:
        return get_tags(estimator)
    except AttributeError:
        return get_tags(BaseEstimator())


def _unseeded(value: Any) -> Iterator[Any]:
    """The estimators and splitters within a value whose `random_state` is None. Frozen ones are left out."""
    from sklearn.frozen import FrozenEstimator

    if isinstance(value, FrozenEstimator | type):
        return
    if is_estimator(value):
        settings = value.get_params(deep=False)
        if settings.get("random_state", 0) is None:
            yield value
        yield from _unseeded(settings)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from _unseeded(value.tolist())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _unseeded(item)
    elif hasattr(value, "get_n_splits") and getattr(value, "random_state", 0) is None:
        yield value


class _Seeds(NamedTuple):
    """Where an estimator has a `random_state` that is None. Finding out takes as long as a small fit.

    Attributes:
        names: those that `set_params` reaches.
        has_others: whether a splitter, or an estimator in a search's grid, has one too.
    """

    names: list[str]
    has_others: bool

    @classmethod
    def of(cls, estimator: Estimator) -> _Seeds:
        settings = estimator.get_params().items()
        names = sorted(name for name, value in settings if name.endswith("random_state") and value is None)
        seeded = with_params(estimator, dict.fromkeys(names, 0))
        return cls(names, bool(list(_unseeded(seeded))))

    def copy_of(self, estimator: Estimator, seed: int) -> Estimator:
        """An unfitted copy, in which each has its own number: seed, seed + 1, ..."""
        seeded = with_params(estimator, {name: (seed + step) % 2**31 for step, name in enumerate(self.names)})
        for step, part in enumerate(_unseeded(seeded) if self.has_others else (), len(self.names)):
            part.random_state = (seed + step) % 2**31
        return seeded


def _asks_for_groups(estimator: Estimator) -> bool:
    """Whether `fit` would hand `groups` on to a splitter, such as GroupKFold, or to a step that asks."""
    from sklearn import config_context
    from sklearn.utils.metadata_routing import get_routing_for_object

    settings = estimator.get_params(deep=False)
    splitter = get_routing_for_object(settings.get("cv"))
    if "groups" in inspect.signature(estimator.fit).parameters and splitter.consumes("split", ["groups"]):
        return True  # A search of another library, which may know nothing of routing.
    with config_context(enable_metadata_routing=True):
        try:
            return bool(get_routing_for_object(estimator).consumes("fit", ["groups"]))
        except Exception:  # Some estimators offer no routing, and each says so in its own way.
            return False


@dataclasses.dataclass(frozen=True)
class EstimatorFit:
    """The `fit` of an estimator.

    Attributes:
        classes: a classifier's classes in the whole pool.
        pairwise: whether x is a precomputed kernel or distance matrix. A run then gets the columns of its
            training samples alone.
    """

    estimator: Estimator
    classes: Classes | None
    pairwise: bool
    seeds: _Seeds

    @property
    def takes_groups(self) -> bool:
        """Whether a run must give it the group of each training sample, if the design has groups."""
        return _asks_for_groups(self.estimator)

    def __call__(self, seed: int, train: PyTree, groups: Int[np.ndarray, " size"] | None = None) -> Estimator:
        from sklearn import config_context

        fitted = self.seeds.copy_of(self.estimator, seed)
        arguments: tuple[ArrayInput, ...] = train if isinstance(train, tuple) else (train,)
        try:
            if groups is None:
                fitted.fit(*arguments)
            else:
                with config_context(enable_metadata_routing=True):
                    fitted.fit(*arguments, groups=groups)
        except ValueError as error:
            self._check_groups(error)
            self._check_classes(train, error)
            raise
        return fitted

    def _check_groups(self, error: ValueError) -> None:
        """Says so if the fit failed because a splitter got no groups."""
        if "'groups' parameter should not be None" not in str(error):
            return
        name = type(self.estimator).__name__
        if self.takes_groups:
            raise Refusal(
                f"This {name} splits by groups, but the design has none. Give `groups`, or use a splitter "
                "that needs none."
            ) from error
        raise Refusal(
            f"This {name} has a splitter that needs groups, but scikit-learn cannot hand them on to it. Use "
            "a splitter that needs none, or write a `fit` that splits the training half itself."
        ) from error

    def _check_classes(self, train: PyTree, error: ValueError) -> None:
        """Says so if a class that the training half lacks may be why the fit failed."""
        seen = None if self.classes is None else classes_of(train)
        if self.classes is None or seen is None or "class" not in str(error):
            return
        if lacking := np.setdiff1d(self.classes, seen).tolist():
            raise Refusal(
                f"This training half has no sample of the classes {lacking[:10]}, and "
                f"{type(self.estimator).__name__} could not be fitted to it. Raise n, merge or drop rare "
                f"classes, or write a `fit` that handles such a half. The estimator said: {error}"
            ) from error


def _checked_fit(estimator: Estimator, data: PyTree) -> EstimatorFit:
    """The estimator's `fit`, unless the data cannot be given to it."""
    template = with_params(estimator, {})
    if isinstance(data, Mapping) or (isinstance(data, tuple) and len(data) > 2):
        raise ValueError(
            f"An estimator needs `data` to be (x, y) or x, but it is a {type(data).__name__} of {len(data)}. "
            "For anything else, write a `fit` and a `predict`."
        )
    tags = _tags(template)
    shape = getattr(features_of(data), "shape", None)
    if tags.input_tags.pairwise and shape != (count_samples(data),) * 2:
        raise ValueError(
            f"{type(estimator).__name__} takes a precomputed kernel or distances, so x must be a square "
            f"array with a row and a column for each sample, but its shape is {shape}."
        )
    classes = classes_of(data) if tags.estimator_type == "classifier" else None
    return EstimatorFit(template, classes, tags.input_tags.pairwise, _Seeds.of(template))


class _Offer:
    """The methods of one estimator that can be used on some data."""

    def __init__(self, fit: EstimatorFit, names: tuple[str, ...]) -> None:
        self._name = type(fit.estimator).__name__
        self.methods = offered_methods(fit.estimator, dict.fromkeys((*names, *_USUAL_METHODS)))
        has_many_classes = fit.classes is not None and len(fit.classes) > 2
        self._scores_pairs = has_many_classes and scores_pairs_of_classes(fit.estimator)
        if self._scores_pairs and "decision_function" in self.methods:
            self.methods.remove("decision_function")

    def first_of(self, wanted: tuple[str, ...]) -> str:
        """The first of the wanted methods that there is, or the only method if none is named."""
        if not wanted:
            return self._only_method()
        if found := [name for name in wanted if name in self.methods]:
            return found[0]
        if self._scores_pairs and "decision_function" in wanted:
            raise ValueError(
                f"The decision_function of this {self._name} has a column for each pair of classes, not for "
                "each class. Set decision_function_shape='ovr', or use its method predict."
            )
        raise ValueError(
            f"{self._name} has no method {' or '.join(wanted)}, or a search may choose a step without it. "
            "Give `predict` as the name of one that it has, or as a function of (fitted, samples)."
        )

    def _only_method(self) -> str:
        usual = [name for name in _USUAL_METHODS if name in self.methods]
        if len(usual) <= 1:
            return self.first_of(_USUAL_METHODS)
        raise ValueError(
            f"A loss of your own does not say which output of {self._name} it reads: {', '.join(usual)}. "
            f"Give the learner as (estimator, {usual[1]!r}), or give `output={usual[1]!r}`, with the method "
            "that you mean."
        )


def _classes_by_column(data: PyTree, methods: tuple[str, ...]) -> tuple[Classes, ...]:
    """The classes in each column of the labels, if one of the methods scores classes."""
    labels = labels_in(data) if UNSEEN_SCORES.keys() & set(methods) else None
    return () if labels is None else tuple(map(np.unique, labels.reshape(len(labels), -1).T))


def _predict_for_study(
    fit: EstimatorFit, method: str | None, data: PyTree, wanted: MethodChoices
) -> SeveralMethods:
    choices = ((method,),) if method else wanted.methods
    offer = _Offer(fit, sum(choices, ()))
    needed = tuple(dict.fromkeys(map(offer.first_of, choices)))
    worth_keeping = _USUAL_METHODS if fit.classes is not None else ("predict", "transform")
    keeps_more = wanted.keep_all and not method
    spare = tuple(
        name for name in worth_keeping if keeps_more and name in offer.methods and name not in needed
    )
    ranks = not method and choices[0][:1] == ("decision_function",)
    return SeveralMethods(needed, spare, _classes_by_column(data, needed + spare), ranks, method)


def functions_of(
    estimator: Estimator,
    predict: Callable[..., PyTree] | str | None,
    data: PyTree,
    reads: MethodChoices | None,
) -> tuple[EstimatorFit, Callable[..., PyTree]]:
    """The `fit` and `predict` of an estimator, checked as far as can be before any training.

    Args:
        estimator: it is copied, never changed.
        predict: a function of (fitted, samples), a method's name, or None to choose the method.
        data: the whole pool, (x, y) or x.
        reads: what a study wants, which then gets a dict of outputs by method. A sweep gives None, and gets
            one array: that of `predict`, or else that of `transform`.
    """
    fit = _checked_fit(estimator, data)
    if callable(predict):
        return fit, predict
    if reads:
        return fit, _predict_for_study(fit, predict, data, reads)
    choice = (predict,) if predict else ("predict", "transform")
    method = _Offer(fit, choice).first_of(choice)
    return fit, OneMethod(method, _classes_by_column(data, (method,)))
