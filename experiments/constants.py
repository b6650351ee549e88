"""Figure 1: the constants that Theorems 3.9 (linear) and 3.10 (fast-rate) allow."""

from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

from experiments._figure import save
from genbound_jax.core.formulas import fast_rate_slope, linear_slope

_TOP = 3.0


def draw() -> Figure:
    """Both regions of (C2, C1). Lower and further right is tighter."""
    figure = Figure(figsize=(4.6, 3.4), layout="constrained")
    ax = figure.add_subplot()
    c2 = np.linspace(1e-4, np.log(2) - 1e-6, 4000)
    least = linear_slope(c2)
    # Theorem 3.9's condition is a quadratic in C1 whose roots multiply to 2.
    ax.fill_between(
        c2,
        fast_rate_slope(c2).clip(max=_TOP),
        _TOP,
        color="#0072B2",
        alpha=0.35,
        linewidth=0,
        label="Fast-rate (3.10)",
    )
    ax.fill_between(
        c2,
        least,
        (2 / least).clip(max=_TOP),
        where=np.isfinite(least),
        color="#E69F00",
        linewidth=0,
        label="Linear (3.9)",
    )
    ax.axvline(np.log(2), color="grey", linestyle=":", label="$C_2 = \\log 2$")
    ax.set(xlabel="$C_2$", ylabel="$C_1$", xlim=(0, 0.72), ylim=(0, _TOP))
    ax.legend(loc="lower right", fontsize="small")
    return figure


def main(out: Path = Path("runs/figures")) -> None:
    """Writes figure1.png and figure1.pdf into `out`."""
    save(draw(), out / "figure1")


if __name__ == "__main__":
    tyro.cli(main)
