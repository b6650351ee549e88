"""Every view of a result shows what undermines it, and none gives away a label that was not asked for."""

import copy
import dataclasses
import html
import io
import json
import re

import pytest
from helpers import SAMPLES
from hypothesis import given
from hypothesis import strategies as st
from made_up_reports import HOSTILE, exported, leaky, named, read_csv, three_learners, without_drawing
from matplotlib.figure import Figure
from matplotlib.text import Text

import genbound_jax as gb
from genbound_jax.exports import text
from genbound_jax.exports.results import (
    Results,
    read_results,
    shown_samples,
    with_descriptions,
    write_results,
)
from genbound_jax.plots.column import column_figure
from genbound_jax.report import Note
from genbound_jax.report.shared_notes import marks_of, shared_notes

FINDING = "7 of 80 runs went astray."
SERIOUS = Note(f"{FINDING} Look at them.", "a_new_kind")
ROUTINE = Note("More masks would help.", "more_masks")


def noted(report, *notes):
    return dataclasses.replace(report, notes=notes)


def two_of_three():
    """Both sizes of "steady" have a serious note, and all reports have a routine one."""
    return [noted(each, *[SERIOUS] * (each.name == "steady"), ROUTINE) for each in three_learners()]


def printed(write, reports):
    file = io.StringIO()
    write(reports, file)
    return file.getvalue()


def words_in(figure):
    return " ".join(" ".join(each.get_text() for each in figure.findobj(Text)).split())


def drawn(plot, reports):
    return words_in(plot(reports, Figure().add_subplot()).figure)


