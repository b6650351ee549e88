"""The manual's examples and links, the public docstrings, and the examples of earlier manuals."""

import inspect
import json
import re
import shlex

import jax
import numpy as np
import pytest
from helpers import ROOT, SAMPLES, draw_masks
from manual import PAGES, assert_alike, blocks, run_examples

import genbound_jax as gb
from genbound_jax.losses import builtin

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (gb, gb.bounds, gb.functional, gb.objectives, gb.plots)
    for name in module.__all__
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*diverged")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_examples_print_what_the_manual_shows(page, tmp_path, monkeypatch):
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    results = list(run_examples(page))
    assert len(results) == len(blocks(page, "python"))
    assert any(printed for _, printed in results)
    for example, printed in results:
        if example["shown"] is not None:
            assert_alike(printed, example["shown"])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*diverged")
@pytest.mark.parametrize("path", sorted((SAMPLES / "manuals").glob("*.py.txt")), ids=lambda p: p.name)
def test_examples_of_earlier_manuals_still_run(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(path.read_text(), {"__name__": "example"})
    assert capsys.readouterr().out


def test_commands_of_this_and_earlier_manuals_parse(monkeypatch, genbound):
    for command in ("Run", "Estimate", "Design", "Exact", "Report", "Certify"):
        monkeypatch.setattr(f"genbound_jax.cli.main.{command}.__call__", lambda self: print("parsed"))
    scripts = [script for page in PAGES for script in blocks(page, "sh")]
    scripts.append((SAMPLES / "manuals" / "commands.txt").read_text())
    lines = re.findall(r"^(?:srun )?genbound ([^&\n]*)", "".join(scripts).replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        assert genbound(*shlex.split(line, comments=True)).out == "parsed\n"


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)


def test_every_public_name_is_in_the_manual_and_has_an_example():
    manual = "".join(page.read_text() for page in PAGES)
    for name, public in PUBLIC.items():
        assert re.search(rf"`(\w+\.)*{name.rpartition('.')[2]}\b", manual), name
        assert inspect.ismodule(public) or ">>>" in public.__doc__, name


def test_every_public_argument_is_explained():
    unexplained = []
    for name, public in PUBLIC.items():
        if inspect.isfunction(inspect.unwrap(public)):
            prose = public.__doc__.partition(">>>")[0]
            arguments = inspect.signature(public).parameters
            unexplained += [f"{name}({each})" for each in arguments if not re.search(rf"\b{each}\b", prose)]
    assert not unexplained


def test_a_built_in_loss_is_one_record(genbound, tmp_path, monkeypatch):
    """The example on the contributing page, run in the one file that it says to change."""
    monkeypatch.setattr(builtin, "BUILTINS", list(builtin.BUILTINS))
    (example,) = blocks(ROOT / "docs" / "contributing.md", "py")
    exec(example, dict(vars(builtin)))
    masks, labels = draw_masks(6, 1, 4), np.arange(12).reshape(6, 2)
    scores = np.where(masks[..., None] == np.arange(2), 1.0, -1.0) * labels
    np.savez(tmp_path / "runs.npz", masks=masks, scores=scores, labels=labels)
    printed = genbound("estimate", tmp_path / "runs.npz", "--loss", "top_one", "--m", 3, "--json")
    traced = jax.jit(lambda x: gb.functional.estimate(masks, gb.tuple_losses("top_one", x, labels, m=3)))
    assert json.loads(printed.out)["gap"] == traced(scores).gap == 1
