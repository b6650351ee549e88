"""The commands and their flags. JAX is imported only once a command needs it."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import tyro

from genbound_jax import __version__
from genbound_jax.cli.guard import say, short_errors
from genbound_jax.storage.run_folder import TUNED
from genbound_jax.tasks.defaults import TaskName
from genbound_jax.tasks.flags import Machine, OutputFlags, Request, RunFlags, values

Switch = tyro.conf.FlagCreatePairsOff[bool]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run(RunFlags):
    """Train the k1 x k2 models of a task, and bound their gap."""

    task: tyro.conf.Positional[TaskName]
    """table takes your own features and labels; the others are the paper's experiments."""

    def __call__(self) -> None:
        from genbound_jax.cli.running import run

        run(self.task, self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate(Machine, Request):
    """Bound the gap of runs that are already trained."""

    path: tyro.conf.Positional[Path]
    """An .npz file, or a folder from `design`, `run`, a sweep, LiRA or Privacy Meter."""
    json: Switch = False
    """Print JSON."""
    out: Path | None = None
    """Also write results.json into this folder, for `report`."""

    def __call__(self) -> None:
        from genbound_jax.cli.running import estimate

        estimate(self.path, values(self, Request), self, as_json=self.json, out=self.out)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certify(OutputFlags):
    """Bound the risk of one trained model, from its outputs on held-out samples."""

    file: tyro.conf.Positional[Path]
    """An .npz file with the outputs, the labels and any groups, each with one entry a sample."""
    against: Path | None = None
    """The same for a second model. The result is then for the first model's risk less the second's."""
    confidence: float = 0.95
    """The probability with which the bound holds."""
    threshold: float | None = None
    """For a loss such as pair, if a file has no thresholds. It must have been chosen on other samples."""
    seed: int = 0
    """For the tuples, where they are too many to count."""
    json: Switch = False
    """Print JSON."""

    def __call__(self) -> None:
        from genbound_jax.cli.running import certify_files

        paths = [self.file, self.against] if self.against else [self.file]
        certify_files(paths, self, threshold=self.threshold, confidence=self.confidence, as_json=self.json)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """Write supersamples and masks, to train the runs anywhere."""

    out: Path
    """The folder to make."""
    pool_size: int
    """How many samples your data has."""
    n: int | float
    """The size of a training set: any below the pool's size, or a share of it, such as 0.9."""
    k1: int = 5
    """Supersamples."""
    k2: int = 40
    """Masks for each supersample."""
    masks: Literal["antithetic", "independent"] = "antithetic"
    """Antithetic masks come in complementary pairs."""
    seed: int = 0
    """For supersamples and masks."""

    def __call__(self) -> None:
        from genbound_jax.design import draw_design
        from genbound_jax.storage.jobs import create_jobs

        antithetic = self.masks == "antithetic"
        design = draw_design(
            self.seed, pool_size=self.pool_size, n=self.n, k1=self.k1, k2=self.k2, antithetic=antithetic
        )
        create_jobs(self.out, design)
        print(f"Wrote a design of {self.k1 * self.k2} runs to {self.out}.")
        say(
            f"Train each of genbound_jax.load_jobs({str(self.out)!r}), then run: genbound estimate {self.out}"
        )


@dataclasses.dataclass(frozen=True)
class Exact:
    """Enumerate a finite problem: its true risks, informations and bounds."""

    problem: tyro.conf.Positional[Path]
    """A JSON file with n, m, mu, loss_table and algorithm_table."""
    json: Switch = False
    """Print JSON, with the values of every tuple and subset."""

    def __call__(self) -> None:
        from genbound_jax.exact.solver import solve_exact
        from genbound_jax.exports.text import exact_table
        from genbound_jax.storage.files import read_json

        result = solve_exact(read_json(self.problem))
        print(json.dumps(result) if self.json else exact_table(result))


@dataclasses.dataclass(frozen=True)
class Report:
    """Turn results into one HTML page, with CSV, LaTeX, PDF and PNG exports."""

    folder: tyro.conf.Positional[Path]
    """A folder with a results.json."""
    out: Path | None = None
    """Where to write. Default: the same folder."""
    bounds: tuple[str, ...] = ()
    """Bounds for the table and the figure, or all. Default: fast_rate, and SGLD's where there are any."""
    baseline: str | None = None
    """A learner from which the table gives paired differences, with Holm's correction."""

    def __call__(self) -> None:
        from genbound_jax.exports.writing import export_reports

        written = export_reports(self.folder, self.out, bounds=self.bounds or None, baseline=self.baseline)
        print(*written, sep="\n")


# tyro names each command after its class.
Command = Run | Estimate | Certify | Design | Exact | Report
_LISTS = {"--" + spelt for name in TUNED for spelt in (name, name.replace("_", "-"))}


def with_task_first(arguments: Sequence[str]) -> list[str]:
    """A flag that takes several values would take a task's name after them for one more.

    >>> with_task_first(["run", "--learning-rate", "0.1", "synthetic"])
    ['run', 'synthetic', '--learning-rate', '0.1']
    """
    words, flag = list(arguments), ""
    for place, word in enumerate(words if words[:1] == ["run"] else ()):
        if flag in _LISTS and word in get_args(TaskName):
            return ["run", word, *words[1:place], *words[place + 1 :]]
        if word.startswith("--"):
            flag = word.partition("=")[0]
    return words


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command that `arguments`, by default the process's own, name."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) == ["--version"]:
        print(f"genbound {__version__}")
        return
    description = "Information-theoretic generalization bounds for losses over any number of samples."
    words = with_task_first(arguments) or ["--help"]
    command = tyro.cli(Command, prog="genbound", description=description, args=words)  # type: ignore[call-overload]
    with short_errors():
        command()
