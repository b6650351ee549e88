"""The package's layout, the example programs and the wheel."""

import ast
import collections
import graphlib
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, finish, start
from manual import assert_alike, blocks

import genbound_jax as gb

PACKAGE = ROOT / "genbound_jax"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# A package may import only from those before it.
LAYERS = [
    *("support", "rewriting", "devices", "core", "bounds", "report", "reading", "design", "objectives"),
    *("exact", "runs", "storage", "training", "counting", "losses", "plugin", "langevin", "uncertainty"),
    *("membership", "estimation", "certificates", "functional", "plots", "exports", "data", "studies"),
    *("models", "tasks", "cli"),
    "__main__",
]


def imported_by(path):
    """The modules that a file imports anywhere, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def floor_of(module):
    return LAYERS.index(module.split(".")[1])


def test_imports_point_one_way():
    for module in MODULES.keys() - {"genbound_jax"}:
        for imported in imported_by(MODULES[module]):
            top = imported.partition(".")[0]
            if imported.startswith("genbound_jax."):
                assert floor_of(imported) <= floor_of(module), (module, imported)
            assert top not in ("torch", "transformers"), module
            # That module loads only what it has itself pickled, in memory.
            assert top != "pickle" or module == "genbound_jax.training.copies", module
            if floor_of(module) <= LAYERS.index("functional"):
                assert top not in ("flax", "matplotlib", "rich", "tyro", "PIL"), module


def test_no_import_leads_back_to_its_module():
    imports = {module: set(imported_by(path)) & MODULES.keys() for module, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == MODULES.keys()


def test_few_modules_stand_loose_and_no_file_name_stands_three_times():
    assert len(list(PACKAGE.glob("*.py"))) <= 6
    names = collections.Counter(path.name for path in MODULES.values() if path.name != "__init__.py")
    assert max(names.values()) <= 2, names.most_common(3)


def test_only_the_command_names_flags():
    for path in (ROOT / "genbound_jax").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "cli" else ():
            if isinstance(node, ast.Raise):
                assert not re.search(r"--[a-z]", ast.unparse(node)), (path, node.lineno)


@pytest.mark.slow
def test_the_example_certifies_a_head_against_raw_pixels(capsys):
    path = ROOT / "examples" / "certify_head.py"
    assert len(path.read_text().splitlines()) < 30
    runpy.run_path(str(path), run_name="__main__")
    of_head, of_difference = map(float, re.findall(r"upper bound +(\S+)", capsys.readouterr().out))
    assert of_difference < 0 < of_head < 0.1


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
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith("genbound_jax") for name in archive.namelist())
    finish(start("install", "--no-deps", "--no-index", "--quiet", "--target", site, wheel, module="pip"))

    def run(*arguments):
        return finish(start(*arguments, module=None, cwd=tmp_path, env={"PYTHONPATH": str(site)}))[0]

    (example,), (shown,) = (blocks(ROOT / "README.md", language) for language in ("python", "text"))
    assert_alike(run("-c", f"{example}assert gb.__file__.startswith({str(site)!r})"), shown)
    command, flags = site / "bin" / "genbound", "--n 10 --m 1 --k1 1 --k2 4 --epochs 5 --out out"
    run(command, "run", "synthetic", *flags.split())
    run(command, "report", "out")
    assert (tmp_path / "out" / "report.html").exists()
