"""The MLP and the CNN of the paper's experiments."""

from __future__ import annotations

import flax.linen as nn
from jaxtyping import Array, Float

from genbound_jax.models.initial import Images
from genbound_jax.objectives import normalize

# A model's "embeddings", its "logits", or both.
Outputs = dict[str, Float[Array, "batch _size"]]
# The filters, size, stride and padding of each.
_CONVOLUTIONS = ((32, 4, 2, 1), (32, 4, 2, 1), (64, 3, 2, 0), (256, 3, 1, 0))


class MLP(nn.Module):
    """Dense layers with ReLU between them. With `classes`, a ReLU and a layer follow the unit embedding."""

    widths: tuple[int, ...] = (32, 32, 16)
    classes: int = 0

    @nn.compact
    def __call__(self, x: Float[Array, "batch features"], train: bool = False) -> Outputs:
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        embeddings = normalize(nn.Dense(self.widths[-1])(x))
        if not self.classes:
            return {"embeddings": embeddings}
        logits = nn.Dense(self.classes)(nn.relu(embeddings))
        return {"embeddings": embeddings, "logits": logits}


class CNN(nn.Module):
    """Four convolutions with batch normalisation, then logits for `classes`, or else a unit embedding."""

    classes: int = 0

    @nn.compact
    def __call__(self, x: Images, train: bool = False) -> Outputs:
        for filters, size, stride, padding in _CONVOLUTIONS:
            x = nn.Conv(filters, (size, size), stride, padding, use_bias=False)(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = nn.relu(x)
        # Flax numbers layers as they are made, and a seed's weights follow those names: the head is Dense_0.
        head = nn.Dense(self.classes or 128)
        hidden = nn.Dense(128)(x.reshape(len(x), -1))
        x = head(nn.relu(hidden))
        return {"logits": x} if self.classes else {"embeddings": normalize(x)}
