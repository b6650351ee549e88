"""The page: its conclusion, ranked table, charts and samples, as text and in a browser."""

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
from made_up_reports import HOSTILE, awkward_study, exported, leaky, named, read_csv, three_learners
from PIL import Image
from sklearn.dummy import DummyClassifier
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb
from genbound_jax.data.pictures import thumbnail
from genbound_jax.exports import differences
from genbound_jax.exports.columns import p_number
from genbound_jax.exports.results import Results, shown_samples, write_results
from genbound_jax.report import Note
from genbound_jax.report.per_sample import Samples
from genbound_jax.uncertainty.compare import Difference

WIDTHS = ("1200", "700", "390")
DIVERGED = Note("7 of 80 runs diverged.", "diverged")


def six_learners(sizes=(20, 40)):
    """The one that diverged has the least risk, and the constant has the least gap."""
    kinds = {
        "descent": (0.5, 0.02),
        "logistic": (0.9, 0.1),
        "SVM": (0.1, 0.101),
        "neighbours": (0.9, 0.3),
        "tree": (0.5, 0.35),
        "constant": (0.0, 0.5),
    }
    return [
        dataclasses.replace(
            leaky(n, *kind), name=name, constant_risk=0.5, notes=(DIVERGED,) * (name == "descent")
        )
        for name, kind in kinds.items()
        for n in sizes
    ]


def page_of(folder, reports, **options):
    return exported(folder, reports, **options)["report.html"]


def words(markup):
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def conclusion(page):
    """The headline, and then the paragraphs."""
    section = re.search(r'class="conclusion">(.*?)</section>', page, re.DOTALL)[1]
    return list(map(words, re.findall(r"<p.*?</p>", section)))


def tables(page):
    """The rows of each table, by the headings of their cells."""
    found = []
    for table in re.findall(r"<table.*?</table>", page, re.DOTALL):
        rows = [re.findall(r"<t[hd][ >].*?</t[hd]>", row, re.DOTALL) for row in table.split("<tr")[1:]]
        header, *body = ([words(cell) for cell in row] for row in rows)
        found.append(pd.DataFrame(body, columns=header))
    return found


def test_neither_a_learner_that_diverged_nor_a_constant_is_called_best(tmp_path):
    reports = six_learners()
    page, best = page_of(tmp_path, reports), reports[3]
    headline, risk, gap, other_size = conclusion(page)
    assert headline == "Use logistic, though SVM could be as good."
    assert risk.startswith("At n = 40, logistic has the least test risk of those not ruled out: ")
    assert "{:.3f} (95% interval {:.3f} to {:.3f}).".format(best.test_risk, *best.test_risk_interval) in risk
    for fact in ("better than neighbours and tree.", "note rules out descent.", "rules out constant, for"):
        assert fact in risk
    assert f"is {best.gap:.3f} (" in gap and "larger than the gap of SVM." in gap
    assert other_size.startswith("At n = 20, ") and "descent" not in other_size

    ranked = tables(page)[0]
    assert ranked.n.tolist() == ["40"] * 6 + ["20"] * 6
    assert ranked[["Learner", "Verdict"]][:6].to_numpy().tolist() == [
        ["descent", "ruled out (note a)"],
        ["logistic", "best"],
        ["SVM", "not clear"],
        ["neighbours", "worse"],
        ["tree", "worse"],
        ["constant", "ruled out (a constant may be as good)"],
    ]
    assert page.index(DIVERGED) < page.index(headline) < page.index("<table") < page.index("<details")


@pytest.mark.parametrize("fault", [{"notes": (DIVERGED,)}, {"constant_risk": 0.11}])
def test_where_every_learner_has_a_fault_none_is_recommended(fault, tmp_path):
    page = page_of(tmp_path, [dataclasses.replace(report, **fault) for report in three_learners()])
    headline, risk, _, other_size = conclusion(page)
    assert headline.startswith("No learner can be recommended") and "no learner can be" in other_size
    assert "clearly better than leaky and steady" in risk
    assert not tables(page)[0].Verdict.str.contains("best").any() and 'class="best"' not in page


