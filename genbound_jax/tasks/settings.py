"""The flags of `genbound run` and `genbound estimate`. Nothing here imports JAX, so help is instant."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Literal

TaskName = Literal["synthetic", "table", "mnist", "cifar10", "clip"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measuring:
    """How outputs become a report. None of this changes what is trained."""

    loss: str | None = None
    """zero_one, pair, triplet, npair, quadruplet, auc, listwise, retrieval or clip. Default: by m."""
    tuples: str = "auto"
    """auto, all, or how many tuples to sample."""
    pool: Literal["none", "supersamples", "all"] = "none"
    """What to add count tables over."""
    estimator: Literal["plugin", "reference"] = "plugin"
    """reference stays above the gap even with unbalanced masks, for a little more bias."""
    bounds: Literal["core", "all"] = "core"
    """Four bounds, or every one that runs can estimate."""
    grid: int = 5
    """Levels for losses that are not 0/1."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """Where and how the work is done. None of this changes a result beyond rounding."""

    cache: bool = True
    """Keep compiled programs in the user's cache folder."""
    distributed: bool = False
    """Join the other hosts of a Slurm or TPU job, or those at --coordinator."""
    coordinator: str | None = None
    """HOST:PORT of process 0, where no scheduler tells it."""
    processes: int | None = None
    """The number of processes, with --coordinator."""
    process_id: int | None = None
    """This process's number, with --coordinator."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """What is trained. A run folder keeps these. Those left out take the task's defaults."""

    data: str | None = None
    """A file, a folder, or tfds:NAME."""
    n: tuple[int, ...] = ()
    """Sizes of the training set."""
    m: tuple[int, ...] = ()
    """Samples in a loss."""
    k1: int | None = None
    """Supersamples."""
    k2: int | None = None
    """Masks for each supersample."""
    epochs: int | None = None
    """Passes over the training set."""
    seed: int = 0
    """For data, masks and training."""
    scale: Literal["small", "paper"] = "small"
    """small suits 2 cores; paper has the published settings, for an accelerator."""
    masks: Literal["antithetic", "independent"] = "antithetic"
    """Antithetic masks come in complementary pairs."""
    report_every: int | None = None
    """Also give a report after every so many epochs."""
    optimizer: Literal["adam", "sgd", "sgld"] | None = None
    """sgld also tracks information, for bounds on the weights."""
    learning_rate: float | None = None
    """The step size, or the start of its schedule."""
    batch_size: int | None = None
    """Samples in a step; anchors, for synthetic and table."""
    noise_std: float | None = None
    """SGLD's noise. For mnist it replaces the published schedule."""
    sgld_noise: Literal["textbook", "authors"] = "textbook"
    """mnist's schedule: sqrt(2 eta / beta), or that over beta as in the paper's code."""
    track_every: int = 1
    """Track SGLD's information only every so many steps, which makes it an estimate."""
    label_noise: float = 0.0
    """The chance that a label is changed, once, before supersamples are drawn."""
    classes: tuple[str, ...] = ()
    """Labels to keep, or all. mnist keeps 4 and 9 if the data has them."""
    backbone: Literal["frozen", "full"] | None = None
    """cifar10 and clip: train on features computed once, or fine-tune everything."""
    checkpoint: str | None = None
    """cifar10 and clip: a Hugging Face name or folder. For clip, random is a small new model."""
    label: str | None = None
    """The column of a CSV file that holds the labels."""
    ignore: tuple[str, ...] = ()
    """Columns of a CSV file that are not features."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of a CSV file, where it is ambiguous."""
    encoding: str | None = None
    """The encoding of a text file that is not Unicode or Windows-1252."""
    images: str | None = None
    """clip: the folder of the images, if not beside the captions."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags(Machine, Measuring, Training):
    """Every flag of `genbound run`."""

    out: Path | None = None
    """The run folder. The same command resumes it. Default: runs/TASK-HASH."""
    chunk_size: int | None = None
    """Runs a device at a time. Default: by the model and the memory."""


_MLP = {"k1": 5, "k2": 40, "epochs": 200, "optimizer": "adam"}
_SMALL: dict[str, dict[str, Any]] = {
    "synthetic": _MLP | {"n": (20, 40, 60, 80, 100), "m": (1, 2, 3, 4), "learning_rate": 0.01},
    "table": _MLP | {"m": (1, 2), "learning_rate": 0.001, "batch_size": 32},
    "mnist": {"data": "tfds:mnist", "n": (75, 250, 1000), "m": (1, 2), "k1": 1, "k2": 20, "epochs": 40}
    | {"optimizer": "adam", "learning_rate": 0.001, "batch_size": 128},
    "cifar10": {"data": "tfds:cifar10", "n": (100, 250, 500), "m": (2,), "k1": 1, "k2": 20, "epochs": 15}
    | {
        "optimizer": "sgd",
        "learning_rate": 0.01,
        "batch_size": 64,
        "backbone": "frozen",
        "checkpoint": "microsoft/resnet-50",
    },
    "clip": {
        "n": (60, 120, 240),
        "m": (2,),
        "k1": 1,
        "k2": 20,
        "epochs": 20,
        "optimizer": "adam",
        "learning_rate": 5e-5,
    }
    | {"batch_size": 64, "backbone": "frozen", "checkpoint": "openai/clip-vit-base-patch32"},
}
_PAPER: dict[str, dict[str, Any]] = {
    "mnist": {"n": (75, 250, 1000, 4000), "m": (2,), "k1": 5, "k2": 30, "epochs": 100},
    "cifar10": {"n": (1000, 5000, 20000), "k2": 40, "epochs": 40, "backbone": "full"},
    "clip": {"n": (1000, 4000, 15000), "k2": 40, "epochs": 40, "batch_size": 512, "backbone": "full"},
}
# Flags that only some tasks read. Given to another, they would silently do nothing.
_ONLY_FOR = {
    "data": ("table", "mnist", "cifar10", "clip"),
    "label_noise": ("synthetic", "table", "mnist", "cifar10"),
    "classes": ("table", "mnist", "cifar10"),
    "backbone": ("cifar10", "clip"),
    "checkpoint": ("cifar10", "clip"),
    "sgld_noise": ("mnist",),
    "label": ("table",),
    "ignore": ("table",),
    "decimal": ("table",),
    "encoding": ("table", "clip"),
    "images": ("clip",),
}


def _defaults(task: str, flags: RunFlags) -> dict[str, Any]:
    paper = flags.scale == "paper"
    defaults = _SMALL[task] | (_PAPER.get(task, {}) if paper else {})
    if flags.optimizer == "sgld" and task == "mnist":
        defaults |= {"n": (4000,) if paper else (500,), "m": (2,), "epochs": 40, "report_every": 4}
        defaults |= {"batch_size": 100, "learning_rate": 0.004}
    elif flags.optimizer == "sgld":
        defaults |= {"learning_rate": 0.1, "noise_std": 0.01}
    if flags.checkpoint == "random":
        defaults |= {"backbone": "full", "learning_rate": 0.001}
    return defaults


def with_defaults(task: str, flags: RunFlags) -> RunFlags:
    """The flags with the task's defaults for those left out."""
    for name, tasks in _ONLY_FOR.items():
        if task not in tasks and getattr(flags, name) != getattr(Training, name):
            raise ValueError(
                f"--{name.replace('_', '-')} is for {', '.join(tasks)}, not {task}. Leave it out."
            )
    if flags.optimizer != "sgld" and (flags.noise_std, flags.sgld_noise, flags.track_every) != (
        None,
        "textbook",
        1,
    ):
        raise ValueError("--noise-std, --sgld-noise and --track-every need --optimizer sgld.")
    if flags.optimizer == "sgld" and task in ("cifar10", "clip"):
        raise ValueError(f"--optimizer sgld is for synthetic, table and mnist, not {task}.")
    left_out = {
        name: value for name, value in _defaults(task, flags).items() if getattr(flags, name) in (None, ())
    }
    flags = dataclasses.replace(flags, **left_out)
    if flags.data is None and task != "synthetic":
        raise ValueError(f"The {task} task needs your data. Give it as --data PATH.")
    return dataclasses.replace(flags, n=tuple(sorted(set(flags.n))), m=tuple(sorted(set(flags.m))))


def values(flags: Any, group: type) -> dict[str, Any]:
    """The flags of one group, by name."""
    return {field.name: getattr(flags, field.name) for field in dataclasses.fields(group)}
