"""Reports for the tests of figures and exports. A few are estimated, and the others are their copies."""

import contextlib
import dataclasses
import functools
import io
from unittest import mock

import numpy as np
import pandas as pd

import genbound_jax as gb
from genbound_jax.langevin.information import SGLDInformation

HOSTILE = r"=<b>x</b> $\frac & 5%_{"
GRID = [(n, leak) for leak in (0.1, 0.9) for n in (20, 40)]


@functools.cache
def leaky(n, leak, error=0.3, seed=0):
    """The report of a learner that makes a share `leak` fewer errors on its training samples."""
    design = gb.draw_design(seed, pool_size=5000, n=n, k1=4, k2=20)
    trained = design.masks[..., None] == np.arange(2)
    errors = np.random.default_rng(0).random(trained.shape) < np.where(trained, error * (1 - leak), error)
    return dataclasses.replace(gb.estimate(design, gb.stored_losses(errors)), loss="zero_one")


def named(report, name, **params):
    return dataclasses.replace(report, name=name, params=params)


def with_sgld(report, nats):
    each_run = nats * np.random.default_rng(0).uniform(0.9, 1.1, (5, report.k1, report.k2))
    return gb.with_sgld_bounds(report, SGLDInformation(*each_run, is_estimate=False))


def three_learners():
    """At each n, "good" has the least held-out risk, and "steady" has the least gap but errs most."""
    kinds = {"good": (0.9, 0.1), "steady": (0.02, 0.5), "leaky": (0.9, 0.3)}
    return [named(leaky(n, *kind), name) for name, kind in kinds.items() for n in (20, 40)]


def rescaled(report, factor, **changes):
    """The report of `factor` times the loss, as far as the exports read it."""

    def times(value):
        return (
            None
            if value is None
            else tuple(map(times, value))
            if isinstance(value, tuple)
            else factor * value
        )

    def scaled(record, names):
        return dataclasses.replace(record, **{name: times(getattr(record, name)) for name in names})

    bounds = {
        name: scaled(each, ("gap", "risk", "limit", "interval")) for name, each in report.bounds.items()
    }
    figures = scaled(
        report, ("train_risk", "test_risk", "gap", "gap_interval", "test_risk_interval", "loss_range")
    )
    return dataclasses.replace(figures, bounds=bounds, **changes)


def awkward_study():
    """Long, accented and hostile names; huge and tiny losses; SGLD; and too many lines for one page."""
    names = ["[β-VAE] café × µ", "Żółć Привет 模型 ą", HOSTILE, "gradient_boosting_" * 4, "*a | b -- c"]  # noqa: RUF001
    plain = [
        named(leaky(n, 0.9 if place % 2 else 0.1), name) for place, name in enumerate(names) for n in (20, 40)
    ]
    plain[:2] = [with_sgld(plain[0], 30.0), with_sgld(plain[1], 8e6)]
    huge = [rescaled(report, 3e7, loss="squared_error", measure="Δ price²") for report in plain[2:]]
    tiny = [rescaled(report, 1e-5, loss="<lambda>", clipped=0.012) for report in plain[2:]]
    return plain + huge + tiny


def without_drawing():
    """Figures take nine tenths of an export's time."""
    return mock.patch("genbound_jax.exports.writing.column_files", return_value={"png": b"a", "pdf": b"b"})


def read_csv(text):
    return pd.read_csv(io.StringIO(text))


def exported(folder, reports, *, draw=False, **options):
    """The text of the page, the table and the CSV files, by their names. None keeps the stored reports."""
    if reports is not None:
        gb.save_reports(folder, reports)
    with contextlib.nullcontext() if draw else without_drawing():
        paths = gb.export_reports(folder, **options)
    return {path.name: path.read_text("utf-8") for path in paths if path.suffix not in (".png", ".pdf")}
