"""What a report prints, when it asks the reader to act, and the stored reports that it must open."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers import SAMPLES

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("quick_compilation")
N = 50


def report(train, test, *, pool_size=10**8, k1=5, k2=20, n=N, indices=True, **options):
    """Errors at these rates, which may differ between supersamples."""
    design = gb.draw_design(0, pool_size=pool_size, n=n, k1=k1, k2=k2)
    chance = np.random.default_rng(0).random((2, k1, k2, n))
    losses = gb.stored_losses(train=chance[0] < train, test=chance[1] < np.reshape(test, (-1, 1, 1)))
    return gb.estimate(design if indices else design.masks, losses, **options)


UNEVEN = [0, 0, 0, 0.05, 0.9]


@pytest.mark.parametrize(
    ("rates", "options", "kinds", "remedy"),
    [
        ((0, 0.3), {}, [], ""),
        ((0, 0), {}, [], ""),
        ((0.3, 0.3), {}, ["more_masks"], "more masks (k2)"),
        ((0, UNEVEN), {}, ["more_supersamples"], "(k1)"),
        ((0, UNEVEN), {"pool_size": 112}, ["more_data"], "more data"),
        ((0, 0.3), {"pool_size": 100}, [], ""),
        ((0, 0.3), {"indices": False}, ["no_indices"], "give the design"),
        ((0, 0.3), {"k1": 1}, [], ""),
        ((0, 0.3), {"k2": 14}, ["few_masks"], "at least 16 masks"),
        ((0, 0.3), {"n": 6}, ["few_rows", "few_tuples"], "at least 32 tuples"),
    ],
)
def test_a_note_appears_only_with_something_to_do(rates, options, kinds, remedy):
    found = report(*rates, **options)
    assert [note.kind for note in found.notes] == kinds and remedy in repr(found)
    has_limits = not any(kind.startswith("few") for kind in kinds)
    assert ("limit" in found.information_estimates) == has_limits
    for bound in found.bounds.values():
        assert (bound.limit is not None) == has_limits
        assert bound.interval[0] <= (bound.limit if has_limits else bound.gap) <= bound.interval[1]


def kinds_of(found):
    return [note.kind for note in found.notes]


@pytest.mark.parametrize("k2", [pytest.param(2, marks=pytest.mark.slow), 8])
def test_reversed_masks_get_a_note_and_noise_does_not(k2):
    sizes = {"k1": 4, "k2": k2, "n": 100}
    (note,) = (note for note in report(0.3, 0.05, **sizes).notes if note.kind == "reversed")
    assert "masks may be reversed" in note
    for rates in ((0.05, 0.3), (0.3, 0.3), (0.302, 0.3), (0, 0)):
        assert "reversed" not in kinds_of(report(*rates, **sizes))


def test_reversed_members_get_a_note():
    rng = np.random.default_rng(0)
    members = rng.random((12, 200)) < 0.4
    losses = gb.stored_losses(rng.random(members.shape) < np.where(members, 0.05, 0.25))
    assert "`members` may be reversed" in repr(gb.estimate(members=~members, losses=losses))
    assert "reversed" not in kinds_of(gb.estimate(members=members, losses=losses))


def test_a_refuted_bound_is_withheld_and_one_within_the_noise_is_named():
    formulas = {
        "tiny": lambda tables: tables.gap / 10,
        "nearly": lambda tables: 0.999 * tables.gap,
        "sound": lambda tables: abs(tables.gap),
    }
    found = report(0.1, 0.5, k2=8, custom_bounds=formulas)
    assert [name for name, bound in found.bounds.items() if bound.withheld] == ["tiny"]
    assert (found.bounds["tiny"].risk, found.bounds["tiny"].gap) == (1, 1 - found.train_risk)
    assert ["tiny", "withheld"] in map(str.split, found.table().splitlines())
    notes = {note.kind: note for note in found.notes}
    assert f"tiny (it read {found.gap / 10:.3g})" in notes["withheld"] and "formula" in notes["withheld"]
    assert "nearly" in notes["below"] and "tiny" not in notes["below"] and "sound" not in "".join(found.notes)
    assert gb.Report.from_dict(found.to_dict()) == found


def test_a_report_says_what_was_included_never_examined_or_drawn_twice():
    design = gb.draw_design(0, pool_size=100, n=10, k1=3, k2=4, include=[3, 50])
    losses = gb.stored_losses(np.zeros((3, 4, 10, 2)))
    found = gb.estimate(design, losses)
    missed = 100 - len(np.unique(design.indices))
    assert (found.pool_size, found.unexamined, found.included) == (100, missed, 2)
    assert f"{missed} of the pool's 100 samples were never" in repr(found) and "put 2 of each" in repr(found)
    assert found.samples.to_frame().loc[[3, 50], "runs"].tolist() == [12, 12]
    assert "repeated_samples" not in kinds_of(found)

    shifted = np.stack([design.indices[..., 0], np.roll(design.indices[..., 0], 1, 1)], -1)
    own = gb.estimate(gb.Design(shifted, design.masks), losses)
    assert (own.pool_size, own.unexamined, own.included) == (None, None, 0)
    assert "30 of the design's 60 indices repeat" in repr(own) and "included" not in kinds_of(own)


def test_the_table_leads_with_the_limits_and_keeps_its_columns_apart():
    found = report(0, 0.3, name="<b>$x$", params={"width": 512})
    title, risks, header, test, gap, root, *_ = found.table().splitlines()
    assert risks == f"training risk 0.0000, test risk {found.test_risk:.4f}"
    assert test.endswith("[{:.4f}, {:.4f}]".format(*found.test_risk_interval))
    bound = found.bounds["square_root"]
    assert title.startswith("<b>$x$ (width=512): stored loss") and "floor" not in found.table()
    assert header.split() == ["estimate", "95%", "interval", "plug-in"] and f"{found.gap:.4f}" in gap
    assert [float(cell.strip("[],")) for cell in root.split()[1:]] == pytest.approx(
        [bound.limit, *bound.interval, bound.gap], abs=5e-5
    )
    huge = dataclasses.replace(bound, limit=4131.4686, gap=1e7, vacuous=True)
    page = dataclasses.replace(found, bounds={"<i>": huge}, notes=("<script>",))
    cells = page.table().splitlines()[7].split()
    assert cells[:2] == ["<i>", "4131.4686"] and cells[-2:] == ["10000000.0000", "vacuous"]
    assert "4131.4686" in page._repr_html_() and "&lt;script&gt;" in page._repr_html_()
    assert not any(text in page._repr_html_() for text in ("<b>", "<i>", "<script>", "$x$"))


@pytest.mark.parametrize("folder", ["format1/run", "format1/design", "format2", "format3", "format4"])
def test_stored_reports_open_print_and_plot(folder):
    reports = gb.load_reports(SAMPLES / folder)
    for stored in reports:
        assert (stored.bounds["fast_rate"].limit is not None) == (folder in ("format2", "format3"))
        assert f"{stored.bounds['fast_rate'].gap:.4f}" in repr(stored) and "fast_rate" in stored._repr_html_()
        assert gb.Report.from_dict(stored.to_dict()) == stored
        assert ("memorised beyond chance" in repr(stored)) == (folder == "format3")
    cells = json.loads((SAMPLES / folder / "results.json").read_text())["cells"]
    for cell, stored in zip(cells, reports, strict=True):
        again = json.loads(json.dumps(stored.to_dict()))
        kept = dict(jax.tree.leaves_with_path(again | {"format": cell["format"]}))
        assert kept.items() >= dict(jax.tree.leaves_with_path(cell)).items()
    assert gb.plots.plot_bounds(reports[:1]).lines
    if folder == "format2":
        assert gb.compare(*reports)["gap"].p_value < 0.05


def test_the_fields_of_format_3_are_absent_from_older_reports():
    old, new = (gb.load_reports(SAMPLES / folder)[0] for folder in ("sweeps/format1/study", "format3"))
    assert (new.included, new.pool_size, new.grid, new.bounds["too_small"].withheld) == (2, 40, 2, True)
    assert new.unexamined == 40 - len(new.samples) and new.samples.flagged().index.tolist() == [3, 7]
    assert (old.included, old.unexamined, old.samples.q_value) == (0, None, None)
    assert list(old.samples.most_memorised(2).to_frame()) == ["memorisation", "information", "runs"]
    with pytest.raises(ValueError, match="Estimate it again"):
        old.samples.flagged()


def test_the_fields_of_format_4_are_absent_from_older_reports():
    old, (new, rival) = gb.load_reports(SAMPLES / "format3")[0], gb.load_reports(SAMPLES / "format4")
    assert (old.test_risk_interval, old.outputs, old.leakage, old.row_count) == (None, None, None, old.n)
    assert (new.n, new.row_count, new.rows.gap.shape, new.outputs) == (38, 12, (1, 12), "predicted labels")
    assert new.test_risk_interval[0] < new.test_risk < new.test_risk_interval[1] and new.leakage.auc > 0.5
    assert [note.kind for note in new.notes if note.is_serious] == ["duplicates"]
    assert new.samples.descriptions[18] == "text 18"
    assert gb.compare(new, rival)["test_risk"].difference == new.test_risk - rival.test_risk


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        (["format"], 5, "reads formats 1 to 4"),
        (["notes"], "one text", "its notes"),
        (["bounds", "fast_rate", "limit"], "high", "its limit"),
        (["by_masks", "k2"], [4], "one value for each k2"),
        (["pairing", "changes", "gap"], [0.0], "pairing is incomplete"),
        (["pairing", "errors", "gap"], "none", "its errors"),
    ],
)
def test_damaged_reports_are_refused(path, value, complaint):
    stored = place = json.loads((SAMPLES / "format2" / "results.json").read_text())["cells"][0]
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    with pytest.raises(ValueError, match=complaint):
        gb.Report.from_dict(stored)
