"""Figure 4 and Table 1: an MLP on five Gaussian classes, for m = 1 to 4."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import tyro

from experiments._figure import save, wide_figure
from genbound_jax.cli.guard import short_errors
from genbound_jax.cli.running import run
from genbound_jax.report.series import into_blocks
from genbound_jax.tasks.flags import RunFlags


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Figure 4 and Table 1: an MLP on five Gaussian classes, for m = 1 to 4."""

    protocol: Literal["default", "published"] = "default"
    """published follows the paper's code, quirks and all, to reproduce Table 1."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Prints the table, and writes results.json and the figure."""
    flags = tyro.cli(Flags, args=arguments)
    with short_errors():
        if flags.protocol == "published":
            from experiments import published  # Its imports take half a second.

            folder, results = run("synthetic", flags, published.load)
            published.print_comparison(results.reports)
        else:
            folder, results = run("synthetic", flags)
        save(wide_figure(into_blocks(results.reports)), folder / "figure4")


if __name__ == "__main__":
    main()
