"""Figure 4 and Table 1: an MLP on five Gaussian classes, for m = 1 to 4."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import tyro

from experiments._figure import save
from genbound_jax.cli.guard import short_errors
from genbound_jax.cli.running import run
from genbound_jax.exports.figures import bounds_figure, into_panels
from genbound_jax.studies.settings import RunFlags

_TITLES = {
    "zero_one loss, m = 1": "Pointwise (m = 1)",
    "pair loss, m = 2": "Pairwise (m = 2)",
    "triplet loss, m = 3": "Triplet (m = 3)",
    "npair loss, m = 4": "N-pair (m = 4)",
}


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

            folder, results = run(
                "synthetic", flags, published.load, measure=published.measure, protocol="published"
            )
            published.print_comparison(results.reports)
        else:
            folder, results = run("synthetic", flags)
        x, panels = into_panels(results.reports)
        save(
            bounds_figure(x, {_TITLES.get(title, title): each for title, each in panels.items()}),
            folder / "figure4",
        )


if __name__ == "__main__":
    main()
