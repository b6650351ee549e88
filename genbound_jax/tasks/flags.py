"""The flags of `genbound run` and `genbound estimate`, by group. This module does not import JAX."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossFlags:
    """A loss and its options. With the flags below, they are a spelling of a `Measure`."""

    loss: str | None = None
    """A built-in loss, such as zero_one, pair, triplet_order or auc_error. Default: by m or the keys."""
    distance: Literal["cosine", "euclidean", "dot"] | None = None
    """How a loss compares embeddings. Default: cosine."""
    margin: float | None = None
    """By how much triplet_order and quadruplet_order want the negative to be farther. Default: 0."""
    k: int | None = None
    """How many of the nearest count as found, for recall_error and retrieval. Default: 1."""
    temperature: float | None = None
    """For info_nce."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputFlags(LossFlags):
    """How to read outputs that were made elsewhere."""

    m: int | None = None
    """Samples in a loss, where the loss does not fix it."""
    output: str | None = None
    """Which output to read, or what a lone one holds, such as logits or probabilities."""
    loss_range: tuple[float, float] | None = None
    """The range of stored losses, by default 0 to 1. cross_entropy and squared_error need one."""
    clip: bool = False
    """Move losses outside their range to its ends."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measuring(LossFlags):
    """How outputs become a report. None of this changes what is trained."""

    tuples: str = "auto"
    """auto, all, or how many tuples to sample."""
    pool: Literal["none", "supersamples", "all"] = "none"
    """What to add count tables over."""
    estimator: Literal["plugin", "reference"] = "plugin"
    """reference stays above the gap even with unbalanced masks, for a little more bias."""
    bounds: Literal["core", "all"] = "core"
    """Four bounds, or every one that runs can estimate."""
    grid: int | None = None
    """Levels for losses that are not 0/1. By default each bound takes the tighter of 2 and 5 levels."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """Where and how the work is done. None of this changes a result beyond rounding."""

    cache: bool = True
    """Keep compiled programs in the user's cache folder."""
    distributed: bool = False
    """Join the other hosts of a Slurm or TPU job, or those at the coordinator."""
    coordinator: str | None = None
    """HOST:PORT of process 0, where no scheduler tells it."""
    processes: int | None = None
    """The number of processes, with a coordinator."""
    process_id: int | None = None
    """This process's number, with a coordinator."""
    gpus: tuple[int, ...] = ()
    """Which of its host's GPUs this process takes, when distributed."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """What is trained. A run folder keeps these. Those left out take the task's defaults."""

    data: str | None = None
    """A file, a folder, or tfds:NAME."""
    n: tuple[int | float, ...] = ()
    """Sizes of the training set: any below the data's size, or shares of it, such as 0.9."""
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
    """The column of a table that holds the labels: its name, or its position from 1."""
    ignore: tuple[str, ...] = ()
    """Columns of a table that are not features."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of a CSV file, where it is ambiguous."""
    encoding: str | None = None
    """The encoding of a text file that is not Unicode or Windows-1252."""
    images: str | None = None
    """clip: the folder of the images, if not beside the captions."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """The hyper-parameters that take several values. Every combination is trained, on the same designs."""

    learning_rate: tuple[float, ...] = ()
    """Step sizes, or starts of the schedule, to compare."""
    batch_size: tuple[int, ...] = ()
    """Samples in a step, to compare; anchors, for synthetic and table."""
    noise_std: tuple[float, ...] = ()
    """SGLD's noise, in sizes to compare. For mnist it replaces the published schedule."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Storing:
    """Flags that a run folder does not keep: where it is, and what its digest of the data stands for."""

    keep: tuple[str, ...] = ()
    """Columns of a table to use, though they look like identifiers, text or dates."""
    groups: str | None = None
    """The column of a table that names each row's group, such as its patient, which is held out whole."""
    out: Path | None = None
    """The run folder. The same command resumes it. Default: runs/TASK-HASH."""
    chunk_size: int | None = None
    """Runs a device at a time. Default: by the model and the memory."""
    trust_runs: bool = False
    """Keep a folder's runs though its settings are lost, or the checkpoint or a picture has changed."""
    show_samples: bool = False
    """Copy the most memorised samples, with their pictures and labels, into results.json and the page."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags(Storing, Machine, Measuring, Tuning, Training):
    """Every flag of `genbound run`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedFlags(Storing, Machine, Measuring, Training):
    """The flags of a run, with its task's defaults in place of those left out.

    Each hyper-parameter has its first value. `varied` has all the values of those with more than one.
    """

    k1: int = 5
    k2: int = 40
    epochs: int = 1
    optimizer: Literal["adam", "sgd", "sgld"] = "adam"
    learning_rate: float = 0.001
    batch_size: int | None = None
    noise_std: float | None = None
    varied: Mapping[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)

    def variants(self) -> list[ResolvedFlags]:
        """These flags with each combination of the hyper-parameters."""
        combinations = itertools.product(*self.varied.values())
        changes = (dict(zip(self.varied, each, strict=True)) for each in combinations)
        return [dataclasses.replace(self, **change) for change in changes]  # type: ignore[arg-type]

    @property
    def batch(self) -> int:
        """The batch size of a task that has a default for it."""
        assert self.batch_size is not None
        return self.batch_size

    @property
    def runs(self) -> dict[str, Any]:
        """The arguments with which a design draws its runs."""
        return {"k1": self.k1, "k2": self.k2, "antithetic": self.masks == "antithetic"}

    @property
    def stops(self) -> list[int]:
        """The epochs after which there is a report."""
        every = self.report_every or self.epochs
        return [*range(every, self.epochs, every), self.epochs]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(OutputFlags, Measuring):
    """What to measure on runs that are already trained.

    A flag that is left out has its value in the study that made the folder, or else its usual default.
    """

    tuples: str | None = None  # type: ignore[assignment]
    """auto (the default), all, or how many tuples to sample."""
    pool: Literal["none", "supersamples", "all"] | None = None  # type: ignore[assignment]
    """What to add count tables over. Default: none."""
    estimator: Literal["plugin", "reference"] | None = None  # type: ignore[assignment]
    """Default: plugin. reference stays above the gap even with unbalanced masks, for a little more bias."""
    bounds: Literal["core", "all"] | None = None  # type: ignore[assignment]
    """Four core bounds (the default), or every one that runs can estimate."""
    seed: int | None = None
    """For sampled tuples and shuffled masks. Default: 0."""
    k1: int | None = None
    """Measure only a folder's first so many supersamples."""
    k2: int | None = None
    """Measure only a folder's first so many masks."""


def values(flags: object, group: type) -> dict[str, Any]:
    """The flags of one group, by name."""
    return {field.name: getattr(flags, field.name) for field in dataclasses.fields(group)}
