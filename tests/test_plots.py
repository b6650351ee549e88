"""The plots, the figure for a paper, and that of the experiments."""

import dataclasses
import re

import matplotlib
import numpy as np
import pytest
from helpers import finish, start
from made_up_reports import GRID, awkward_study, leaky, named, rescaled, three_learners, with_sgld
from matplotlib.figure import Figure
from matplotlib.text import Text

import genbound_jax as gb
from experiments._figure import wide_figure
from genbound_jax.plots.column import column_figure, column_files, paper_style
from genbound_jax.report.series import into_blocks


def drawn(reports, **options):
    return gb.plots.plot_bounds(reports, Figure().add_subplot(), **options)


def joined(ax, label):
    return [line.get_xydata().tolist() for line in ax.lines if line.get_label() == label]


def legend(owner):
    return [text.get_text() for text in owner.get_texts()]


def without_limits(report):
    bounds = {name: dataclasses.replace(bound, limit=None) for name, bound in report.bounds.items()}
    return dataclasses.replace(report, bounds=bounds)


def test_plots_draw_on_a_given_axis():
    ax, reports = Figure().add_subplot(), [without_limits(leaky(n, 0.9)) for n in (40, 20)]
    assert gb.plots.plot_bounds(reports, ax, bounds=["fast_rate"], floors=False) is ax
    expected = [[each.n, each.bounds["fast_rate"].gap] for each in reports[::-1]]
    assert joined(ax, "Fast-rate plug-in") == [expected]
    assert ax.get_xlim()[0] < 20 < 40 < ax.get_xlim()[1] < 50
    assert (
        sum(bar.get_height() for bar in gb.plots.plot_rows(reports[0], Figure().add_subplot()).patches) == 160
    )
    with pytest.raises(ValueError, match="one report for each m"):
        gb.plots.plot_bounds(reports * 2, ax, x="m")


def test_a_line_never_joins_two_learners():
    a, b = named(leaky(20, 0.9), "a"), named(leaky(40, 0.1), "b")
    ax = drawn([a, b])
    assert joined(ax, "Measured gap") == [[[20, a.gap]], [[40, b.gap]]]
    assert len({line.get_color() for line in ax.lines}) == 2 and legend(ax.get_legend())[:2] == ["a", "b"]
    assert {line.get_linestyle() for line in drawn([a, b], x="name").lines} == {"None"}


@pytest.mark.filterwarnings("error:Glyph")
def test_names_that_the_font_lacks_are_spelt_and_stay_apart():
    ax = drawn([named(leaky(20, 0.9), name) for name in ("树", "数", "Привет")])
    ax.figure.draw_without_rendering()
    assert legend(ax.get_legend())[:3] == ["Shu (1)", "Shu (2)", "Привет"]


@pytest.mark.parametrize("layout", [None, "constrained"])
@pytest.mark.parametrize("inches", [(4, 2), (10, 4)])
def test_the_legend_covers_no_mark_on_the_users_axes(inches, layout):
    left, right = Figure(inches, layout=layout).subplots(1, 2, sharey=True)
    gb.plots.plot_bounds(three_learners(), left)
    gb.plots.plot_masks(leaky(20, 0.9), right)
    left.figure.draw_without_rendering()
    for ax in (left, right):
        box = ax.get_legend().get_window_extent()
        bars = [bar.get_transform().transform(ends) for bar in ax.collections for ends in bar.get_segments()]
        marks = [line.get_transform().transform(line.get_xydata()) for line in ax.lines]
        assert box.y0 > np.concatenate(bars + marks)[:, 1].max() or box.x0 > ax.bbox.x1


def test_a_line_never_joins_two_measures():
    errors = [leaky(n, 0.9) for n in (20, 40)]
    ax = drawn(errors + [rescaled(each, 5, loss="cross_entropy") for each in errors])
    assert legend(ax.get_legend())[:2] == ["0/1 error", "Cross-entropy"]
    assert joined(ax, "Measured gap")[1] == [[each.n, 5 * each.gap] for each in errors]


def test_a_line_never_joins_two_epochs():
    reports = [dataclasses.replace(leaky(n, 0.9), name="net", epoch=at) for at in (1, None) for n in (20, 40)]
    ax = drawn(reports)
    assert legend(ax.get_legend())[:2] == ["net, epoch 1", "net"] and len(joined(ax, "Measured gap")) == 2