def test_a_clear_lead_an_untested_one_and_many_rivals(tmp_path):
    assert conclusion(page_of(tmp_path / "clear", three_learners()))[0] == "Use good."
    low = named(leaky(40, 0.9, 0.1), "low")
    headline, risk, _ = conclusion(page_of(tmp_path / "apart", [low, named(leaky(40, 0.9, seed=1), "other")]))
    assert "other could be as good" in headline and "not tested against other" in risk
    page = page_of(tmp_path / "many", [low, *(named(leaky(40, 0.9), f"high {each}") for each in range(9))])
    assert "high 3 and 5 more." in conclusion(page)[1]
    tuned = [named(leaky(40, 0.9), "tree", depth=depth) for depth in range(3)]
    headline, *_ = conclusion(page_of(tmp_path / "tuned", [named(leaky(40, 0.9), "line"), *tuned]))
    assert headline == 'Use line, though "tree, depth = 0" and 2 more could be as good.'
    assert [len(table) for table in tables(page) if "Second" in table] == [9, 9]


def test_the_conclusion_says_which_epoch_it_means(tmp_path):
    errors = {("a", 1): 0.1, ("a", 5): 0.3, ("b", 1): 0.5, ("b", 5): 0.5}
    reports = [
        dataclasses.replace(leaky(40, 0.9, error), name=name, epoch=epoch)
        for (name, epoch), error in errors.items()
    ]
    page = page_of(tmp_path, reports)
    _, risk, _, earlier = conclusion(page)
    assert f"after the last epoch (5), a has the least test risk: {reports[1].test_risk:.3f}" in risk
    assert f"after epoch 1, the test risk of a was {reports[0].test_risk:.3f}" in earlier
    assert len(tables(page)[0]) == 2 and "Test risk against epoch, at n = 40" in page


def test_a_lone_learner_is_described_and_not_ranked(tmp_path):
    large = dataclasses.replace(leaky(40, 0.9), constant_risk=0.3)
    page = page_of(tmp_path, [leaky(20, 0.9), large])
    headline, risk, gap, leakage = conclusion(page)
    assert f"{large.test_risk:.3f}" in headline and "not clearly better than that" in risk
    assert f"estimated at {large.bounds['fast_rate'].limit:.3f}" in gap
    assert f"AUC of {large.leakage.auc:.3f}" in leakage and "Verdict" not in tables(page)[0]


def test_a_lead_is_corrected_for_all_pairs_at_every_n(monkeypatch, tmp_path):
    """A p-value of 0.01 passes among the three pairs of one n, but not among the six of two."""
    paired = {"test_risk": Difference(-0.1, (-0.2, 0.0), 0.01)}
    monkeypatch.setattr(differences, "compare", lambda a, b: paired)
    for sizes, p_value, verdict in (([40], "0.030", "worse"), ([20, 40], "0.060", "not clear")):
        page = page_of(tmp_path / verdict, [each for each in three_learners() if each.n in sizes])
        assert tables(page)[0].loc[1, ["p", "Verdict"]].tolist() == [p_value, verdict]
        assert "correction for all pairs of learners at every n" in words(page[: page.index("<table")])


def test_a_comparison_has_one_p_value_in_every_export(tmp_path):
    near = [named(leaky(40, 0.9, 0.105), name) for name in ("near", "twin")]
    files = exported(tmp_path, [*three_learners(), *near], baseline="good")
    stored = read_csv(files["bounds.csv"]).query("name == 'near'").iloc[0]
    p_value = p_number(stored.test_risk_holm_p_value)
    assert 0.001 < stored.test_risk_p_value < stored.test_risk_holm_p_value < 1
    ranked, *others = tables(files["report.html"])
    pairs = next(table for table in others if "Second" in table)
    assert ranked.query("Learner == 'near'").p.item() == p_value
    assert pairs.query("First == 'near' and Second == 'good'").p.item() == p_value
    assert f"${stored.test_risk_difference:+.3f}$ & ${p_value}$" in files["bounds.tex"]


@pytest.mark.parametrize(("sizes", "along"), [((40,), "cx"), ((20, 40), "cy")])
def test_each_learner_has_its_own_marks_where_the_ticks_say(sizes, along, tmp_path):
    reports = six_learners(sizes)
    chart = re.search(r"<figure.*?</figure>", page_of(tmp_path, reports), re.DOTALL)[0]
    tick = r'<text x="(.*?)%" y="15">(.*?)<' if along == "cx" else r'dx="-7" y="(.*?)%">(.*?)<'
    axis = np.polyfit(*np.array(re.findall(tick, chart), float).T, 1)
    plots = re.findall(r"<span>(\w+)<sup(.*?)(?=<span>|$)", chart, re.DOTALL)
    assert [name for name, _ in plots] == ["descent", "logistic", "SVM", "neighbours", "tree", "constant"]
    for name, plot in plots:
        own = [report for report in reports if report.name == name]
        marks = np.array(re.findall(rf'{along}="(.*?)%', plot), float)
        bars = np.array(re.findall(rf'"bar".*?{along[1]}1="(.*?)%".*?{along[1]}2="(.*?)%', plot), float)
        assert np.polyval(axis, marks) == pytest.approx([each.test_risk for each in own], abs=1e-3)
        assert np.allclose(np.polyval(axis, bars), [each.test_risk_interval for each in own], atol=1e-3)


