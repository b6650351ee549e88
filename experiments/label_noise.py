"""Figure 6: the CNN on MNIST's 4 and 9, with 5%, 10% and 15% of the labels flipped."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import tyro

from experiments._figure import save
from genbound_jax.cli.guard import short_errors
from genbound_jax.cli.running import run
from genbound_jax.exports.figures import bounds_figure, into_panels
from genbound_jax.report import Report
from genbound_jax.studies.settings import RunFlags


def main() -> None:
    """Takes the flags of `genbound run`. Each chance of a flip gets a run folder of its own."""
    flags = tyro.cli(RunFlags, default=RunFlags(m=(2,)), description=__doc__)
    folder = flags.out or Path("runs/label_noise")
    panels: dict[str, Sequence[Report]] = {}
    with short_errors():
        for chance in (flags.label_noise,) if flags.label_noise else (0.05, 0.1, 0.15):
            _, results = run(
                "mnist", dataclasses.replace(flags, label_noise=chance, out=folder / str(chance))
            )
            x, series = into_panels(results.reports)
            panels |= {f"{chance:.0%} flipped, {title}": reports for title, reports in series.items()}
        figure = bounds_figure(x, panels)
        top = max(ax.get_ylim()[1] for ax in figure.axes)
        for ax in figure.axes:
            ax.set_ylim(top=top)
        save(figure, folder / "figure6")


if __name__ == "__main__":
    main()
