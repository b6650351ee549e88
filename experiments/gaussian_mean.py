"""SGLD estimating a Gaussian mean, where I(W; Z) is known: Theorem 3.12 as printed against the valid form."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from jaxtyping import Array, Float, PRNGKeyArray

import genbound_jax as gb
from genbound_jax.cli.guard import short_errors
from genbound_jax.langevin.information import SGLDInformation
from genbound_jax.support.arrays import check_count

_CHUNK = 250
_LARGEST = 10**6

Carry = tuple[Float[Array, ""], optax.OptState]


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


class Result(TypedDict):
    """What `--json` prints. Informations are in nats, and the exact one is known for the full batch alone."""

    format: int
    exact_information: float | None
    printed_information: float
    printed_standard_error: float
    valid_information: float
    valid_standard_error: float
    config: dict[str, float | None]


def mean_information(flags: Flags) -> float:
    """I(W_T; Z) with a full batch, where W_T is the data's mean times a number, plus Gaussian noise."""
    kept = (1 - flags.learning_rate) ** np.arange(flags.steps)
    signal = (flags.learning_rate * kept.sum()) ** 2 / flags.n
    noise = flags.noise_std**2 * (kept**2).sum()
    return float(np.log1p(signal / noise) / 2)


def _loss(w: Float[Array, ""], tuples: Float[Array, "batch m"]) -> Float[Array, ""]:
    return ((w - tuples.mean(1)) ** 2).mean() / 2


def _batch(key: PRNGKeyArray, data: Float[Array, " n"], flags: Flags) -> Float[Array, "batch m"]:
    if flags.batch_size is None:
        return data[:, None]
    if flags.m == 1:
        return jax.random.choice(key, data, (flags.batch_size, 1), replace=False)
    choices = flags.n - np.arange(flags.m)[:, None]
    rows = jax.random.randint(key, (flags.m, flags.batch_size), 0, choices)
    for place in reversed(range(flags.m - 1)):  # Later rows step over earlier ones, so they are distinct.
        later = slice(place + 1, None)
        rows = rows.at[later].add(rows[later] >= rows[place])
    return data[rows.T]


def _run(key: PRNGKeyArray, flags: Flags) -> SGLDInformation:
    """One training, on a new data set."""
    data_key, noise_key, batch_key = jax.random.split(key, 3)
    held_out_tuples = flags.held_out // flags.m
    samples = jax.random.normal(data_key, (flags.n + held_out_tuples * flags.m,))
    data, held_out = samples[: flags.n], samples[flags.n :].reshape(-1, flags.m)
    optimizer = gb.sgld(flags.learning_rate, flags.noise_std, key=noise_key)

    def step(carry: Carry, key: PRNGKeyArray) -> tuple[Carry, None]:
        w, state = carry
        batch = _batch(key, data, flags)
        tracking = gb.gradient_samples(_loss, w, batch, held_out)
        if flags.m == 1:
            # Every sample's gradient gives the batch covariance exactly; a batch's own reads a little low.
            tracking["samples"] = gb.gradient_samples(_loss, w, data[:, None])["samples"]
            tracking["sample_scale"] = 1 / len(batch) - 1 / flags.n
        updates, state = optimizer.update(jax.grad(_loss)(w, batch), state, w, **tracking)
        return (jnp.add(w, updates), state), None

    start = jnp.zeros(())
    batch_keys = jax.random.split(batch_key, flags.steps)
    (_, state), _ = jax.lax.scan(step, (start, optimizer.init(start)), batch_keys)
    return gb.sgld_information(state)


def _check(flags: Flags) -> None:
    check_count("--n", flags.n, 2, _LARGEST)
    check_count("--steps", flags.steps, 1, _LARGEST)
    check_count("--m", flags.m, 1, _LARGEST)
    check_count("--held-out", flags.held_out, 2 * flags.m, _LARGEST)
    check_count("--runs", flags.runs, 2, _LARGEST)
    check_count("--seed", flags.seed, 0, _LARGEST)
    if flags.batch_size is not None:
        check_count("--batch-size", flags.batch_size, 2, flags.n if flags.m == 1 else _LARGEST)
    if flags.m > 1 and (flags.batch_size is None or flags.m > flags.n):
        raise ValueError("With --m above 1, give a --batch-size, and keep m at most n.")


def _mean_and_error(values: Float[Array | np.ndarray, " runs"]) -> tuple[float, float]:
    doubles = np.asarray(values, float)
    return float(doubles.mean()), float(doubles.std(ddof=1) / np.sqrt(len(doubles)))


def measure(flags: Flags) -> Result:
    """The three informations, with standard errors over runs."""
    _check(flags)
    keys = jax.random.split(jax.random.key(flags.seed), flags.runs)
    runs = jax.lax.map(lambda key: _run(key, flags), keys, batch_size=_CHUNK)
    if not np.isfinite(runs.valid).all():
        raise ValueError("The runs diverged. Use a learning rate below 2.")
    full_batch = flags.m == 1 and flags.batch_size in (None, flags.n)
    printed, printed_error = _mean_and_error(runs.printed_full)
    valid, valid_error = _mean_and_error(runs.valid)
    return Result(
        format=1,
        exact_information=mean_information(flags) if full_batch else None,
        printed_information=printed,
        printed_standard_error=printed_error,
        valid_information=valid,
        valid_standard_error=valid_error,
        config=dataclasses.asdict(flags),
    )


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
    printed = f"{result['printed_information']:.5f} +/- {result['printed_standard_error']:.5f}"
    valid = f"{result['valid_information']:.5f} +/- {result['valid_standard_error']:.5f}"
    print(f"printed {printed}  (Theorem 3.12 as printed: no bound)")
    print(f"valid   {valid}  (an upper bound)")


if __name__ == "__main__":
    main()
