"""Tells the search page how much each page is about each word. `search_ranking.js` ranks by that.

Sphinx's own index knows only whether a word occurs, so a passing mention would count as much as a topic.
"""

import collections
import json
import math
import re
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx

# A word in the title of a page, or in one of its headings, counts as so many mentions.
_IN_TITLE, _IN_HEADING = 20, 8
# A page that is shorter than this has not become more of a topic by leaving everything else out.
_LEAST_WORDS = 500


def _prominence(page: nodes.document) -> dict[str, float]:
    """Each word's mentions, over the root of the page's length. Code and printed results are left out."""
    title, *headings = page.findall(nodes.title)
    texts = [(title, _IN_TITLE)]
    texts += [(heading, _IN_HEADING) for heading in headings]
    texts += [(paragraph, 1) for paragraph in page.findall(nodes.paragraph)]

    mentions: collections.Counter[str] = collections.Counter()
    for text, weight in texts:
        for word in re.findall(r"\w+", text.astext().lower()):
            mentions[word] += weight
    scale = math.sqrt(max(mentions.total(), _LEAST_WORDS))
    return {word: round(count / scale, 3) for word, count in mentions.items()}


def _add_to_search_page(app: Sphinx, page_name: str, *_: object) -> None:
    if page_name == "search":
        topics = sorted(app.env.found_docs - {"changelog"})  # It mentions everything, and is about nothing.
        by_page = {name: _prominence(app.env.get_doctree(name)) for name in topics}
        app.add_js_file(None, body=f"const PROMINENCE = {json.dumps(by_page)};")


def setup(app: Sphinx) -> None:
    """Sphinx calls this."""
    app.config.html_search_scorer = str(Path(__file__).with_suffix(".js"))
    app.connect("html-page-context", _add_to_search_page)
