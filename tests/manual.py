"""Reads and runs the manual's examples. `python tests/manual.py PAGE ...` rewrites their outputs."""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block of Python, and the block of text that directly follows it, if there is one.
_EXAMPLE = re.compile(r"^```python\n(?P<code>(?s:.*?))^```\n(?:\n```text\n(?P<shown>(?s:.*?))^```)?", re.M)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page):
    """Runs a page's examples in order in the working folder. Yields each one's match and what it printed."""
    names = {"__name__": "example"}
    for example in _EXAMPLE.finditer(page.read_text()):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example["code"], names)
        yield example, printed.getvalue()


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
