"""The table for a paper: its lines, digits, caption and differences, and that it compiles."""

import dataclasses
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import SAMPLES
from hypothesis import given
from hypothesis import strategies as st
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
    with_sgld,
)

import genbound_jax as gb
from genbound_jax.exports.columns import Digits, p_number
from genbound_jax.exports.differences import holm
from genbound_jax.exports.latex_text import latex_text
from genbound_jax.report import Bound

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


def lines_of(table, start):
    """The plain cells of each line that starts so."""
    plain = re.sub(r"\{\\fontsize\{7\}\{9.5\}\\selectfont(.*?)\}| \\\\", r"\1", table.replace("$", ""))
    return [line.split(" & ") for line in plain.splitlines() if line.startswith(f"{start} & ")]


def caption_of(table):
    return re.search(r"^\\caption\{(.*)\}$", table, re.MULTILINE)[1].replace("~", " ")


def test_a_line_has_both_risks_the_gap_and_one_bound(tmp_path):
    reports = three_learners()
    table = exported(tmp_path, reports)["bounds.tex"]
    assert table.count(r"\begin{tabular*}") == 1
    for report in reports:
        risks = [f"{value:.3f}" for value in (report.train_risk, report.test_risk, report.gap)]
        bound = report.bounds["fast_rate"].limit
        assert [report.name, str(report.n), *risks, f"{bound:.3f}"] in lines_of(table, report.name)
    for report, below in zip(reports, lines_of(table, ""), strict=False):
        intervals = [
            "[{:.3f}, {:.3f}]".format(*ends) for ends in (report.test_risk_interval, report.gap_interval)
        ]
        assert below == ["", "", "", *intervals, ""]
    assert len(lines_of(table, "")) == len(reports)
    for fact in ("80 runs", "4 supersamples", "20 masks", "0/1 error has the range [0, 1]", "an estimate"):
        assert fact in caption_of(table)


def test_bounds_chooses_the_columns(tmp_path):
    reports = three_learners()
    table = exported(tmp_path, reports, bounds=["binary_kl", "variance"])["bounds.tex"]
    first, _, further, _ = lines_of(table, "leaky")
    limits = [f"{reports[4].bounds[name].limit:.3f}" for name in ("binary_kl", "variance")]
    assert [first[-1], further[-1]] == limits and "Fast-rate" not in table
    assert "Square-root" in exported(tmp_path, reports, bounds="all")["bounds.tex"]
    with pytest.raises(ValueError, match=r"Unknown bound 'fast'.*fast_rate"):
        exported(tmp_path, reports, bounds=["fast"])


def test_two_ranges_of_a_lambda_are_two_labelled_blocks(tmp_path):
    narrow, wide = (rescaled(leaky(20, 0.9), top, loss="<lambda>") for top in (2, 8))
    files = exported(tmp_path, [dataclasses.replace(narrow, clipped=0.031), wide])
    for text in files.values():
        assert "lambda" not in text
    for text in (files["bounds.tex"], files["report.html"]):
        assert "Custom loss, range [0, 2]" in text and "Custom loss, range [0, 8]" in text
    assert r"3.1\% of the losses were clipped" in caption_of(files["bounds.tex"])
    facts = read_csv(files["bounds.csv"])[["loss_high", "clipped"]].fillna(0).drop_duplicates()
    assert facts.to_numpy().tolist() == [[2, 0.031], [8, 0]]


def test_the_caption_gives_the_grid_of_the_bounds_that_are_shown(tmp_path):
    report = leaky(20, 0.9)
    grids = {"square_root": 5, "fast_rate": 2}
    bounds = {name: dataclasses.replace(report.bounds[name], grid=grid) for name, grid in grids.items()}
    for name, grid in grids.items():
        files = exported(tmp_path, [dataclasses.replace(report, bounds=bounds, grid=2)], bounds=[name])
        assert f"on {grid} levels" in caption_of(files["bounds.tex"])
    assert read_csv(files["bounds.csv"]).grid.tolist() == [5, 2]


