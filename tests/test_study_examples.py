"""The example studies, and the stored sample of each kind of folder."""

import json
import runpy
import shutil

import joblib
import numpy as np
import pytest
from helpers import ROOT, SAMPLES, snapshot
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb

X, Y = np.sin(np.arange(40.0))[:, None].round(2), np.arange(20).repeat(2) % 2
SIZES = {"n": 6, "k1": 1, "k2": 4}


def example(name, folder, monkeypatch, tmp_path, lines=30):
    path = ROOT / "examples" / name
    assert len(path.read_text().splitlines()) < lines
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    reports = gb.load_reports(folder)
    page, table = ((tmp_path / folder / export).read_text() for export in ("report.html", "bounds.tex"))
    assert all(f"{report.gap:.4f}" in page and report.name in table for report in reports)
    assert all(0 < report.gap <= report.bounds["fast_rate"].gap for report in reports)
    assert all(report.bounds["fast_rate"].gap < 0.5 for report in reports if report.loss_range == (0, 1))
    return reports


@pytest.mark.slow
def test_three_scikit_learn_models(monkeypatch, tmp_path):
    reports = example("sklearn_models.py", "cancer", monkeypatch, tmp_path)
    assert list(dict.fromkeys(report.name for report in reports)) == ["logistic", "neighbours", "forest"]


@pytest.mark.slow
def test_an_nnx_encoder_over_temperature_and_n(monkeypatch, tmp_path):
    reports = example("flax_temperature.py", "temperature", monkeypatch, tmp_path)
    assert len({(report.params["temperature"], report.n) for report in reports}) == 6
    assert (
        len({report.gap for report in reports}) == 6 and (tmp_path / "temperature/temperature.pdf").exists()
    )


@pytest.mark.slow
def test_sgld_over_noise_and_n(monkeypatch, tmp_path):
    reports = example("sgld_noise.py", "sgld", monkeypatch, tmp_path, lines=40)
    information = {(report.params["noise"], report.n): report.sgld["valid"]["mean"] for report in reports}
    assert information[0.03, 50] > information[0.03, 100] > information[0.1, 100] > 0
    assert all(report.gap < report.bounds["sgld_kl"].gap for report in reports)
    assert all(
        "sgld" in (tmp_path / "sgld" / export).read_text().lower() for export in ("bounds.tex", "bounds.csv")
    )


def sample_sweep(out, **options):
    design = gb.draw_design(0, pool_size=40, **SIZES)
    learner = (lambda key, train: 0.0 * train[0][0, 0], lambda key, state, train: state + train[0].sum())
    return gb.sweep_epochs(
        0,
        *learner,
        lambda state, data: {"scores": state * data[0][:, 0]},
        (X, Y),
        design,
        epochs=[1, 2],
        out=out,
        **options,
    )


def sample_study(out, **options):
    with joblib.parallel_config(n_jobs=1):
        learners, params = {"near": KNeighborsClassifier()}, {"n_neighbors": [1, 3]}
        return gb.study(0, learners, (X, Y), loss="zero_one", params=params, out=out, **SIZES, **options)


def runs_in(folder):
    return {path: kept for path, kept in snapshot(folder).items() if path.parent.name == "runs"}


@pytest.mark.parametrize(("name", "call"), [("sweep", sample_sweep), ("study", sample_study)])
def test_stored_samples_open_and_resume(name, call, genbound, tmp_path):
    folder = shutil.copytree(SAMPLES / "studies" / name, tmp_path / name)
    cells, stored = json.loads(genbound("estimate", folder, "--json").out)["cells"], runs_in(folder)
    assert [cell["gap"] for cell in cells] == pytest.approx(
        [report.gap for report in gb.load_reports(folder)]
    )
    try:
        call(folder)
    except ValueError as error:  # Another release of a library may change the learner, but nothing else.
        assert "made with another learner" in str(error)
        call(folder, trust_runs=True)
    assert runs_in(folder) == stored


def test_the_stored_sample_of_several_learning_rates_resumes(genbound, tmp_path):
    folder = shutil.copytree(SAMPLES / "studies" / "rates", tmp_path / "rates")
    before = gb.load_reports(folder)
    flags = ("--n", 6, "--m", 1, "--k1", 1, "--k2", 4, "--epochs", 5, "--learning-rate", 0.01, 0.1)
    assert "0 to train and 8 reused" in genbound("run", "synthetic", *flags, "--out", folder).err
    for old, new in zip(before, gb.load_reports(folder), strict=True):
        assert (new.params, new.gap) == (old.params, pytest.approx(old.gap))
