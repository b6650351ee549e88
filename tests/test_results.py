"""The page with its conclusions, the CSV files, and the tables for terminals and notebooks."""

import dataclasses
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import SAMPLES
from made_up_reports import (
    GRID,
    HOSTILE,
    awkward_study,
    exported,
    leaky,
    named,
    read_csv,
    rescaled,
    three_learners,
    without_drawing,
)

import genbound_jax as gb
from genbound_jax.data.pictures import thumbnail
from genbound_jax.exports import differences
from genbound_jax.exports.findings import conclusions
from genbound_jax.exports.text import print_summary
from genbound_jax.report.per_sample import Samples
from genbound_jax.uncertainty.compare import Difference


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


# A frame's parent asks the browser what the page holds, shows and requested, with every fold open.
PROBE = """<iframe src="report.html" width="WIDTH" onload="const page = this.contentDocument;
    page.querySelectorAll('details').forEach(each => each.open = true);
    const edge = page.documentElement.clientWidth;
    document.querySelector('#seen').textContent += JSON.stringify({
      label: page.querySelector('.label').textContent,
      markup: page.querySelectorAll('b, script').length,
      images: [...page.images].map(image => image.naturalWidth),
      requests: this.contentWindow.performance.getEntriesByType('resource').length,
      links: [...page.querySelectorAll('[src], [href]')].map(each => (each.src || each.href).slice(0, 5)),
      cut: [...page.body.querySelectorAll('*')].filter(each => each.getBoundingClientRect().right > edge)
        .map(each => each.tagName),
      scrolls: page.documentElement.scrollWidth > edge,
    }) + ','"></iframe>"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser_on_a_desk_and_a_phone(tmp_path):
    save_with_a_picture(tmp_path, awkward_study())
    gb.export_reports(tmp_path, bounds="all", baseline=HOSTILE)
    frames = "".join(PROBE.replace("WIDTH", width) for width in ("1200", "600", "360"))
    (tmp_path / "probe.html").write_text(f'<p id="seen"></p>{frames}')
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = ["chromium", *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()]
    dump = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    widths = json.loads("[{}]".format(html.unescape(re.search(r'"seen">(.*?),</p>', dump)[1])))
    assert len(widths) == 3
    for seen in widths:
        assert seen["label"] == "<b>x</b>" and seen["markup"] == seen["requests"] == 0
        assert len(seen["images"]) == 3 and min(seen["images"]) > 0 and set(seen["links"]) == {"data:"}
        assert seen["cut"] == [] and not seen["scrolls"]


def test_the_page_opens_with_a_conclusion_for_each_measure_and_folds_the_rest(tmp_path):
    errors = three_learners()
    page = exported(tmp_path, errors + [rescaled(each, 1, measure="Other") for each in errors])["report.html"]
    unfolded = page[page.index("<body>") : page.index("<details")]
    order = re.findall(r"<h2>(.*?)<|(<img|<table)", unfolded)
    assert ["".join(each) for each in order] == ["0/1 error", "Other", "<img", "<table"]
    assert unfolded.index("good has the least held-out risk") < unfolded.index("steady has the least gap")
    assert "<details open>" not in page and "@inproceedings{dong2024beyond" in page


def test_the_conclusion_follows_the_numbers():
    reports = three_learners()
    ((_, (by_risk, by_gap), _),) = conclusions(reports)
    assert by_risk.startswith(f"At n = 40, good has the least held-out risk, {reports[1].test_risk:.3g} (")
    assert "interval {:.3g} to {:.3g})".format(*reports[1].test_risk_interval) in by_risk
    assert by_gap.startswith(f"At n = 40, steady has the least gap, {reports[3].gap:.3g} (")
    assert all("unlikely to be chance" in text and "could be" not in text for text in (by_risk, by_gap))
    assert f"held-out risk of steady is {reports[3].test_risk:.3g}" in by_gap

    low = named(leaky(40, 0.1), "low")
    alike = named(leaky(40, 0.101), "alike")
    assert alike.gap != low.gap and gb.compare(low, alike)["gap"].p_value > 0.05
    by_risk, by_gap = conclusions([low, alike])[0].sentences
    assert "same held-out risk" in by_risk and "could be chance" in by_gap
    assert "not tested" in conclusions([low, named(leaky(40, 0.9, seed=1), "elsewhere")])[0].sentences[1]

    small, large = leaky(20, 0.9), leaky(40, 0.9)
    first, bound, trend, leakage = conclusions([small, large])[0].sentences
    assert f"n = 40, the risk is {large.train_risk:.3g}" in first and f"{small.gap:.3g}" in trend
    assert f"estimated at {large.bounds['fast_rate'].limit:.3g}" in bound
    assert f"AUC of {large.leakage.auc:.3f}" in leakage and "no guarantee" in leakage


def test_the_best_of_several_is_corrected_for_all_pairs(monkeypatch):
    """A p-value of 0.02 would pass alone, and among the best learner's two tests, but not among three."""
    monkeypatch.setattr(differences, "compare", lambda a, b: {"gap": Difference(0.1, (0.0, 0.2), 0.02)})
    by_gap = conclusions(three_learners())[0].sentences[1]
    assert by_gap.count("p = 0.060") == 2 and "could be chance" in by_gap and "unlikely" not in by_gap
    assert "unlikely to be chance" in conclusions(three_learners()[:4])[0].sentences[1]


