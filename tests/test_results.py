"""The page, the exports and the plots."""

import csv
import dataclasses
import functools
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import SAMPLES, draw_masks
from matplotlib.figure import Figure

import genbound_jax as gb
from genbound_jax.data.pictures import thumbnail
from genbound_jax.exports.figures import bounds_figure, into_panels
from genbound_jax.exports.findings import findings
from genbound_jax.exports.text import print_summary
from genbound_jax.exports.writing import samples_csv

HOSTILE = r"=<b>x</b> $\frac & 5%_{"


def report_at(n):
    losses = gb.stored_losses(np.random.default_rng(n).random((2, 8, n, 2)) < 0.3)
    report = gb.estimate(draw_masks(n, 2, 8), losses)
    return dataclasses.replace(
        report, loss=HOSTILE, bounds={**report.bounds, HOSTILE: report.bounds["fast_rate"]}
    )


@pytest.fixture
def folder(genbound, tmp_path):
    gb.save_reports(
        tmp_path, [report_at(10), report_at(20)], {"task": HOSTILE, "<script>": "</td><img src=//x.invalid/>"}
    )
    stored = json.loads((tmp_path / "results.json").read_text())
    i, row, top = 0, 0, report_at(10).samples.most_memorised(1).index.item()
    samples = [{"index": top, "label": "<b>x</b>", "thumbnail": thumbnail(np.zeros((8, 8, 1), np.uint8))}]
    stored["samples"] = [[{"supersample": i, "row": row, "samples": samples}]]
    (tmp_path / "results.json").write_text(json.dumps(stored))
    genbound("report", tmp_path)
    return tmp_path


def test_exports_keep_text_as_text(folder):
    rows = list(csv.DictReader((folder / "bounds.csv").read_text().splitlines()))
    assert len(rows) == 10 and rows[0]["loss"] == "'" + HOSTILE
    assert float(rows[0]["bound_gap"]) == report_at(10).bounds["square_root"].gap
    assert (
        r"=\textless{}b\textgreater{}x\textless{}/b\textgreater{} \$\textbackslash{}frac \& 5\%\_\{"
        in (folder / "bounds.tex").read_text()
    )
    assert (folder / "bounds.pdf").read_bytes().startswith(b"%PDF") and (folder / "bounds.png").read_bytes()[
        1:4
    ] == b"PNG"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(folder):
    """A frame's parent asks the browser what the page holds, shows and requested."""
    (folder / "probe.html").write_text(
        """<iframe src="report.html" onload="const page = this.contentDocument;
        document.body.textContent = JSON.stringify({
          label: page.querySelector('.label').innerText,
          markup: page.querySelectorAll('b, script').length,
          images: [...page.images].map(image => image.naturalWidth),
          requests: this.contentWindow.performance.getEntriesByType('resource').length,
          links: [...page.querySelectorAll('[src], [href]')].map(each => (each.src || each.href).slice(0, 5)),
        })"></iframe>"""
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run"
    flags += " --disable-background-networking --disable-component-update --disable-sync"
    flags += " --allow-file-access-from-files --dump-dom" + " --no-sandbox" * (
        hasattr(os, "geteuid") and os.geteuid() == 0
    )
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={folder / 'profile'}",
        (folder / "probe.html").as_uri(),
    ]
    dump = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(re.search(r"\{.*\}", dump)[0])
    assert seen["label"] == "&lt;b&gt;x&lt;/b&gt;" and seen["markup"] == seen["requests"] == 0
    assert len(seen["images"]) == 3 and min(seen["images"]) > 0 and set(seen["links"]) == {"data:"}


def test_plots_draw_on_a_given_axis():
    ax, reports = Figure().add_subplot(), [report_at(20), report_at(10)]
    assert gb.plots.plot_bounds(reports, ax, bounds=["fast_rate"], floors=False) is ax
    assert ax.lines[0].get_xydata().tolist() == [
        [each.n, each.bounds["fast_rate"].gap] for each in reports[::-1]
    ]
    assert sum(bar.get_height() for bar in gb.plots.plot_rows(reports[0]).patches) == 40
    with pytest.raises(ValueError, match="one report for each m"):
        gb.plots.plot_bounds(reports * 2, ax, x="m")


