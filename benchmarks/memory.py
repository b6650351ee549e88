"""The memory that a sweep expects of one run, beside the compiled peak. Programs are compiled, not run."""

from __future__ import annotations

import functools

import jax
import numpy as np
from jaxtyping import PyTree

import genbound_jax as gb
from benchmarks.measuring import as_on_an_accelerator, show
from genbound_jax.models.clip import CLIP
from genbound_jax.models.resnet import ResNet
from genbound_jax.models.small import CNN, MLP
from genbound_jax.tasks.cifar10 import SIDE, FineTuning
from genbound_jax.tasks.clip import ClipLearner
from genbound_jax.tasks.descent import Minibatches, Optimizer, program_of
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.mnist import Classifier
from genbound_jax.training import sizing
from genbound_jax.training.chunks import Mapped

_WIDTH = 4


def _zeros(model: ResNet | CLIP, *inputs: PyTree) -> PyTree:
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _compare(name: str, learner: Minibatches) -> None:
    n = 2 * learner.batch_size
    design = gb.draw_design(0, pool_size=2 * n, n=n, k1=1, k2=2)
    trainer = Mapped(0, program_of(learner, ResolvedFlags(epochs=2)), np.arange(2 * n), design)
    expected = sizing.run_bytes(functools.partial(trainer.compiled, design))
    peak = sizing.peak_bytes(trainer.compiled(design, _WIDTH)) / _WIDTH
    show(f"{name}, batch {learner.batch_size}: expected of a run", expected / 1e9, "GB")
    show(f"  over the compiled peak of one run in {_WIDTH}", expected / peak, "times", "1 / 1.5 to 1.5")


def run_memory() -> None:
    """The paper's three networks at their batch sizes, with every weight trained."""
    adam, sgd = (Optimizer.of(flags) for flags in (ResolvedFlags(), ResolvedFlags(optimizer="sgd")))
    labels = np.zeros(256, np.int32)
    with as_on_an_accelerator():
        _compare("CNN", Classifier(adam, 128, CNN(), np.zeros((256, 28, 28, 1), np.uint8), labels))

        weights = _zeros(ResNet(), np.zeros((1, SIDE, SIDE, 3), np.float32))
        pictures = np.zeros((256, 32, 32, 3), np.uint8)
        _compare("ResNet-50", FineTuning(sgd, 64, MLP((2048, 128)), pictures, labels, ResNet(), weights))

        model = CLIP()
        pixels, tokens = model.example()
        inputs = np.zeros(pixels.shape, np.uint8), np.zeros(tokens.shape, np.int32)
        weights, statistics = _zeros(model, pixels, tokens), np.ones((2, 3), np.float32)
        _compare("CLIP ViT-B/32", ClipLearner(adam, 512, model, inputs, weights, statistics))