def test_many_learners_are_counted_and_not_all_named():
    reports = [named(leaky(40, 0.1), "low"), *(named(leaky(40, 0.9), f"high {each}") for each in range(9))]
    (conclusion,) = conclusions(reports)
    assert "and 6 more is unlikely to be chance" in conclusion.sentences[1] and len(conclusion.contrasts) == 9


def scored(q_values):
    samples = Samples(
        index=[3, 8],
        memorisation=[0.9, 0.4],
        information=[0.5, 0.1],
        runs=[20, 20],
        train_loss=[0.05, 0.2],
        test_loss=[0.95, 0.6],
        p_value=[0.002, 0.3],
        q_value=q_values,
    )
    return dataclasses.replace(leaky(20, 0.9), samples=samples, pool_size=50, unexamined=48)


def test_samples_that_pass_are_marked(tmp_path):
    report = scored([0.05, 0.3])
    files = exported(tmp_path, [report])
    page, stored = html.unescape(files["report.html"]), read_csv(files["samples.csv"]).set_index("index")
    assert re.findall(r'class="card( flagged)?">.*?#(\d)', page, re.DOTALL) == [(" flagged", "3"), ("", "8")]
    for fact in ("training loss 0.05", "held-out loss 0.95", "p = 0.002, q = 0.05", "1 of the 2 examined"):
        assert fact in page
    assert "48 of the pool's 50 samples were never examined" in page
    frame = report.samples.to_frame()
    pd.testing.assert_frame_equal(stored[frame.columns], frame)
    assert stored.flagged.tolist() == [True, False] and set(stored.unexamined) == {48}


def test_the_page_says_when_no_sample_passes(tmp_path):
    page = exported(tmp_path, [scored([0.06, 0.3])])["report.html"]
    assert "None of the 2 examined samples is memorised" in page and "card flagged" not in page


def test_a_released_report_still_shows_its_rows(tmp_path):
    with without_drawing():
        page = gb.export_reports(SAMPLES / "format1" / "table_run", tmp_path)[0].read_text()
    (report,) = gb.load_reports(SAMPLES / "format1" / "table_run")
    assert "supersample {}, row {}".format(*report.rows.most_memorised(1)[0]) in page
    assert "stored without tests of single samples" in page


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
    assert f"{gb.compare(reports[1], reports[-1])['gap'].difference:+.4f}" in files["report.html"]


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
