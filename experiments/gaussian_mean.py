"""SGLD estimating a Gaussian mean, where I(W; Z) is known: Theorem 3.12 as printed against the valid form."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
import tyro
from jaxtyping import Array, Float, PRNGKeyArray

import genbound_jax as gb
from genbound_jax.arrays import check_count
from genbound_jax.cli.guard import short_errors

_CHUNK = 250


@dataclasses.dataclass(frozen=True)
class Flags:
    """z ~ N(0, 1), W_0 = 0, and the loss (w - the mean of a tuple)^2 / 2."""

    n: int = 100
    """The size of the training set."""
    steps: int = 10
    """SGLD steps."""
    learning_rate: float = 0.02
    """eta."""
    noise_std: float = 0.01
    """sigma."""
    batch_size: int | None = None
    """Tuples in a step: without replacement at m = 1, else independent. Default: the full batch."""
    m: int = 1
    """Samples in a tuple."""
    held_out: int = 1000
    """Held-out samples, for the valid form."""
    runs: int = 4000
    """Runs, each on a new data set."""
    seed: int = 0
    """For the data, the batches and the noise."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print JSON."""


def mean_information(flags: Flags) -> float:
    """I(W_T; Z) with a full batch, where W_T is the data's mean times a number, plus Gaussian noise."""
    kept = (1 - flags.learning_rate) ** np.arange(flags.steps)
    signal = (flags.learning_rate * kept.sum()) ** 2 / flags.n
    return float(np.log1p(signal / (flags.noise_std**2 * (kept**2).sum())) / 2)


def _loss(w: Float[Array, ""], tuples: Float[Array, "batch m"]) -> Float[Array, ""]:
    return ((w - tuples.mean(1)) ** 2).mean() / 2


def _batch(key: PRNGKeyArray, data: Float[Array, " n"], flags: Flags) -> Float[Array, "batch m"]:
    if flags.batch_size is None:
        return data[:, None]
    if flags.m == 1:
        return jax.random.choice(key, data, (flags.batch_size, 1), replace=False)
    rows = jax.random.randint(key, (flags.m, flags.batch_size), 0, flags.n - np.arange(flags.m)[:, None])
    for place in reversed(range(flags.m - 1)):  # Later rows step over earlier ones, so they are distinct.
        rows = rows.at[place + 1 :].add(rows[place + 1 :] >= rows[place])
    return data[rows.T]


def _run(key: PRNGKeyArray, flags: Flags) -> Any:
    data_key, noise_key, batch_key = jax.random.split(key, 3)
    samples = jax.random.normal(data_key, (flags.n + flags.held_out // flags.m * flags.m,))
    data, held_out = samples[: flags.n], samples[flags.n :].reshape(-1, flags.m)
    optimizer = gb.sgld(flags.learning_rate, flags.noise_std, key=noise_key)

    def step(carry: tuple[Array, Any], key: PRNGKeyArray) -> tuple[tuple[Any, Any], None]:
        w, state = carry
        batch = _batch(key, data, flags)
        tracking = gb.gradient_samples(_loss, w, batch, held_out)
        if flags.m == 1:
            # Every sample's gradient gives the batch covariance exactly; a batch's own reads a little low.
            every = gb.gradient_samples(_loss, w, data[:, None])["samples"]
            tracking |= {"samples": every, "sample_scale": 1 / len(batch) - 1 / flags.n}
        updates, state = optimizer.update(jax.grad(_loss)(w, batch), state, w, **tracking)
        return (optax.apply_updates(w, updates), state), None

    start = jax.numpy.zeros(())
    return gb.sgld_information(
        jax.lax.scan(step, (start, optimizer.init(start)), jax.random.split(batch_key, flags.steps))[0]
    )


def measure(flags: Flags) -> dict[str, Any]:
    """The three informations, with standard errors over runs."""
    for name, least in (
        ("n", 2),
        ("steps", 1),
        ("m", 1),
        ("held_out", 2 * flags.m),
        ("runs", 2),
        ("seed", 0),
    ):
        check_count(f"--{name.replace('_', '-')}", getattr(flags, name), least, 10**6)
    if flags.batch_size is not None:
        check_count("--batch-size", flags.batch_size, 2, flags.n if flags.m == 1 else 10**6)
    if flags.m > 1 and (flags.batch_size is None or flags.m > flags.n):
        raise ValueError("With --m above 1, give a --batch-size, and keep m at most n.")
    keys = jax.random.split(jax.random.key(flags.seed), flags.runs)
    runs = jax.lax.map(lambda key: _run(key, flags), keys, batch_size=_CHUNK)
    if not np.isfinite(runs.valid).all():
        raise ValueError("The runs diverged. Use a learning rate below 2.")
    full_batch = flags.m == 1 and flags.batch_size in (None, flags.n)
    result: dict[str, Any] = {
        "format": 1,
        "exact_information": mean_information(flags) if full_batch else None,
    }
    for name, each in (
        ("printed", np.asarray(runs.printed_full, float)),
        ("valid", np.asarray(runs.valid, float)),
    ):
        result |= {
            f"{name}_information": each.mean(),
            f"{name}_standard_error": each.std(ddof=1) / np.sqrt(flags.runs),
        }
    return result | {"config": dataclasses.asdict(flags)}


def main(arguments: Sequence[str] | None = None) -> None:
    """Prints the comparison."""
    flags = tyro.cli(Flags, args=arguments)
    with short_errors():
        result = measure(flags)
    if flags.json:
        print(json.dumps(result))
        return
    exact = result["exact_information"]
    print("I(W; Z) in nats\nexact  ", "no closed form" if exact is None else f"{exact:.5f}")
    for name, remark in (("printed", "Theorem 3.12 as printed: no bound"), ("valid", "an upper bound")):
        print(
            f"{name:8}{result[f'{name}_information']:.5f} +/- {result[f'{name}_standard_error']:.5f}  "
            f"({remark})"
        )


if __name__ == "__main__":
    main()
