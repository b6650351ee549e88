"""Train a metric-learning head on digits, and certify that it orders triplets better than raw pixels do."""

import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import genbound_jax as gb

x, y = load_digits(return_X_y=True)
train_x, test_x, train_y, test_y = train_test_split(x / 16, y, test_size=0.6, random_state=0)
optimizer = optax.adam(0.02)


def step(_, state):
    head, moments = state
    gradient = jax.grad(lambda head: gb.objectives.supervised_contrastive(train_x @ head, train_y))(head)
    updates, moments = optimizer.update(gradient, moments)
    return optax.apply_updates(head, updates), moments


head = jax.random.normal(jax.random.key(0), (64, 16)) / 8
head, _ = jax.lax.fori_loop(0, 100, step, (head, optimizer.init(head)))

learned = gb.tuple_losses("triplet_order", test_x @ head, test_y)
pixels = gb.tuple_losses("triplet_order", test_x, test_y)
print(gb.certify(learned))
print(gb.certify(learned, against=pixels))
