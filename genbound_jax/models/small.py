"""The MLP and the CNN of the paper's experiments."""

from __future__ import annotations

import flax.linen as nn
from jaxtyping import Array, Float

from genbound_jax.models.convolution import Conv
from genbound_jax.objectives import normalize

Outputs = dict[str, Float[Array, "batch _size"]]


class MLP(nn.Module):
    """Dense layers with ReLU between them. With `classes`, a ReLU and a layer follow the unit embedding."""

    widths: tuple[int, ...] = (32, 32, 16)
    classes: int = 0

    @nn.compact
    def __call__(self, x: Float[Array, "batch features"], train: bool = False) -> Outputs:
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        embeddings = normalize(nn.Dense(self.widths[-1])(x))
        logits = {"logits": nn.Dense(self.classes)(nn.relu(embeddings))} if self.classes else {}
        return {"embeddings": embeddings} | logits


class CNN(nn.Module):
    """Four convolutions with batch normalisation, then logits for `classes`, or else a unit embedding."""

    classes: int = 0

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width channels"], train: bool = False) -> Outputs:
        for filters, size, stride, padding in ((32, 4, 2, 1), (32, 4, 2, 1), (64, 3, 2, 0), (256, 3, 1, 0)):
            x = Conv(filters, size, stride, padding)(x)
            # Statistics over a matrix are faster than over three axes.
            flat = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x.reshape(-1, filters))
            x = nn.relu(flat).reshape(x.shape)
        x = nn.Dense(self.classes or 128)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))
        return {"logits": x} if self.classes else {"embeddings": normalize(x)}
