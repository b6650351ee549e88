"""Users' text in the exports, the CSV files, and the tables for terminals and notebooks."""

import dataclasses
import io
import json

import numpy as np
import pytest
from helpers import SAMPLES
from made_up_reports import (
    GRID,
    HOSTILE,
    exported,
    leaky,
    named,
    read_csv,
    rescaled,
    three_learners,
)

import genbound_jax as gb
from genbound_jax.data.pictures import thumbnail
from genbound_jax.exports.text import print_summary


def hostile(n):
    report = leaky(n, 0.9)
    bounds = {**report.bounds, HOSTILE: report.bounds["fast_rate"]}
    return dataclasses.replace(report, loss=HOSTILE, bounds=bounds)


def save_with_a_picture(folder, reports):
    gb.save_reports(folder, reports, {"task": HOSTILE, "<script>": "</td><img src=//x.invalid/>"})
    stored = json.loads((folder / "results.json").read_text())
    top = reports[0].samples.most_memorised(1).index.item()
    sample = {"index": top, "label": "<b>x</b>", "thumbnail": thumbnail(np.zeros((8, 8, 1), np.uint8))}
    stored["samples"] = [[{"supersample": 0, "row": 0, "samples": [sample]}]]
    (folder / "results.json").write_text(json.dumps(stored))


def test_exports_keep_text_as_text(genbound, tmp_path):
    save_with_a_picture(tmp_path, [hostile(20), hostile(40)])
    genbound("report", tmp_path)
    rows = read_csv((tmp_path / "bounds.csv").read_text())
    assert len(rows) == 10 and rows.loss[0] == "'" + HOSTILE
    assert rows.bound_gap[0] == hostile(20).bounds["square_root"].gap
    table, page = (tmp_path / "bounds.tex").read_text(), (tmp_path / "report.html").read_text()
    assert r"{\textbackslash}frac \& 5\%\_\{" in table and "<b>" not in table + page
    assert "&lt;b&gt;x&lt;/b&gt;</span>" in page and "<script>" not in page
    assert (tmp_path / "bounds.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "bounds.png").read_bytes()[1:4] == b"PNG"


def test_learners_reach_every_export(tmp_path):
    reports = [named(leaky(n, leak), HOSTILE, leak=leak, gap="=1+1") for n, leak in GRID]
    files = exported(tmp_path, reports)
    loaded, bound = gb.load_reports(tmp_path), reports[-1].bounds["variance"]
    last = loaded.to_frame().iloc[-1]
    assert last[["name", "leak", "params.gap", "gap"]].tolist() == [HOSTILE, 0.9, "=1+1", reports[-1].gap]
    assert last.filter(like="variance").tolist() == [bound.limit, *bound.interval, bound.gap]
    assert "<b>" not in loaded._repr_html_() and "leak = 0.9" in loaded._repr_html_()
    last = read_csv(files["bounds.csv"]).iloc[-1]
    assert last[["name", "leak", "params.gap", "limit"]].tolist() == [
        "'" + HOSTILE,
        0.9,
        "'=1+1",
        bound.limit,
    ]
    assert "\nleak & $n$ & " in files["bounds.tex"] and "\n0.9 & $40$ & " in files["bounds.tex"]
    assert "{:.4f} to {:.4f}".format(*bound.interval) in files["report.html"]
    assert f"{abs(gb.compare(reports[1], reports[-1])['gap'].difference):.4f}" in files["report.html"]


def test_reports_print_with_one_line_each():
    reports = gb.Reports(three_learners())
    title, _, *lines, _ = str(reports).splitlines()
    assert (
        title == "6 reports"
        and repr(gb.Reports()) == "0 reports"
        and "0 reports" in gb.Reports()._repr_html_()
    )
    for line, report in zip(lines, reports, strict=True):
        assert line.startswith(report.name) and f"{report.test_risk:.4f}" in line
        assert line.endswith(f" {report.bounds['fast_rate'].limit:.4f}")
    (released,) = gb.load_reports(SAMPLES / "format1" / "run")
    assert f"({released.bounds['fast_rate'].gap:.4f})" in repr(gb.Reports([released]))


def test_wide_characters_and_accents_keep_the_columns_in_line():
    """A terminal gives each of these names four places."""
    names = ["tree", "决策", "cafe\u0301", "\uff21\uff22"]
    reports, printed = [named(leaky(20, 0.9), name) for name in names], io.StringIO()
    print_summary(reports, printed)
    for table in (repr(gb.Reports(reports)), printed.getvalue()):
        rests = [line.removeprefix(name) for line in table.splitlines() for name in names if name in line]
        assert len(rests) == len(names) and len(set(rests)) == 1


def test_the_summary_keeps_large_figures_and_measures_apart():
    wide, printed = rescaled(leaky(20, 0.9), 1e6, loss="squared_error"), io.StringIO()
    print_summary([leaky(20, 0.9), wide], printed)
    assert f" ({wide.bounds['square_root'].gap:.4f}) " in printed.getvalue()
    assert "\nSquared error  20 " in printed.getvalue()


@pytest.mark.parametrize(
    "content", [None, "{", "[]", '{"format": 1, "cells": []}', '{"format": 1, "cells": [{"format": 1}]}']
)
def test_bad_results(genbound, tmp_path, content):
    if content:
        (tmp_path / "results.json").write_text(content)
    assert genbound("report", tmp_path, status=2).err.startswith("genbound: ")
