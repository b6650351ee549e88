"""Links the names of functions and classes in the guides to their docstrings."""

import re
from collections.abc import Collection

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

from genbound_jax.losses.builtin import BUILTINS

_NAME = re.compile(r"(?P<path>[\w.]+)(?P<call>\(.*\))?")
_LOSSES = {loss.name for loss in BUILTINS}


def meant_by(text: str, documented: Collection[str]) -> str | None:
    """The documented name that a piece of code in a sentence stands for, if there is no doubt."""
    match = _NAME.fullmatch(text)
    if not match:
        return None
    path = match["path"]
    if path.startswith("gb."):
        full_name = path.replace("gb", "genbound_jax", 1)
        return full_name if full_name in documented else None

    last_name = path.rpartition(".")[2]
    # A plain word, such as `estimate` or `cross_entropy`, may be a column, a field or a measured loss.
    is_plain_word = "." in path or last_name in _LOSSES or (last_name.islower() and "_" not in last_name)
    if is_plain_word and not match["call"]:
        return None
    candidates = [name for name in documented if name.endswith(f".{last_name}")]
    return candidates[0] if len(candidates) == 1 else None


def _link_names(app: Sphinx, page: nodes.document, page_name: str) -> None:
    documented = app.env.domains["py"].objects
    for code in list(page.findall(nodes.literal)):
        name = meant_by(code.astext(), documented)
        if name and not isinstance(code.parent, nodes.reference | nodes.title):
            target = documented[name]
            link = make_refnode(app.builder, page_name, target.docname, target.node_id, code.deepcopy())
            code.replace_self(link)


def setup(app: Sphinx) -> None:
    """Sphinx calls this."""
    app.connect("doctree-resolved", _link_names)