VIEWS = {
    "print": lambda reports: repr(gb.Reports(reports)),
    "notebook": lambda reports: gb.Reports(reports)._repr_html_(),
    "run": lambda reports: printed(text.print_summary, reports),
    "estimate": lambda reports: printed(text.print_each, reports),
    "table": lambda reports: reports[2].table(),
    "comparison": lambda reports: gb.compare(reports[0], reports[2]).table(),
    "plot_bounds": lambda reports: drawn(gb.plots.plot_bounds, reports),
    "plot_masks": lambda reports: drawn(gb.plots.plot_masks, reports[2]),
    "plot_samples": lambda reports: drawn(gb.plots.plot_samples, reports[2]),
    "plot_rows": lambda reports: drawn(gb.plots.plot_rows, reports[2]),
    "figure": lambda reports: words_in(column_figure(reports, ["fast_rate"])),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_says_a_serious_note_once_and_leaves_out_routine_ones(view):
    shown = VIEWS[view](two_of_three())
    assert shown.count(FINDING) == 1 and ROUTINE not in shown


def test_a_report_has_serious_notes_above_its_figures_and_routine_ones_below():
    for shown in (repr(two_of_three()[2]), two_of_three()[2]._repr_html_()):
        assert shown.index(SERIOUS) < shown.index("measured gap") < shown.index(ROUTINE)


def test_only_the_results_that_have_the_note_are_marked(tmp_path):
    reports, expected = two_of_three(), [False, False, True, True, False, False]
    files = exported(tmp_path, reports)
    assert [line.endswith(" a") for line in repr(gb.Reports(reports)).splitlines()[2:8]] == expected
    assert (gb.Reports(reports).to_frame().notes == SERIOUS).tolist() == expected
    for name, cell in (("bounds.csv", SERIOUS), ("samples.csv", FINDING)):
        lines = read_csv(files[name])
        assert ((lines.notes == cell) == (lines.name == "steady")).all()
    table, page = files["bounds.tex"], files["report.html"]
    assert re.findall(r"(\w+) & \$(\d+)\$\\textsuperscript\{a\}", table) == [
        ("steady", "20"),
        ("steady", "40"),
    ]
    assert table.count(f"Note a: {SERIOUS}") == page.count(SERIOUS) == page.count(ROUTINE) == 1
    assert page.index("Note a (steady)") < page.index('class="conclusion"') < page.index("<details")
    assert page.index("<details") < page.index(ROUTINE) and ROUTINE not in table


def test_the_page_and_its_table_give_a_note_one_letter(tmp_path):
    early = noted(dataclasses.replace(leaky(20, 0.1), epoch=1), Note("An early fault.", "early"))
    files = exported(tmp_path, [early, noted(dataclasses.replace(leaky(20, 0.9), epoch=2), SERIOUS)])
    assert f"Note a: {SERIOUS}" in files["bounds.tex"] and "early fault" not in files["bounds.tex"]
    assert re.findall(r"Note (\w) \(.*?epoch (\d)", files["report.html"]) == [("a", "2"), ("b", "1")]


@given(st.lists(st.none() | st.integers(0, 10**7), min_size=1, max_size=6))
def test_notes_that_differ_in_their_figures_are_said_once_with_the_range(counts):
    reports = [
        noted(leaky(20, 0.9), *([] if count is None else [Note(f"{count:,} of k2 run_3 lost 0.5%.", "lost")]))
        for count in counts
    ]
    notes, found = shared_notes(reports), [count for count in counts if count is not None]
    assert [bool(marks_of(report, notes)) for report in reports] == [count is not None for count in counts]
    if found:
        (shared,) = notes
        span = " to ".join(f"{count:,}" for count in sorted({min(found), max(found)}))
        assert shared.note == f"{span} of k2 run_3 lost 0.5%." and bool(shared.subject) == (None in counts)


def test_a_note_stays_text(tmp_path):
    reports = [noted(named(leaky(20, 0.9), HOSTILE), Note(HOSTILE, "odd")), named(leaky(20, 0.1), "plain")]
    files = exported(tmp_path, reports)
    assert "<b>" not in files["report.html"] + files["bounds.tex"] + gb.Reports(reports)._repr_html_()
    assert read_csv(files["bounds.csv"]).notes[0] == read_csv(files["samples.csv"]).notes[0] == "'" + HOSTILE
    gb.plots.plot_bounds(reports, Figure().add_subplot()).figure.draw_without_rendering()


def test_files_and_copies_keep_the_kind_and_the_severity(tmp_path):
    report = noted(leaky(20, 0.9), SERIOUS, ROUTINE)
    gb.save_reports(tmp_path, [report])
    (cell,) = json.loads((tmp_path / "results.json").read_text())["cells"]
    assert (cell["notes"], cell["note_severities"]) == ([SERIOUS, ROUTINE], ["serious", "routine"])
    for again in (gb.load_reports(tmp_path)[0], copy.deepcopy(report)):
        assert [(note.kind, note.is_serious) for note in again.notes] == [
            ("a_new_kind", True),
            ("more_masks", False),
        ]


def test_notes_of_format_3_get_a_severity_and_lose_the_labels_that_they_quoted(tmp_path):
    folder = SAMPLES / "format3_notes"
    assert "private-" in (folder / "results.json").read_text()
    reports = gb.load_reports(folder)
    assert [[note.is_serious for note in each.notes] for each in reports] == [
        [True, False, False],
        [True, False, True],
    ]
    files = exported(tmp_path, reports)
    for shown in (*files.values(), (tmp_path / "results.json").read_text()):
        assert "private-" not in shown
    assert "values that no label takes. They all count as errors" in files["bounds.tex"]
    assert "from an earlier release" in files["bounds.tex"]


def test_descriptions_are_stored_for_the_shown_samples_alone_and_stay_text(tmp_path):
    def describe(index):
        return {"index": index, "label": f'{HOSTILE} <lambda>,\n"text {index}."'}

    report = leaky(40, 0.9)
    shown, top = shown_samples(report, describe), report.samples.flagged().index.tolist()
    assert 10 < len(top) < len(report.samples)
    write_results(tmp_path, Results([with_descriptions(report, shown)], {}, {}, [shown]))
    assert set(map(int, re.findall(r"text (\d+)\.", (tmp_path / "results.json").read_text()))) == set(top)
    # Saved again, the report alone has them.
    files = exported(tmp_path / "again", gb.load_reports(tmp_path))
    cells = read_csv(files["samples.csv"]).set_index("index").description.dropna().to_dict()
    assert cells == {index: "'" + describe(index)["label"] for index in top}
    labels = re.findall(r'class="label">(.*?)</span>', files["report.html"], re.DOTALL)
    assert list(map(html.unescape, labels)) == [describe(index)["label"] for index in top]
    assert "<b>" not in files["report.html"]


def test_the_samples_of_a_released_results_file_are_still_shown(tmp_path):
    stored = json.loads((SAMPLES / "format1" / "table_run" / "results.json").read_text())
    (report,) = gb.load_reports(SAMPLES / "format1" / "table_run")
    supersample, row = report.rows.most_memorised(1)[0]
    pair = [{"index": 1, "label": "left"}, {"index": 2, "label": "right"}]
    stored["samples"] = [[{"supersample": supersample, "row": row, "samples": pair}]]
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert [sample["label"] for sample in read_results(tmp_path).samples[0]] == ["left", "right"]
    with without_drawing():
        page = gb.export_reports(tmp_path)[0].read_text()
    assert re.findall(r'class="label">(.*?)<', page) == ["left", "right"]


def test_the_new_figures_reach_every_view(tmp_path):
    report = dataclasses.replace(leaky(20, 0.9), outputs="logits of 3 classes")
    files, frame = exported(tmp_path, [report]), gb.Reports([report]).to_frame()
    for shown in (repr(report), printed(text.print_each, [report]), files["report.html"]):
        assert "read as logits of 3 classes" in shown and "no guarantee of privacy" in shown
        assert f"{report.leakage.auc:.3f}" in shown and report.samples.summary() in html.unescape(shown)
    for view in ("print", "notebook", "run", "estimate"):
        assert "[{:.4f}, {:.4f}]".format(*report.test_risk_interval) in VIEWS[view]([report])
    for table in (frame, read_csv(files["bounds.csv"])):
        figures = table.loc[0, ["test_risk_low", "test_risk_high", "attack_auc", "attack_auc_low"]].tolist()
        assert figures == pytest.approx(
            [*report.test_risk_interval, report.leakage.auc, report.leakage.auc_interval[0]]
        )
    (bar,) = column_figure([report], []).axes[0].collections[0].get_segments()
    assert tuple(bar[:, 1]) == report.test_risk_interval
