"""From a study's variants to trainers. In JAX floats are arguments, so a new value compiles nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection

import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree

from genbound_jax import devices
from genbound_jax.design import Design, Key
from genbound_jax.studies.variants import Variant, arguments_of, takes
from genbound_jax.training.estimator_methods import MethodChoices, is_estimator, with_params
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

# From a function, and the values of the hyper-parameters that it takes, to the function with those.
_Bind = Callable[[Function, dict[str, object]], Function]


def _information(state: PyTree) -> dict[str, object]:
    from genbound_jax.langevin.information import sgld_information  # Other learners need not wait for optax.

    return sgld_information(state)._asdict()


def _with_tracking(learner: Learner, variant: Variant) -> Learner:
    """The learner, with the held-out half and a summary of SGLD's information if it asks for `held_out`."""
    training = [[each.name for each in arguments_of(function)] for function in variant.parts[:-1]]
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
            return {name: value for name, value in variant.values.items() if takes(parts, place, name)}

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