def test_a_gallery_of_the_whole_half_is_one_measure(tmp_path):
    reports = [dataclasses.replace(leaky(n, 0.9), loss="retrieval", measure="R@1", m=n) for n in (20, 40)]
    table = exported(tmp_path, reports)["bounds.tex"]
    assert re.findall(r"\\textbf\{(.*?)\}", table) == ["R@1, m = n"] and "(Retrieval error)" in table


def test_with_a_base_the_words_tell_the_training_size_from_the_rows(tmp_path):
    small, large = (dataclasses.replace(leaky(n, 0.9), loss="retrieval", m=n) for n in (40, 20))
    large = dataclasses.replace(large, n=180)
    files = exported(tmp_path, [small, large])
    assert "n = 180 (20 rows masked)" in repr(large) and "masked" not in repr(small)
    methods = re.search(r'class="methods">(.*)', files["report.html"])[1]
    for text in (caption_of(files["bounds.tex"]), methods):
        assert "(r = 20 at n = 180)" in text and "m = r" in text and "n pairs" not in text
    assert "half of paired" not in files["report.html"]
    assert read_csv(files["bounds.csv"]).groupby("n").row_count.first().to_dict() == {40: 40, 180: 20}


def test_only_the_last_epoch_has_a_line(tmp_path):
    reports = [dataclasses.replace(leaky(20, leak), epoch=epoch) for epoch, leak in ((1, 0.1), (5, 0.9))]
    files = exported(tmp_path, reports)
    (line,) = lines_of(files["bounds.tex"], "20")
    assert line[3] == f"{reports[1].gap:.3f}" and "after epoch 5" in caption_of(files["bounds.tex"])
    assert set(read_csv(files["bounds.csv"]).epoch) == {1, 5}


def test_groups_are_in_the_caption_and_the_methods(tmp_path):
    files = exported(tmp_path, [dataclasses.replace(leaky(20, 0.9), per_group=8)])
    methods = re.search(r'class="methods">(.*)', files["report.html"])[1]
    for text in (caption_of(files["bounds.tex"]), methods):
        assert "counts training groups, each of which gave 8 rows" in text
    assert "pairs of groups" in methods and "Dong et al. (2024)" in methods
    assert set(read_csv(files["bounds.csv"]).per_group) == {8}


def test_plug_in_vacuous_and_withheld_values_are_marked(tmp_path):
    def having(name, **bound):
        return dataclasses.replace(leaky(20, 0.9), name=name, bounds={"fast_rate": Bound(risk=1.0, **bound)})

    reports = [having("a", gap=0.4, limit=0.3), having("b", gap=0.4), having("c", gap=1.2, vacuous=True)]
    files = exported(tmp_path, [*reports, having("d", gap=0.97, vacuous=True, withheld=True)])
    a, b, c, d = (lines_of(files["bounds.tex"], name)[0][-1] for name in "abcd")
    assert a == "0.300" and "dagger" in b and "*" not in b and "*" in c and d == "withheld"
    assert all(word in caption_of(files["bounds.tex"]) for word in ("plug-in value", "Vacuous", "withheld"))
    assert read_csv(files["bounds.csv"]).bound_gap.isna().tolist() == [False, False, False, True]
    assert np.isnan(gb.Reports([having("d", gap=0.97, withheld=True)]).to_frame().fast_rate_plugin[0])


