"""Figure 5a: the CNN on MNIST's 4 and 9, trained with Adam."""

from experiments._figure import run_and_draw

if __name__ == "__main__":
    run_and_draw("mnist", "figure5a", __doc__)
