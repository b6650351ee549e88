"""Figure 5d: CLIP on captioned images."""

from experiments._figure import run_and_draw

if __name__ == "__main__":
    run_and_draw("clip", "figure5d", __doc__)
