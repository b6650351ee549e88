"""The docs' examples, the example programs, the wheel, and the direction of imports."""

import ast
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, draw_masks, finish, start

import genbound_jax as gb
from genbound_jax.losses import builtin

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A package may import only from those before it.
LAYERS = [
    *("support", "devices", "core", "bounds", "design", "report", "objectives", "exact", "storage"),
    *("counting", "losses", "rewriting", "training", "langevin", "plugin", "uncertainty", "estimation"),
    *(
        "certificates",
        "functional",
        "plots",
        "exports",
        "studies",
        "models",
        "data",
        "tasks",
        "cli",
        "__main__",
    ),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("error:.*diverged")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_in_the_docs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})
    assert capsys.readouterr().out


def test_commands_in_the_docs_parse_and_links_lead_somewhere(monkeypatch, genbound):
    for command in ("Run", "Estimate", "Design", "Exact", "Report"):
        monkeypatch.setattr(f"genbound_jax.cli.main.{command}.__call__", lambda self: print("parsed"))
    for page in PAGES:
        for line in re.findall(
            r"^(?:srun )?genbound (.*)", "".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE
        ):
            assert genbound(*shlex.split(line, comments=True)).out == "parsed\n"
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    for module in (gb, gb.bounds, gb.functional, gb.objectives, gb.plots):
        for name in module.__all__:
            assert getattr(module, name).__doc__ and re.search(rf"`(\w+\.)*{name}\b", manual), name


def test_every_public_function_has_an_example():
    for module in (gb, gb.bounds, gb.functional, gb.objectives, gb.plots):
        for name in module.__all__:
            public = getattr(module, name)
            assert inspect.ismodule(public) or ">>>" in public.__doc__, name


def test_only_the_command_names_flags():
    for path in (ROOT / "genbound_jax").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "cli" else ():
            if isinstance(node, ast.Raise):
                assert not re.search(r"--[a-z]", ast.unparse(node)), (path, node.lineno)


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


def test_imports_point_one_way():
    for path in (ROOT / "genbound_jax").rglob("*.py"):
        own = path.relative_to(ROOT / "genbound_jax").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own != "__init__" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    top, *rest = f"{getattr(node, 'module', alias.name)}.{alias.name}".split(".")
                    if top == "genbound_jax" and rest[0] in LAYERS:
                        assert LAYERS.index(rest[0]) <= LAYERS.index(own), (path, rest)
                    assert top not in ("torch", "transformers", "pickle"), path
                    if LAYERS.index(own) <= LAYERS.index("functional"):
                        assert top not in ("flax", "matplotlib", "rich", "tyro", "PIL"), path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pytorch_triplet.py", "flax_custom_loss.py", "csv_table.sh"])
def test_examples_reach_a_report(name, tmp_path):
    path = ROOT / "examples" / name
    text = path.read_text()
    assert len(text.splitlines()) < 40
    if name == "pytorch_triplet.py":
        pytest.importorskip("torch")
        script = "\n".join(re.findall(r"^(?:genbound|python) .*", text, re.MULTILINE)).replace(
            name, str(path)
        )
    else:
        script = f"sh {path}" if name.endswith("sh") else f"python {path}; genbound report best_of_five"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, check=True, timeout=300)
    (page,) = tmp_path.glob("*/report.html")
    assert all(
        0 < report.gap <= report.bounds["fast_rate"].gap < 1 for report in gb.load_reports(page.parent)
    )


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(tmp_path):
    finish(start("wheel", "--no-deps", "--quiet", "--wheel-dir", tmp_path, ROOT, module="pip"))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert all(name.startswith("genbound_jax") for name in wheel.namelist())
        wheel.extractall(tmp_path / "site")
    script = """
import genbound_jax.cli.main as cli
cli.main("run synthetic --n 10 --m 1 --k1 1 --k2 4 --epochs 5 --out out".split())
cli.main(["report", "out"])
print(cli.__file__)
"""
    out, _ = finish(
        start("-c", script, module=None, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    )
    assert str(tmp_path / "site") in out and (tmp_path / "out" / "report.html").exists()
