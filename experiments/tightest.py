"""Figure 2: which of Theorems 3.6, 3.7 and 3.10 is tightest, by training risk and information."""

from pathlib import Path

import numpy as np
import tyro
from jaxtyping import Float, Int
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from experiments._figure import save
from genbound_jax import bounds

REGIONS = {"Trivial": "#dddddd", "Square-root": "#E69F00", "Binary KL": "#009E73", "Fast-rate": "#0072B2"}


def tightest(
    train_risk: Float[np.ndarray, "..."], information: Float[np.ndarray, "..."], *, exponential: bool
) -> Int[np.ndarray, "..."]:
    """The place in `REGIONS` of the least bound, where the information is constant or exponential."""
    # The mean square root of an exponential variable is sqrt(pi) / 2 times the root of its mean.
    root = bounds.cmi_square_root(information) * (np.sqrt(np.pi) / 2 if exponential else 1)
    gaps = (
        1 - train_risk - 1e-9,
        root,
        bounds.cmi_binary_kl(train_risk, information),
        bounds.cmi_fast_rate(train_risk, information),
    )
    return np.argmin(np.broadcast_arrays(*gaps), 0)


def draw() -> Figure:
    """One panel for each law of the information over supersamples."""
    figure = Figure(figsize=(7.4, 3.6), layout="constrained")
    risks, informations = np.linspace(0.001, 0.999, 500), np.linspace(0.001, np.log(2), 400)
    titles = ("(a) The same information at every supersample", "(b) Exponentially distributed information")
    for place, title in enumerate(titles):
        ax = figure.add_subplot(1, 2, place + 1)
        best = tightest(risks, informations[:, None], exponential=bool(place))
        ax.pcolormesh(
            risks,
            informations,
            best,
            cmap=ListedColormap(list(REGIONS.values())),
            vmin=0,
            vmax=3,
            rasterized=True,
        )
        ax.set(xlabel="Training risk $L_n$", ylabel="Mean information $B$ (nats)")
        ax.set_title(title, fontsize="small")
    patches = [Patch(color=colour, label=name) for name, colour in REGIONS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=4, frameon=False)
    return figure


def main(out: Path = Path("runs/figures")) -> None:
    """Writes figure2.png and figure2.pdf into `out`."""
    save(draw(), out / "figure2")


if __name__ == "__main__":
    tyro.cli(main)
