"""Reads and runs the manual's examples. `python tests/manual.py PAGE ...` rewrites their outputs."""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block of Python, and the block of text that directly follows it, if there is one.
_EXAMPLE = re.compile(r"^```python\n(?P<code>(?s:.*?))^```\n(?:\n```text\n(?P<shown>(?s:.*?))^```)?", re.M)
_NUMBER = re.compile(r"-?\d[\d,]*\d(?:\.\d+)?(?:e[-+]\d+)?|-?\d(?:\.\d+)?(?:e[-+]\d+)?")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page):
    """Runs a page's examples in order in the working folder. Yields each one's match and what it printed."""
    names = {"__name__": "example"}
    for example in _EXAMPLE.finditer(page.read_text()):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example["code"], names)
        yield example, printed.getvalue()


def assert_alike(printed, shown):
    """The words are equal. Training rounds differently on other processors, so the figures are only close."""
    assert _NUMBER.sub(" ", printed).split() == _NUMBER.sub(" ", shown).split(), printed
    for found, expected in zip(_NUMBER.findall(printed), _NUMBER.findall(shown), strict=True):
        slack = 0.01 if "." in expected else 2
        value = float(expected.replace(",", ""))
        assert float(found.replace(",", "")) == pytest.approx(value, rel=0.05, abs=slack), printed


def rewrite_outputs(page):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = list(run_examples(page))
    text = page.read_text()
    for example, printed in reversed(results):
        if example["shown"] is not None:
            text = text[: example.start("shown")] + printed + text[example.end("shown") :]
    page.write_text(text)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        rewrite_outputs(Path(name).resolve())