def scored(q_values):
    count = len(q_values)
    samples = Samples(
        index=3 + 5 * np.arange(count),
        memorisation=np.linspace(0.9, 0.4, count),
        information=[0.5] * count,
        runs=[20] * count,
        train_loss=[0.05] * count,
        test_loss=[0.95] * count,
        p_value=[0.002] * count,
        q_value=q_values,
    )
    return dataclasses.replace(leaky(20, 0.9), samples=samples, pool_size=count + 48, unexamined=48)


def cards(page):
    return [words(card) for card in re.findall(r'<div class="card[ "].*?runs</small>', page, re.DOTALL)]


def test_samples_that_pass_are_marked(tmp_path):
    report = scored([0.05, 0.3])
    files = exported(tmp_path, [report])
    page, stored = html.unescape(files["report.html"]), read_csv(files["samples.csv"]).set_index("index")
    first, second = cards(page)
    assert (
        first == "#3 memorisation 0.9 beyond chance training loss 0.05 held-out loss 0.95 q = 0.05, 20 runs"
    )
    assert second.startswith("#8 memorisation 0.4 training")
    assert "1 of the 2 examined" in page and "48 of the pool's 50 samples were never examined" in page
    frame = report.samples.to_frame()
    pd.testing.assert_frame_equal(stored[frame.columns], frame)
    assert stored.flagged.tolist() == [True, False] and set(stored.unexamined) == {48}


@pytest.mark.parametrize(("flagged", "shown"), [(0, 10), (40, 40), (550, 500)])
def test_every_flagged_sample_has_a_card_with_its_name_up_to_a_limit(flagged, shown, tmp_path):
    report = scored(np.where(np.arange(600) < flagged, 0.01, 0.5))
    described = shown_samples(
        report, lambda at: {"index": at, "label": "cat", "name": f"={at}", "thumbnail": "A"}
    )
    write_results(tmp_path, Results([report], {}, {}, [described]))
    files = exported(tmp_path, None)
    names = [f"={index}" for index in report.samples.index[:shown]]
    assert [card.split(" memorisation")[0] for card in cards(files["report.html"])] == [
        f"{name} #{name[1:]} label cat" for name in names
    ]
    assert files["report.html"].count("<img") == min(shown, 100)
    assert ("the other 50 that" in files["report.html"]) == (flagged > shown)
    assert read_csv(files["samples.csv"]).sample_name.dropna().tolist() == [f"'{name}" for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("asked", [False, True])
def test_a_study_stores_the_labels_of_rows_only_on_request(asked, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=60)}, index=[f"private-{row}" for row in rng.permutation(60)])
    labels = (frame.x + rng.normal(size=60) / 4 > -0.3).astype(int)
    learners = {"near": KNeighborsClassifier(1), "dummy": DummyClassifier()}
    sizes = {"n": 30, "k1": 1, "k2": 8}
    gb.study(0, learners, (frame, labels), loss="zero_one", out=tmp_path, show_samples=asked, **sizes)
    files = exported(tmp_path, None)
    assert "rules out dummy, for not being clearly better" in conclusion(files["report.html"])[1]
    assert ("private-" in (tmp_path / "results.json").read_text() + "".join(files.values())) == asked
    if asked:
        name, index, _, label = cards(files["report.html"])[0].split()[:4]
        assert name == frame.index[int(index[1:])] and label == str(labels[name])


@pytest.mark.slow
def test_a_picture_is_shown_with_its_file_only_on_request(genbound, tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (36, 8, 8), np.uint8)):
        path = tmp_path / "pictures" / "abc"[number % 3] / f"private-{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    run = ["run", "table", "--data", tmp_path / "pictures", "--classes", "b", "c", "--out", tmp_path / "run"]
    run += ["--n", 10, "--m", 1, "--k1", 1, "--k2", 4, "--epochs", 30]
    genbound(*run)
    assert "private-" not in (tmp_path / "run" / "results.json").read_text()
    genbound(*run, "--show-samples")
    (shown,) = json.loads((tmp_path / "run" / "results.json").read_text())["samples"]
    assert shown and str(tmp_path) not in str(shown)
    for sample in shown:
        pixels = np.asarray(Image.open(tmp_path / "pictures" / sample["name"]))[..., None]
        assert sample["thumbnail"] == thumbnail(pixels) and sample["name"].startswith(f"{sample['label']}/")


