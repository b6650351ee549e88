"""SGLD in a study. A learner asks for the held-out half by name, and its runs keep their information."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jaxtyping import PyTree, Shaped

from genbound_jax.report import Report
from genbound_jax.studies.grid import arguments_of
from genbound_jax.training.python_run import Learner

_HELD_OUT = "held_out"
# How many arguments come before it in fit(key, train), init(key, train) and train_epoch(key, state, train).
_PLACES = (2, 3)


def _information(state: PyTree) -> dict[str, object]:
    from genbound_jax.langevin.information import sgld_information  # Other learners need not wait for optax.

    return sgld_information(state)._asdict()


def with_tracking(learner: Learner, parts: Sequence[object], hyper_parameters: Collection[str]) -> Learner:
    """The learner, with the held-out half and a summary of SGLD's information if it asks for `held_out`.

    Args:
        learner: with its hyper-parameters bound.
        parts: the user's own (fit, predict) or (init, train_epoch, predict).
        hyper_parameters: the names of the arguments that the study gives values to.
    """
    training = [[each.name for each in arguments_of(function)] for function in parts[:-1]]
    if _HELD_OUT in hyper_parameters or not any(_HELD_OUT in names for names in training):
        return learner
    for names, place in zip(training, _PLACES, strict=False):
        if names[place : place + 1] != [_HELD_OUT]:
            raise ValueError(
                "To get the held-out half, write fit(key, train, held_out, ...), or both "
                "init(key, train, held_out, ...) and train_epoch(key, state, train, held_out, ...). "
                f"One of the functions takes ({', '.join(names)})."
            )
    return learner._replace(held_out=True, summarize=_information)


def with_tracked_bounds(
    report: Report, tracked: Mapping[str, Shaped[np.ndarray, "k1 k2"]], fitted_numbers: int
) -> Report:
    """The report with SGLD's bounds, from each form of the information as the runs stored it."""
    from genbound_jax.langevin.bounds import with_sgld_bounds
    from genbound_jax.langevin.information import SGLDInformation

    information = SGLDInformation._make(tracked[name] for name in SGLDInformation._fields)
    return with_sgld_bounds(report, information, fitted_numbers=fitted_numbers)
