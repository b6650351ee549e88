"""Giving a learner its hyper-parameters. In JAX numbers are arguments, so a new value compiles nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree

from genbound_jax.design import Design, Key
from genbound_jax.studies.grid import Variant, takes
from genbound_jax.training.chunks import Mapped
from genbound_jax.training.estimators import is_estimator, with_params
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

# From a function, and the names of the hyper-parameters that it takes, to the function with their values.
_Bind = Callable[[Function, list[str]], Function]


def _call(fixed: dict[str, object], function: Function, traced: PyTree, *arguments: PyTree) -> PyTree:
    return function(*arguments, **fixed, **traced)


def _is_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**31)


class Trainers:
    """Makes the trainer of each variant of a study. `reads` is the kind of output that its loss needs."""

    def __init__(
        self,
        key: Key,
        data: PyTree,
        variants: Sequence[Variant],
        *,
        epochs: tuple[int, ...],
        jit: bool,
        reads: str | None,
        chunk_size: int | None,
    ) -> None:
        self._key, self._data, self._epochs = key, data, epochs
        self._jit, self._reads, self._chunk_size = jit, reads, chunk_size
        # Among floats, a 0 or a 1 is a float too.
        self._floats = {
            name for each in variants for name, value in each.values.items() if type(value) is float
        }
        self._traceable: dict[str, set[str]] = {}
        self._callers: dict[object, tuple[Function, Partial]] = {}

    def _learner(self, variant: Variant, bind: _Bind) -> Learner:
        def bound(role: str, part: object) -> Function:
            names = [name for name in variant.values if takes(part, name, any_keyword=role != "predict")]
            return bind(checked_function(role, part), names)

        if (len(variant.parts) == 3) != bool(self._epochs):
            raise ValueError(
                "`epochs` goes with learners (init, train_epoch, predict), and they with it, but "
                f"{variant.name} has {len(variant.parts)} parts and `epochs` is {list(self._epochs) or None}."
            )
        if self._epochs:
            init, train_epoch, predict = map(bound, ("init", "train_epoch", "predict"), variant.parts)
            return Learner(init, train_epoch, predict, self._epochs)
        first, second = variant.parts
        if not is_estimator(first):
            return Learner(bound("fit", first), None, bound("predict", second))
        tuned = with_params(
            first, {name: value for name, value in variant.values.items() if name in first.get_params()}
        )
        method = second if isinstance(second, str | None) else bound("predict", second)
        fit, predict = fit_and_predict(tuned, method, self._data, self._reads)
        return Learner(fit, None, predict)

    def _mapped(self, variant: Variant, design: Design, traced: Collection[str]) -> Mapped:
        def number(name: str) -> PyTree:
            return np.asarray(variant.values[name], float if name in self._floats else int)

        def bind(function: Function, names: list[str]) -> Function:
            fixed = {name: variant.values[name] for name in names if name not in traced}
            # JAX knows a function by its identity, so variants that can share a program share these objects.
            which = (id(function), *((name, repr(variant.shown[name])) for name in fixed))
            caller, tree = self._callers.setdefault(
                which, (functools.partial(_call, fixed), as_partial(function))
            )
            return Partial(caller, tree, {name: number(name) for name in names if name in traced})

        learner = self._learner(variant, bind)
        return mapped_trainer(self._key, learner, self._data, design, self._chunk_size)

    def _with_most_traced(self, variant: Variant, design: Design) -> Mapped:
        """Numbers are traced unless the learner needs their values, as it does for a width or in an `if`."""
        numbers = [name for name, value in variant.values.items() if _is_number(value)]
        if hoped := self._traceable.get(variant.name, set(numbers)).intersection(numbers):
            with contextlib.suppress(Exception):
                return self._mapped(variant, design, hoped)
        trainer = self._mapped(variant, design, ())  # If this fails, the fault is the learner's own.
        if hoped:
            traced = self._traceable[variant.name] = set()
            for name in sorted(numbers):
                with contextlib.suppress(Exception):
                    trainer = self._mapped(variant, design, traced | {name})
                    traced.add(name)
        return trainer

    def of(self, variant: Variant, design: Design) -> Trainer:
        """The trainer of one variant. Estimators are looped whatever `jit` says."""
        if self._jit and not is_estimator(variant.parts[0]):
            return self._with_most_traced(variant, design)

        def bind(function: Function, names: list[str]) -> Function:
            return functools.partial(function, **{name: variant.values[name] for name in names})

        learner = self._learner(variant, bind)
        return looped_trainer(self._key, learner, self._data, design, self._chunk_size)
