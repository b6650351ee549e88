"""The built-in tasks by name, with the defaults of each. Nothing here imports JAX, so help is instant."""

from __future__ import annotations

import importlib
import math
from typing import TYPE_CHECKING, Any, Literal, cast

from genbound_jax.storage.run_folder import TUNED
from genbound_jax.support.arrays import check_count
from genbound_jax.tasks.flags import ResolvedFlags, RunFlags, values

if TYPE_CHECKING:
    from genbound_jax.tasks.task import Task

TaskName = Literal["synthetic", "table", "mnist", "cifar10", "clip"]

# What a task does not set here has its default in `ResolvedFlags`.
_SMALL: dict[str, dict[str, object]] = {
    "synthetic": {"n": (20, 40, 60, 80, 100), "m": (1, 2, 3, 4), "epochs": 200, "learning_rate": 0.01},
    "table": {"m": (1, 2), "epochs": 200, "batch_size": 32},
    "mnist": {
        "data": "tfds:mnist",
        "n": (75, 250, 1000),
        "m": (1, 2),
        "epochs": 40,
        "batch_size": 128,
    },
    "cifar10": {
        "data": "tfds:cifar10",
        "n": (100, 250, 500),
        "epochs": 15,
        "optimizer": "sgd",
        "learning_rate": 0.01,
        "checkpoint": "microsoft/resnet-50",
    },
    "clip": {
        "n": (60, 120, 240),
        "epochs": 20,
        "learning_rate": 5e-5,
        "checkpoint": "openai/clip-vit-base-patch32",
    },
}
# A task with a large network makes fewer runs, and one with a checkpoint starts from frozen features.
_FEW_RUNS: dict[str, object] = {"k1": 1, "k2": 20}
_PRETRAINED = _FEW_RUNS | {"m": (2,), "batch_size": 64, "backbone": "frozen"}
_BY_NETWORK = {"mnist": _FEW_RUNS, "cifar10": _PRETRAINED, "clip": _PRETRAINED}
_PAPER: dict[str, dict[str, object]] = {
    "mnist": {"n": (75, 250, 1000, 4000), "m": (2,), "k1": 5, "k2": 30, "epochs": 100},
    "cifar10": {"n": (1000, 5000, 20000), "k2": 40, "epochs": 40, "backbone": "full"},
    "clip": {"n": (1000, 4000, 15000), "k2": 40, "epochs": 40, "batch_size": 512, "backbone": "full"},
}
# The flags that only some tasks read. Given to another, they would silently do nothing.
_OF_LABELLED = ("data", "label_noise", "classes")
_OWN_FLAGS = {
    "synthetic": ("label_noise",),
    "table": (*_OF_LABELLED, "label", "ignore", "keep", "groups", "decimal", "encoding"),
    "mnist": (*_OF_LABELLED, "sgld_noise"),
    "cifar10": (*_OF_LABELLED, "backbone", "checkpoint"),
    "clip": ("data", "backbone", "checkpoint", "encoding", "images"),
}


def _defaults(task: str, flags: RunFlags) -> dict[str, object]:
    paper = flags.scale == "paper"
    defaults = _BY_NETWORK.get(task, {}) | _SMALL[task]
    if paper:
        defaults |= _PAPER.get(task, {})
    if flags.optimizer == "sgld" and task == "mnist":
        defaults |= {"n": (4000,) if paper else (500,), "m": (2,), "epochs": 40, "report_every": 4}
        defaults |= {"batch_size": 100, "learning_rate": 0.004}
    elif flags.optimizer == "sgld":
        defaults |= {"learning_rate": 0.1, "noise_std": 0.01}
    if flags.checkpoint == "random":
        defaults |= {"backbone": "full", "learning_rate": 0.001}
    if flags.loss and not flags.m:
        from genbound_jax.losses.builtin import default_sizes  # This loads JAX.

        defaults |= {"m": default_sizes(flags.loss, cast(tuple[int, ...], defaults["m"]))}
    return defaults


def _check_applicable(task: str, flags: RunFlags) -> None:
    given = [name for name, value in values(flags, RunFlags).items() if value != getattr(RunFlags, name)]
    for name in given:
        tasks = [each for each, own in _OWN_FLAGS.items() if name in own]
        if tasks and task not in tasks:
            raise ValueError(f"`{name}` is for {', '.join(tasks)}, not {task}. Leave it out.")
    if flags.optimizer != "sgld" and {"noise_std", "sgld_noise", "track_every"} & set(given):
        raise ValueError("`noise_std`, `sgld_noise` and `track_every` need `optimizer='sgld'`.")
    if flags.optimizer == "sgld" and task in ("cifar10", "clip"):
        raise ValueError(f"`optimizer='sgld'` is for synthetic, table and mnist, not {task}.")


def _check_values(flags: ResolvedFlags) -> None:
    check_count("`seed`", flags.seed, 0, 2**32 - 1)
    if flags.grid is not None:
        check_count("`grid`", flags.grid, 2, 17)
    for m in flags.m:
        check_count("`m`", m, 1)
    least = {"epochs": 1, "report_every": 1, "batch_size": 2, "track_every": 1, "chunk_size": 1}
    for name, low in least.items():
        if getattr(flags, name) is not None:
            check_count(f"`{name}`", getattr(flags, name), low, 10**6)
    for name in ("learning_rate", "noise_std"):
        value = getattr(flags, name)
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"`{name}` must be positive, but is {value}.")
    if not 0 <= flags.label_noise <= 1:
        raise ValueError(f"`label_noise` is a chance from 0 to 1, but is {flags.label_noise}.")


def with_defaults(task: str, flags: RunFlags) -> ResolvedFlags:
    """The flags with the task's defaults for those left out, checked before any data is read."""
    _check_applicable(task, flags)
    given = {name: value for name, value in values(flags, RunFlags).items() if value not in (None, ())}
    chosen: dict[str, Any] = _defaults(task, flags) | given | {"varied": {}}

    # A hyper-parameter may have several values. The first is the flag's own, and all go into `varied`.
    for name in filter(given.get, TUNED):
        distinct = tuple(dict.fromkeys(given[name]))
        chosen[name] = distinct[0]
        if len(distinct) > 1:
            chosen["varied"][name] = distinct
    for name in ("n", "m"):
        chosen[name] = tuple(sorted(set(chosen.get(name, ()))))

    resolved = ResolvedFlags(**chosen)
    if resolved.data is None and task != "synthetic":
        raise ValueError(f"The {task} task needs your data. Give it as `data=PATH`.")
    for variant in resolved.variants():
        _check_values(variant)
    return resolved


def load_task(name: str, flags: RunFlags) -> Task:
    """A built-in task with its data."""
    resolved = with_defaults(name, flags)
    module = importlib.import_module(f"genbound_jax.tasks.{name}")
    return getattr(module, name.capitalize())(resolved)