@functools.cache
def leaky(n, leak, seed=0):
    """The report of a learner that makes a share `leak` fewer errors on its training samples."""
    design = gb.draw_design(seed, pool_size=5000, n=n, k1=4, k2=20)
    trained = design.masks[..., None] == np.arange(2)
    errors = np.random.default_rng(0).random(trained.shape) < np.where(trained, 0.3 * (1 - leak), 0.3)
    return gb.estimate(design, gb.stored_losses(errors))


def named(report, name, **params):
    return dataclasses.replace(report, name=name, params=params)


def drawn(reports, **options):
    return gb.plots.plot_bounds(reports, Figure().add_subplot(), **options)


def joined(ax, label):
    return [line.get_xydata().tolist() for line in ax.lines if line.get_label() == label]


def legend(owner):
    return [text.get_text() for text in owner.get_texts()]


def test_a_line_never_joins_two_learners():
    a, b = named(leaky(20, 0.9), "a"), named(leaky(40, 0.1), "b")
    ax = drawn([a, b])
    assert joined(ax, "Measured gap") == [[[20, a.gap]], [[40, b.gap]]]
    assert len({line.get_color() for line in ax.lines}) == 2 and legend(ax.get_legend())[:2] == ["a", "b"]
    assert {line.get_linestyle() for line in drawn([a, b], x="name").lines} == {"None"}


GRID = [(n, leak) for leak in (0.1, 0.9) for n in (20, 40)]


def test_any_parameter_is_an_axis_and_the_rest_make_lines():
    reports = [named(leaky(n, leak), None, leak=leak, fixed=1) for n, leak in GRID]
    ax = drawn(reports, x="leak")
    assert legend(ax.get_legend())[:2] == ["n = 20", "n = 40"]
    assert joined(ax, "Fast-rate limit")[1] == [
        [leak, leaky(40, leak).bounds["fast_rate"].limit] for leak in (0.1, 0.9)
    ]
    figure = bounds_figure(*into_panels(reports))
    assert len(figure.axes) == 1 and legend(figure.legends[0])[:2] == ["leak = 0.1", "leak = 0.9"]
    with pytest.raises(ValueError, match=r"Unknown x 'rate'.* leak"):
        drawn(reports, x="rate")


def test_bars_sit_on_their_marks_and_floors_are_left_out():
    report = leaky(20, 0.9)
    ax = drawn([report], bounds=["fast_rate"])
    limit, plug_in, gap = ax.lines
    assert plug_in.get_ydata().tolist() == [report.bounds["fast_rate"].gap]
    for line, bar in zip((limit, gap), ax.collections, strict=True):
        ends = bar.get_transform().transform(bar.get_segments()[0])
        x, y = line.get_transform().transform(line.get_xydata())[0]
        assert ends[0, 0] == ends[1, 0] == x and ends[0, 1] <= y <= ends[1, 1]
    assert "Floor" in legend(drawn([report], floors=True).get_legend())


def test_the_plot_against_masks_ends_at_the_report():
    report = leaky(20, 0.9)
    curve, limit, _ = gb.plots.plot_masks(report, Figure().add_subplot(), bounds=["fast_rate"]).lines
    assert curve.get_xydata()[-1] == pytest.approx([20, report.bounds["fast_rate"].gap])
    assert limit.get_ydata()[0] == report.bounds["fast_rate"].limit