def test_sgld_reaches_the_frame_and_every_export(tmp_path):
    tracked = named(with_sgld(leaky(20, 0.9), 12.0), "sgld")
    reports, nats = [tracked, named(leaky(20, 0.1), "plain")], tracked.sgld["valid"]["mean"]
    bounds = [tracked.bounds[name].gap for name in ("sgld_square_root", "sgld_kl")]
    frame = gb.Reports(reports).to_frame()[["sgld_information", "sgld_square_root_plugin", "sgld_kl_plugin"]]
    assert frame.iloc[0].tolist() == [nats, *bounds] and frame.iloc[1].isna().all()
    files = exported(tmp_path, reports)
    _, line = lines_of(files["bounds.tex"], "sgld")
    assert list(map(float, line[2:])) == pytest.approx([nats, *bounds], rel=0.01)
    assert len(lines_of(files["bounds.tex"], "plain")) == 1
    assert all(
        figure in files["report.html"] for figure in (f"{nats:.4g} nats", *map("{:.4f}".format, bounds))
    )
    stored = read_csv(files["bounds.csv"]).set_index("bound").loc["sgld_kl"]
    assert (stored.sgld_information, stored.bound_gap) == (nats, bounds[1])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8), st.floats(0.001, 0.5))
def test_holms_adjusted_values_reject_what_his_procedure_does(p_values, level):
    rejected, left = [], sorted(p_values)
    while left and left[0] * len(left) <= level:
        rejected.append(left.pop(0))
    assert sorted(np.array(p_values)[holm(p_values) <= level]) == rejected


def test_a_baseline_adds_corrected_differences(tmp_path):
    reports = three_learners()
    files = exported(tmp_path, reports, baseline="good")
    paired = [gb.compare(report, reports[report.n == 40]) for report in reports[2:]]
    stored = read_csv(files["bounds.csv"]).query("bound == 'fast_rate' and name != 'good'")
    lines = lines_of(files["bounds.tex"], "steady")[2:] + lines_of(files["bounds.tex"], "leaky")[2:]
    for column, name in ((2, "test_risk"), (4, "gap")):
        raw = [each[name].p_value for each in paired]
        assert stored[f"{name}_p_value"].tolist() == raw
        others = [gb.compare(*pair)[name].p_value for pair in zip(reports[2:4], reports[4:], strict=True)]
        assert stored[f"{name}_holm_p_value"].tolist() == holm(raw + others)[:4].tolist() != raw
        assert [line[column] for line in lines] == [f"{each[name].difference:+.3f}" for each in paired]
    assert [line[-1] for line in lines] == [p_number(p).replace("<", "{<}") for p in stored.gap_holm_p_value]
    assert "Holm" in caption_of(files["bounds.tex"])


def test_a_baseline_that_is_unclear_or_unpaired_is_refused_before_writing(tmp_path):
    tuned = [named(leaky(n, leak), "tree", leak=leak) for n, leak in GRID]
    unpaired = [named(leaky(40, 0.9), "a"), named(leaky(40, 0.9, seed=1), "b")]
    cases = [(tuned, "tree", "several settings.*leak = 0.1"), (tuned, "forest", "none of the learners")]
    cases += [(unpaired, "a", "one design"), (unpaired[:1], "a", "No other learner")]
    for number, (reports, name, complaint) in enumerate(cases):
        with pytest.raises(ValueError, match=complaint):
            exported(tmp_path / str(number), reports, baseline=name)
        assert [path.name for path in (tmp_path / str(number)).iterdir()] == ["results.json"]
    assert "baseline, leak = 0.9" in exported(tmp_path, tuned, baseline="leak = 0.9")["bounds.tex"]


@pytest.mark.parametrize(
    ("value", "width", "text", "exponent"),
    [
        (0.12345, 0.3, "0.12", 0),
        (0.12345, 0.004, "0.1235", 0),
        (3456.7, 800, "3457", 0),
        (2.5e-5, 4e-6, "2.50", -5),
    ],
)
def test_digits_follow_the_width(value, width, text, exponent):
    digits = Digits.of([value], [width])
    assert (digits.number(value), digits.exponent) == (text, exponent)


