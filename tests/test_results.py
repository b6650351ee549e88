"""The page, the exports and the plots."""

import csv
import dataclasses
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import draw_masks
from matplotlib.figure import Figure

import genbound_jax as gb
from genbound_jax.data.pictures import thumbnail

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
    i, row = report_at(10).rows.most_memorised(1)[0]
    samples = [{"index": 0, "label": "<b>x</b>", "thumbnail": thumbnail(np.zeros((8, 8, 1), np.uint8))}]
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
    assert len(seen["images"]) == 2 and min(seen["images"]) > 0 and set(seen["links"]) == {"data:"}


def test_plots_draw_on_a_given_axis():
    ax, reports = Figure().add_subplot(), [report_at(20), report_at(10)]
    assert gb.plots.plot_bounds(reports, ax, bounds=["fast_rate"], floors=False) is ax
    assert ax.lines[0].get_xydata().tolist() == [
        [each.n, each.bounds["fast_rate"].gap] for each in reports[::-1]
    ]
    assert sum(bar.get_height() for bar in gb.plots.plot_rows(reports[0]).patches) == 40
    with pytest.raises(ValueError, match="one report for each m"):
        gb.plots.plot_bounds(reports, ax, x="m")


@pytest.mark.parametrize(
    "content", [None, "{", "[]", '{"format": 1, "cells": []}', '{"format": 1, "cells": [{"format": 1}]}']
)
def test_bad_results(genbound, tmp_path, content):
    if content:
        (tmp_path / "results.json").write_text(content)
    assert genbound("report", tmp_path, status=2).err.startswith("genbound: ")
