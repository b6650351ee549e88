"""Figure 6: the CNN on MNIST's 4 and 9, with 5%, 10% and 15% of the labels flipped."""

import dataclasses
from pathlib import Path

import tyro

from experiments._figure import save, wide_figure
from genbound_jax.cli.guard import short_errors
from genbound_jax.cli.running import run
from genbound_jax.report.series import MeasureBlock, into_blocks
from genbound_jax.tasks.flags import RunFlags


def main() -> None:
    """Takes the flags of `genbound run`. Each chance of a flip gets a run folder of its own."""
    flags = tyro.cli(RunFlags, default=RunFlags(m=(2,)), description=__doc__)
    folder = flags.out or Path("runs/label_noise")
    chances = (flags.label_noise,) if flags.label_noise else (0.05, 0.1, 0.15)
    panels = []
    with short_errors():
        for chance in chances:
            noisy = dataclasses.replace(flags, label_noise=chance, out=folder / str(chance))
            _, results = run("mnist", noisy)
            for title, reports in into_blocks(results.reports):
                panels.append(MeasureBlock(f"{title}, {chance:.0%} flipped", reports))
        save(wide_figure(panels), folder / "figure6")


if __name__ == "__main__":
    main()