@pytest.mark.parametrize("folder", ["format1/run", "format1/table_run", "format2", "studies/study"])
def test_stored_reports_export_in_the_new_way(folder, tmp_path):
    reports = gb.load_reports(SAMPLES / folder)
    table = exported(tmp_path, reports)["bounds.tex"]
    assert ("the plug-in value" in caption_of(table)) == (reports[0].bounds["fast_rate"].limit is None)
    lines = [
        line.split(" & ") for line in table.replace("$", "").splitlines() if re.search(r"\d\.\d+ & ", line)
    ]
    risks = [float(line[line.index(str(each.n)) + 2]) for line, each in zip(lines, reports, strict=True)]
    assert risks == pytest.approx([report.test_risk for report in reports], abs=0.051)


def test_names_become_ascii_and_stay_text():
    assert latex_text("cafe\u0301 \u03bb") == r"caf{\'e} {\ensuremath{\lambda}}"
    assert latex_text("\\input{x} 5%\n\n#_") == r"{\textbackslash}input\{x\} 5\% \#\_"
    assert latex_text(HOSTILE).count(r"\&") == 1


@pytest.mark.parametrize("field", ["name", "measure", "value", "key"])
def test_names_that_are_spelt_alike_stay_apart(field, tmp_path):
    def called(text):
        changes = {"value": {"params": {"kind": text}}, "key": {"params": {text: 1}}}
        return dataclasses.replace(leaky(20, 0.9), **changes.get(field, {field: text}))

    texts = ["树", "数", "Shu", "Shu (1)", "a b", "a  b", "\u200b", "\u200c"]
    files = exported(tmp_path, list(map(called, texts)))
    body = files["bounds.tex"].split(r"\toprule", 1)[1]
    labels = re.findall(r"\\text(?:it|bf)\{(?!0/1)(.*?)\}|^(.*) & \$20\$", body, re.MULTILINE)
    assert (
        len(set(labels)) == len(texts) and "树" in files["report.html"] and "树 (" not in files["bounds.csv"]
    )


def compiled(folder, body, start=r"\documentclass[twocolumn]{article}"):
    """The complaints of pdflatex."""
    document = rf"{start}\usepackage{{booktabs,graphicx}}\begin{{document}}Text. {body}\end{{document}}"
    (folder / "paper.tex").write_text(document, "ascii")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-interaction=batchmode", "paper"]
    subprocess.run(command, cwd=folder, capture_output=True, timeout=120)
    log = (folder / "paper.log").read_text("latin-1")
    return re.findall(r"^!.*|Overfull.*|.*too large.*|Missing character.*|No pages", log, re.MULTILINE)


@pytest.mark.slow
@needs_latex
@pytest.mark.parametrize(("reports", "bounds"), [(three_learners, None), (awkward_study, "all")])
def test_the_table_and_the_figure_fit_a_column(reports, bounds, tmp_path):
    reports = reports()
    table = exported(tmp_path, reports, draw=True, bounds=bounds, baseline=reports[-1].name)["bounds.tex"]
    figure = r"\begin{figure}\includegraphics{bounds}\caption{Bounds.}\end{figure}"
    assert table.isascii() and compiled(tmp_path, rf"\input{{bounds}}{figure}") == []


@needs_latex
@pytest.mark.parametrize("length", range(6, 16, 3))
def test_names_of_any_length_fit_a_larger_type_and_a_float_of_ones_own(length, tmp_path):
    exported(tmp_path, [named(each, (each.name * 4)[:length]) for each in three_learners()])
    own_float = r"\begin{table}\centering\input{bounds}\caption{Mine.}\end{table}"
    assert (
        compiled(tmp_path, rf"\input{{bounds}}{own_float}", r"\documentclass[twocolumn,11pt]{article}") == []
    )


@needs_latex
def test_every_character_compiles(tmp_path):
    codes = [*range(0x500), *range(0x1E00, 0x2300), 0x4E2D, 0x1F600, 0xD800]
    assert (
        compiled(tmp_path, r"\raggedright " + "\n".join(f"a{latex_text(chr(code))}" for code in codes)) == []
    )
