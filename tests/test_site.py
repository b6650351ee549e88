"""The site that `make docs` builds: its links to docstrings, its search, and its pictures in the dark."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import ROOT, finish, start
from PIL import Image

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("sphinx")
    folder = tmp_path_factory.mktemp("site")
    finish(start("--quiet", "--fail-on-warning", ROOT / "docs", folder, module="sphinx"))
    return folder


@pytest.fixture
def browse(tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    flags = ["--headless", "--no-sandbox", "--virtual-time-budget=5000", f"--user-data-dir={tmp_path}"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND")

    def visit(address, *more):
        command = ["chromium", *flags, *more, address]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout

    return visit


def test_names_link_to_their_docstrings_and_other_words_do_not(site):
    def linked(page):
        return set(re.findall(r'docstrings.html#genbound_jax\.([\w.]+)"', (site / page).read_text()))

    assert {"study", "compare", "Report"} <= linked("tutorial.html")
    assert "report.per_sample.Samples.flagged" in linked("samples.html")
    # There `cross_entropy` and `info_nce` are measured losses, and not the objectives of those names.
    assert not any(name.startswith("objectives.") for name in linked("losses.html"))


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("groups", "groups.html"),
        ("AUC", "losses.html"),
        ("interval", "coverage.html"),
        ("certify", "docstrings.html#genbound_jax.certify"),
    ],
)
def test_the_page_on_a_topic_is_found_first(site, browse, query, first):
    page = browse(f"{(site / 'search.html').as_uri()}?q={query}", "--dump-dom")
    assert re.search(r'class="search">.*?href="([^"]+)"', page)[1] == first


@pytest.mark.parametrize("is_dark", [False, True])
def test_pictures_follow_the_colour_scheme(site, browse, tmp_path, is_dark):
    scheme = f"--blink-settings=preferredColorScheme={0 if is_dark else 1}"
    shot = tmp_path / "shot.png"
    browse((site / "experiments.html").as_uri(), scheme, "--window-size=1200,3000", f"--screenshot={shot}")
    lightness = np.asarray(Image.open(shot).convert("L")) / 255
    assert np.mean((lightness < 0.5) == is_dark) > 0.85