def test_any_parameter_is_an_axis_and_the_rest_make_lines():
    reports = [named(leaky(n, leak), None, leak=leak, fixed=1) for n, leak in GRID]
    ax = drawn(reports, x="leak")
    assert legend(ax.get_legend())[:2] == ["n = 20", "n = 40"]
    limits = [[leak, leaky(40, leak).bounds["fast_rate"].limit] for leak in (0.1, 0.9)]
    assert joined(ax, "Fast-rate limit")[1] == limits
    figure = wide_figure(into_blocks(reports))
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
    assert ax.get_ylim()[1] > report.bounds["fast_rate"].interval[1]
    assert "Floor" in legend(drawn([report], floors=True).get_legend())


def test_the_plot_against_masks_ends_at_the_report():
    report = leaky(20, 0.9)
    curve, limit, _ = gb.plots.plot_masks(report, Figure().add_subplot(), bounds=["fast_rate"]).lines
    assert curve.get_xydata()[-1] == pytest.approx([20, report.bounds["fast_rate"].gap])
    assert limit.get_ydata()[0] == report.bounds["fast_rate"].limit


def test_single_samples_reach_the_plot():
    report = leaky(20, 0.9)
    q_values = np.where(np.arange(len(report.samples)) == 3, 0.01, 0.5)
    report = dataclasses.replace(report, samples=dataclasses.replace(report.samples, q_value=q_values))
    ax = gb.plots.plot_samples(report, Figure().add_subplot(), named=1)
    every, ringed = (points.get_offsets()[:, 0].tolist() for points in ax.collections)
    assert every == report.samples.memorisation.tolist() and ringed == [every[3]]
    assert ax.texts[0].get_text() == f"#{report.samples.most_memorised(1).index[0]}"


def test_sgld_is_drawn_for_the_learners_that_have_it():
    tracked = [named(with_sgld(leaky(n, 0.9), 20.0), "sgld") for n in (20, 40)]
    reports = [*tracked, named(leaky(20, 0.1), "plain")]
    expected = [[[each.n, each.bounds["sgld_kl"].gap] for each in tracked]]
    assert joined(drawn(reports), "SGLD KL") == expected
    _, _, information, bounds = column_figure(reports, ["fast_rate", "sgld_kl"]).axes
    assert joined(bounds, "SGLD KL") == expected
    assert joined(information, "Information") == [[[each.n, each.sgld["valid"]["mean"]] for each in tracked]]


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("reports", [three_learners, awkward_study])
def test_the_figure_has_no_small_text_and_none_outside(reports):
    with matplotlib.rc_context({"font.size": 4}), paper_style():
        figure = column_figure(reports(), ["fast_rate"])
        figure.draw_without_rendering()
        inches = figure.get_tightbbox()
    assert figure.axes[0].get_title("left") == "0/1 error"
    assert min(text.get_fontsize() for text in figure.findobj(Text)) >= 7.5
    assert not any(re.search(r"\$.*[_^].*\$", text.get_text()) for text in figure.findobj(Text))
    assert 0 <= inches.x0 < inches.x1 <= figure.get_figwidth() and inches.y1 <= figure.get_figheight() < 7


def test_the_pdf_file_is_a_column_wide_whatever_the_users_settings():
    with matplotlib.rc_context({"savefig.bbox": "tight", "savefig.pad_inches": 1}):
        files = column_files([leaky(20, 0.9)], ["fast_rate"])
    width = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", files["pdf"])[1])
    assert 219 < width < 228 and b"/Type3" not in files["pdf"] and files["png"][1:4] == b"PNG"


def test_every_experiment_draws_the_same_things():
    by_n = [leaky(n, 0.9) for n in (20, 40)]
    by_epoch = [dataclasses.replace(with_sgld(by_n[0], 8e6), epoch=epoch) for epoch in (1, 2)]
    pairs = [rescaled(report, 3, loss="pair", m=2) for report in by_n]
    first, second = (wide_figure(into_blocks(reports)) for reports in (by_n + pairs, by_epoch))
    assert legend(first.legends[0]) == legend(second.legends[0])
    assert [ax.get_title() for ax in first.axes] == ["0/1 error", "Pair error, m = 2"]
    assert first.axes[0].get_ylim()[1] > pairs[0].bounds["square_root"].limit
    assert second.axes[0].get_xlabel() == "Epoch" and second.axes[0].get_ylim()[1] < 1


@pytest.mark.slow
def test_only_drawing_loads_matplotlib():
    script = "import sys, genbound_jax as gb, genbound_jax.cli.running; gb.study, gb.save_reports, gb.Reports"
    printed, _ = finish(start("-c", f"{script}; print('matplotlib' in sys.modules)", module=None))
    assert printed == "False\n"
