"""Figure 5c: bounds along the CNN's training with SGLD, at the noise of the paper's code."""

from experiments._figure import run_and_draw
from genbound_jax.tasks.flags import RunFlags

if __name__ == "__main__":
    run_and_draw("mnist", "figure5c", __doc__, RunFlags(optimizer="sgld", sgld_noise="authors"))
