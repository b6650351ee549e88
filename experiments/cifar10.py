"""Figure 5b: a pretrained ResNet-50 on CIFAR-10."""

from experiments._figure import run_and_draw

if __name__ == "__main__":
    run_and_draw("cifar10", "figure5b", __doc__)
