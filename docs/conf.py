"""How `make docs` builds the site. Formulas become MathML, so that reading it needs no network."""

import sys
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

from genbound_jax import __version__

project = html_title = "genbound-jax"
release = __version__
html_show_copyright = html_copy_source = False

sys.path.append(str(Path(__file__).with_name("extensions")))
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "docstring_links", "search_ranking"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"

default_role = "code"
autodoc_typehints = "none"
napoleon_use_ivar = True


def _write_formula(translator: HTML5Translator, node: nodes.Element) -> None:
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    formula = node.astext().replace(r"\log", r"\operatorname{log}")  # As an operator it gets its spaces.
    translator.body.append(convert(formula, display=display))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    """Sphinx calls this."""
    app.add_html_math_renderer("mathml", (_write_formula, None), (_write_formula, None))
