"""Giving a learner its hyper-parameters. In JAX floats are arguments, so a new value compiles nothing."""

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
from genbound_jax.studies.grid import Variant, takes
from genbound_jax.studies.tracking import with_tracking
from genbound_jax.training.chunks import Mapped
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

# From a function, and the names of the hyper-parameters that it takes, to the function with their values.
_Bind = Callable[[Function, list[str]], Function]


def _call(
    fixed: dict[str, object], function: Function, traced: dict[str, float], *arguments: PyTree
) -> PyTree:
    return function(*arguments, **fixed, **traced)


def _is_traceable(value: object) -> bool:
    """Whether a value means the same when it is traced. Then `10 ** -2` is 0, and so is 1e-50."""
    limits = np.finfo(np.float32)
    return type(value) is float and (value == 0 or float(limits.tiny) <= abs(value) <= float(limits.max))


def _fixed_settings(variant: Variant, traced: Collection[str]) -> str:
    """What tells a variant's program from those of its learner's other variants."""
    fixed = [name for name in variant.values if name not in traced]
    return repr([(name, type(variant.values[name]), variant.shown[name]) for name in fixed])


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
        def bound(role: str, part: object) -> Function:
            names = [name for name in variant.values if takes(part, name, any_keyword=role != "predict")]
            return bind(checked_function(role, part), names)

        if (len(variant.parts) == 3) != bool(self.epochs):
            raise ValueError(
                "`epochs` goes with learners (init, train_epoch, predict), and they with it, but "
                f"{variant.name} has {len(variant.parts)} parts and `epochs` is {list(self.epochs) or None}."
            )
        if self.epochs:
            init, train_epoch, predict = map(bound, ("init", "train_epoch", "predict"), variant.parts)
            return with_tracking(
                Learner(init, train_epoch, predict, self.epochs), variant.parts, variant.values
            )
        first, second = variant.parts
        if not is_estimator(first):
            learner = Learner(bound("fit", first), None, bound("predict", second))
            return with_tracking(learner, variant.parts, variant.values)
        own = {name: value for name, value in variant.values.items() if name in first.get_params()}
        tuned = with_params(first, own)
        method = second if isinstance(second, str | None) else bound("predict", second)
        fit, predict = fit_and_predict(tuned, method, self.data, self.reads)
        return Learner(fit, None, predict)

    def _shared(self, function: Function) -> Partial:
        """One pytree for a function, however many variants call it."""
        if id(function) not in self._functions:
            self._functions[id(function)] = as_partial(function)
        return self._functions[id(function)]

    def _mapped(self, variant: Variant, design: Design, traced: Collection[str]) -> Mapped:
        """The trainer whose program takes the hyper-parameters named in `traced` as arguments."""

        def bind(function: Function, names: list[str]) -> Function:
            fixed = {name: variant.values[name] for name in names if name not in traced}
            arguments = {name: variant.values[name] for name in names if name in traced}
            which = (id(function), _fixed_settings(variant, traced))
            caller = self._callers.setdefault(which, devices.fresh(functools.partial(_call, fixed)))
            return Partial(caller, self._shared(function), arguments)

        learner = self._learner(variant, bind)
        if learner.summarize:
            learner = learner._replace(summarize=self._shared(learner.summarize))
        return mapped_trainer(self.key, learner, self.data, design, self.chunk_size)

    def _with_most_traced(self, variant: Variant, design: Design) -> Mapped:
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

        def bind(function: Function, names: list[str]) -> Function:
            return functools.partial(function, **{name: variant.values[name] for name in names})

        learner = self._learner(variant, bind)
        return looped_trainer(self.key, learner, self.data, design, self.chunk_size)