def test_a_released_report_says_that_its_samples_were_not_tested(tmp_path):
    page = page_of(tmp_path, gb.load_reports(SAMPLES / "format1" / "table_run"))
    assert "stored without tests of single samples" in page


# A frame's parent asks the browser what the page holds, shows and requested, with every fold open.
PROBE = """<iframe src="FOLDER/report.html" width="WIDTH" height="800" onload="
    const page = this.contentDocument;
    const all = selector => [...page.querySelectorAll(selector)], edge = page.documentElement.clientWidth;
    all('details').forEach(each => each.open = true);
    const copied = table => {
      page.getSelection().selectAllChildren(table);
      return page.getSelection().toString();
    };
    document.querySelector('#seen').textContent += JSON.stringify({
      folder: 'FOLDER',
      firstScreen: all('p').filter(each => each.getBoundingClientRect().bottom < 800)
        .map(each => each.innerText),
      colours: ['color', 'backgroundColor'].map(name => getComputedStyle(page.body)[name].match(/\\d+/)[0]),
      tables: all('table').map(table => [table.rows.length, table.tHead.rows.length, copied(table)]),
      labels: all('.sample, .label').map(each => each.textContent).filter(Boolean),
      markup: all('b, script, td br, th br').length,
      images: [...page.images].map(image => image.naturalWidth),
      requests: this.contentWindow.performance.getEntriesByType('resource').length,
      cut: all('body *').filter(each => each.getBoundingClientRect().right > edge + 1
        || each.getBoundingClientRect().left < -1).map(each => each.outerHTML.slice(0, 80)),
      scrolls: page.documentElement.scrollWidth > edge,
    }) + ','"></iframe>"""


def seen_in_a_browser(folder, pages, scheme):
    frames = [PROBE.replace("FOLDER", page).replace("WIDTH", width) for page in pages for width in WIDTHS]
    (folder / "probe.html").write_text(f'<meta charset="utf-8"><p id="seen"></p>{"".join(frames)}')
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += f" --blink-settings=preferredColorScheme={['dark', 'light'].index(scheme)}"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = ["chromium", *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={folder / 'profile'}", (folder / "probe.html").as_uri()]
    dump = subprocess.run(command, capture_output=True, text=True, timeout=240, check=True).stdout
    found = json.loads("[{}]".format(html.unescape(re.search(r'"seen">(.*?),</p>', dump)[1])))
    assert len(found) == len(frames)
    return found


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_in_a_browser_on_a_desk_and_a_phone(scheme, tmp_path):
    exported(tmp_path / "sizes", six_learners())
    exported(tmp_path / "one_size", six_learners([40]))
    reports, picture = awkward_study(), thumbnail(np.zeros((8, 8, 1), np.uint8))
    top = reports[0].samples.most_memorised(1).index.item()
    sample = {"index": top, "label": "<b>x</b>", "name": HOSTILE, "thumbnail": picture}
    write_results(
        tmp_path / "awkward", Results(reports, {"task": HOSTILE, "<script>": "<b>"}, {}, [[sample]])
    )
    exported(tmp_path / "awkward", None, bounds="all")

    for seen in seen_in_a_browser(tmp_path, ["sizes", "one_size", "awkward"], scheme):
        assert seen["cut"] == [] and not seen["scrolls"] and seen["markup"] == seen["requests"] == 0
        ink, paper = map(int, seen["colours"])
        assert (ink - paper if scheme == "dark" else paper - ink) > 180
        for rows, header_rows, copied in seen["tables"]:
            pasted = pd.read_csv(io.StringIO(copied), sep="\t", quoting=3, index_col=False)
            assert header_rows == 1 and len(pasted) == rows - 1
            assert not pasted.columns.str.startswith("Unnamed").any()
        ranked = pd.read_csv(io.StringIO(seen["tables"][0][2]), sep="\t")
        assert ranked["Test risk"].dtype == ranked["Gap"].dtype == float
        if seen["folder"] == "awkward":
            assert seen["labels"] == [HOSTILE, "<b>x</b>"] and min(seen["images"]) > 0
        else:
            note, headline, risk, *_ = seen["firstScreen"]
            assert DIVERGED in note and headline == "Use logistic, though SVM could be as good."
            assert "clearly better than neighbours and tree" in risk and "rules out descent" in risk