def test_single_samples_reach_the_plot_and_the_csv_file(tmp_path):
    report = leaky(20, 0.9)
    ax = gb.plots.plot_samples(report, Figure().add_subplot(), named=1)
    assert ax.collections[0].get_offsets()[:, 0].tolist() == report.samples.memorisation.tolist()
    assert ax.texts[0].get_text() == f"#{report.samples.most_memorised(1).index[0]}"
    stored = pd.read_csv(io.StringIO(samples_csv([report])), index_col="index")
    pd.testing.assert_frame_equal(stored[["memorisation", "information", "runs"]], report.samples.to_frame())


def test_a_released_report_still_shows_its_rows(tmp_path):
    gb.export_reports(SAMPLES / "format1" / "table_run", tmp_path)
    (report,) = gb.load_reports(SAMPLES / "format1" / "table_run")
    row = "supersample {}, row {}".format(*report.rows.most_memorised(1)[0])
    assert row in (tmp_path / "report.html").read_text()


def test_learners_reach_every_export(genbound, tmp_path):
    reports = [named(leaky(n, leak), HOSTILE, leak=leak, gap="=1+1") for n, leak in GRID]
    gb.save_reports(tmp_path, reports)
    genbound("report", tmp_path)
    loaded, bound = gb.load_reports(tmp_path), reports[-1].bounds["variance"]
    last = loaded.to_frame().iloc[-1]
    assert last[["name", "leak", "params.gap", "gap"]].tolist() == [HOSTILE, 0.9, "=1+1", reports[-1].gap]
    assert last.filter(like="variance").tolist() == [bound.limit, *bound.interval, bound.gap]
    assert "<b>" not in loaded._repr_html_() and "leak = 0.9" in loaded._repr_html_()
    last = list(csv.DictReader((tmp_path / "bounds.csv").read_text().splitlines()))[-1]
    assert [last[key] for key in ("name", "leak", "params.gap")] == ["'" + HOSTILE, "0.9", "'=1+1"]
    assert float(last["limit"]) == bound.limit
    table = (tmp_path / "bounds.tex").read_text()
    assert r"leak & $n$ & Train & Gap & Square-root" in table and r"$4 \times 20$" in table
    assert "[{:.3f}, {:.3f}]".format(*bound.interval) in table
    difference = gb.compare(reports[-1], reports[1])["gap"].difference
    assert f"{difference:+.4f}" in (tmp_path / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_table_compiles(folder):
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{bounds}\end{document}"
    (folder / "paper.tex").write_text(document)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=folder, capture_output=True, timeout=60)
    assert (folder / "paper.pdf").exists()


def test_the_findings_follow_the_numbers():
    low, high = named(leaky(40, 0.1), "low"), named(leaky(40, 0.9), "high")
    ranking, difference, bound = findings([high, low])
    assert f"low has the least gap, {low.gap:.3g}" in ranking and "unlikely to be chance" in difference
    assert f"estimated at {min(each.limit for each in low.bounds.values()):.3g}" in bound
    assert "could be chance" in findings([low, named(leaky(40, 0.101), "alike")])[1]
    assert "not tested" in findings([low, named(leaky(40, 0.9, seed=1), "elsewhere")])[1]
    first, _, trend = findings([leaky(20, 0.9), leaky(40, 0.9)])
    assert f"n = 40, the risk is {high.train_risk:.3g}" in first and f"{leaky(20, 0.9).gap:.3g}" in trend


def test_large_figures_keep_apart():
    wide = gb.estimate(
        draw_masks(6, 1, 4), gb.stored_losses(np.eye(48)[0].reshape(1, 4, 6, 2) * 1e6, loss_range=(0, 1e6))
    )
    printed = io.StringIO()
    print_summary([wide], printed)
    assert f" ({wide.bounds['square_root'].gap:.4f}) " in printed.getvalue()


@pytest.mark.parametrize(
    "content", [None, "{", "[]", '{"format": 1, "cells": []}', '{"format": 1, "cells": [{"format": 1}]}']
)
def test_bad_results(genbound, tmp_path, content):
    if content:
        (tmp_path / "results.json").write_text(content)
    assert genbound("report", tmp_path, status=2).err.startswith("genbound: ")
