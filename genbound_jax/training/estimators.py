"""A scikit-learn estimator as a `fit` and a `predict`. scikit-learn is imported only once one is given."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from genbound_jax.reading.labels import classes_of, labels_in
from genbound_jax.reading.parts import count_samples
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


@dataclasses.dataclass(frozen=True)
class EstimatorFit:
    """The `fit` of an estimator. Where it wants seeds is noted once, which takes as long as a small fit.

    Attributes:
        classes: a classifier's classes in the whole pool.
        pairwise: whether x is a precomputed kernel or distance matrix. A run then gets the columns of its
            training samples alone.
        seed_names: each `random_state` that is None, and that `set_params` reaches.
        has_other_seeds: whether a splitter, or an estimator in a search's grid, has one too.
    """

    estimator: Estimator
    classes: Classes | None
    pairwise: bool
    seed_names: list[str]
    has_other_seeds: bool

    @property
    def takes_groups(self) -> bool:
        """Whether `fit` would hand `groups` on to a splitter, such as GroupKFold, or to a step that asks."""
        from sklearn import config_context
        from sklearn.utils.metadata_routing import get_routing_for_object

        splitter = get_routing_for_object(self.estimator.get_params(deep=False).get("cv"))
        has_argument = "groups" in inspect.signature(self.estimator.fit).parameters
        if has_argument and splitter.consumes("split", ["groups"]):
            return True  # A search of another library, which may know nothing of routing.
        # Some estimators offer no routing, and each says so in its own way.
        with config_context(enable_metadata_routing=True), contextlib.suppress(Exception):
            return bool(get_routing_for_object(self.estimator).consumes("fit", ["groups"]))
        return False

    def _seeded(self, seed: int) -> Estimator:
        """An unfitted copy, in which each missing seed is a number of its own: seed, seed + 1, ..."""
        seeds = (number % 2**31 for number in itertools.count(seed))
        seeded = with_params(self.estimator, {name: next(seeds) for name in self.seed_names})
        for part in _unseeded(seeded) if self.has_other_seeds else ():
            part.random_state = next(seeds)
        return seeded

    def __call__(self, seed: int, train: PyTree, groups: Int[np.ndarray, " size"] | None = None) -> Estimator:
        from sklearn import config_context

        fitted = self._seeded(seed)
        arguments = train if isinstance(train, tuple) else (train,)
        try:
            if groups is None:
                fitted.fit(*arguments)
            else:
                with config_context(enable_metadata_routing=True):
                    fitted.fit(*arguments, groups=groups)
        except ValueError as error:
            self._explain(error, train)
            raise
        return fitted

    def _explain(self, error: ValueError, train: PyTree) -> None:
        """Says so if the fit failed because a splitter got no groups, or perhaps for lack of a class."""
        name = type(self.estimator).__name__
        needs_groups = "'groups' parameter should not be None" in str(error)
        if needs_groups and self.takes_groups:
            raise Refusal(
                f"This {name} splits by groups, but the design has none. Give `groups`, or use a splitter "
                "that needs none."
            ) from error
        if needs_groups:
            raise Refusal(
                f"This {name} has a splitter that needs groups, but scikit-learn cannot hand them on to it. "
                "Use a splitter that needs none, or write a `fit` that splits the training half itself."
            ) from error
        seen = None if self.classes is None else classes_of(train)
        if self.classes is None or seen is None or "class" not in str(error):
            return
        if lacking := np.setdiff1d(self.classes, seen).tolist():
            raise Refusal(
                f"This training half has no sample of the classes {lacking[:10]}, and {name} could not be "
                "fitted to it. Raise n, merge or drop rare classes, or write a `fit` that handles such a "
                f"half. The estimator said: {error}"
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
    settings = template.get_params().items()
    names = sorted(name for name, value in settings if name.endswith("random_state") and value is None)
    others = list(_unseeded(with_params(template, dict.fromkeys(names, 0))))
    return EstimatorFit(template, classes, tags.input_tags.pairwise, names, has_other_seeds=bool(others))


def _scores_pairs(fit: EstimatorFit) -> bool:
    return fit.classes is not None and len(fit.classes) > 2 and scores_pairs_of_classes(fit.estimator)


def _chosen_method(fit: EstimatorFit, offered: list[str], wanted: tuple[str, ...]) -> str:
    """The first of the wanted methods that is offered, or the only usual one if none is named."""
    name = type(fit.estimator).__name__
    usual = [each for each in _USUAL_METHODS if each in offered]
    if not wanted and len(usual) > 1:
        raise ValueError(
            f"A loss of your own does not say which output of {name} it reads: {', '.join(usual)}. Give the "
            f"learner as (estimator, {usual[1]!r}), or give `output={usual[1]!r}`, with the method that you "
            "mean."
        )
    wanted = wanted or _USUAL_METHODS
    if found := [each for each in wanted if each in offered]:
        return found[0]
    if "decision_function" in wanted and _scores_pairs(fit):
        raise ValueError(
            f"The decision_function of this {name} has a column for each pair of classes, not for each "
            "class. Set decision_function_shape='ovr', or use its method predict."
        )
    raise ValueError(
        f"{name} has no method {' or '.join(wanted)}, or a search may choose a step without it. "
        "Give `predict` as the name of one that it has, or as a function of (fitted, samples)."
    )


def _classes_by_column(data: PyTree, methods: tuple[str, ...]) -> tuple[Classes, ...]:
    """The classes in each column of the labels, if one of the methods scores classes."""
    labels = labels_in(data) if UNSEEN_SCORES.keys() & set(methods) else None
    return () if labels is None else tuple(map(np.unique, labels.reshape(len(labels), -1).T))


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
    wanted = reads or MethodChoices((("predict", "transform"),))
    if predict:
        wanted = MethodChoices(((predict,),))
    offered = offered_methods(fit.estimator, set(_USUAL_METHODS).union(*wanted.methods))
    if "decision_function" in offered and _scores_pairs(fit):
        offered.remove("decision_function")
    needed = tuple(dict.fromkeys(_chosen_method(fit, offered, choice) for choice in wanted.methods))
    if reads is None:
        return fit, OneMethod(needed[0], _classes_by_column(data, needed))

    worth_keeping = _USUAL_METHODS if fit.classes is not None else ("predict", "transform")
    others = [name for name in worth_keeping if name in offered and name not in needed]
    spare = tuple(others) if wanted.keep_all else ()
    ranks = not predict and wanted.methods[0][:1] == ("decision_function",)
    return fit, SeveralMethods(needed, spare, _classes_by_column(data, needed + spare), ranks, predict)
