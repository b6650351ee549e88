"""What the modules of Figures 5 and 6 share: a task's run, and then its figure."""

from __future__ import annotations

from pathlib import Path

import jax
import tyro
from matplotlib.figure import Figure

from genbound_jax.cli.guard import say, short_errors
from genbound_jax.cli.running import run
from genbound_jax.exports.figures import bounds_figure, into_panels, save_figure
from genbound_jax.studies.settings import RunFlags


def save(figure: Figure, stem: Path) -> None:
    """Writes a figure, on the first host only, and says where."""
    if jax.process_index() == 0:
        say("Wrote {} and {}.".format(*save_figure(figure, stem)))


def run_and_draw(task: str, name: str, description: str | None, defaults: RunFlags | None = None) -> None:
    """Takes the flags of `genbound run`."""
    flags = tyro.cli(RunFlags, default=defaults or RunFlags(), description=description)
    with short_errors():
        folder, results = run(task, flags)
        save(bounds_figure(*into_panels(results.reports)), folder / name)
