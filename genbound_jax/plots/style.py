"""The colours, marks, legends and lettering that all figures share.

A font may lack the characters of users' names, but two learners never come to read alike.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from anyascii import anyascii
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D

from genbound_jax.report import Report, series
from genbound_jax.report.shared_notes import shared_notes

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
GREY = "#666666"
_PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, "#000000")
_BOUND_LOOKS = {
    "square_root": (ORANGE, "s"),
    "binary_kl": (GREEN, "^"),
    "fast_rate": (BLUE, "D"),
    "variance": (PURPLE, "v"),
}
_CHARACTERS_AN_EM = 1.6
# Below a legend, at least this share of an axis is left for the marks.
_LEAST_FREE_SHARE = 0.5
_LEGEND_STYLE: dict[str, Any] = dict(frameon=False, fontsize="small", title_fontsize="small", columnspacing=1)
_LINE_SIZES: dict[str, Any] = dict(linewidth=1.1, markersize=3.5, markeredgewidth=0.8)
_OTHER_MARKERS = "PX*hp<>"
# It stands beside each result with a serious note that some other results lack.
CAUTION_MARK = "!"


def _is_in_font(character: str) -> bool:
    families = [font_manager.FontProperties(family=[each]) for each in matplotlib.rcParams["font.family"]]
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    return any(font.get_char_index(ord(character)) for font in fonts)


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics, nor leave out of a legend, nor draw as boxes.

    What the fonts in `rcParams["font.family"]` lack is transliterated.
    """
    spelt = "".join(each if each.isascii() or _is_in_font(each) else anyascii(each) for each in text)
    visible = f" {spelt}" if spelt.startswith("_") else spelt
    return visible.replace("$", r"\$")


def _numbered(values: Iterable[object], spell: Callable[[str], str]) -> dict[object, str]:
    """A new text for each of those that are spelt like another, or as nothing."""
    alike: dict[str, list[str]] = {}
    for value in dict.fromkeys(values):
        if isinstance(value, str) and value:
            alike.setdefault(spell(value), []).append(value)
    renamed: dict[object, str] = {}
    for spelling, texts in alike.items():
        if len(texts) > 1 or not spelling:
            numbers = (number for number in itertools.count(1) if f"{spelling} ({number})" not in alike)
            renamed |= {text: f"{text} ({number})" for text, number in zip(texts, numbers, strict=False)}
    return renamed


def told_apart(reports: Sequence[Report], spell: Callable[[str], str], x: str = "") -> list[Report]:
    """The reports, whose names, measures and hyper-parameters are numbered where `spell` would merge them.

    The hyper-parameter `x` keeps its name.

    >>> _numbered(["\u6811", "tree", "\u6570"], anyascii) == {"\u6811": "\u6811 (1)", "\u6570": "\u6570 (2)"}
    True
    """
    names = _numbered((report.name for report in reports), spell)
    measures = _numbered((report.measure for report in reports), spell)
    keys = _numbered(series.param_names(reports), spell) | {x: x}
    values = _numbered((value for report in reports for value in report.params.values()), spell)

    def renamed(report: Report) -> Report:
        name, measure = names.get(report.name, report.name), measures.get(report.measure, report.measure)
        params = {keys.get(key, key): values.get(value, value) for key, value in report.params.items()}
        return dataclasses.replace(report, name=name, measure=measure, params=params)

    return list(map(renamed, reports))


def plain_axis(ax: Axes | None) -> Axes:
    """The given axis or a new one, in the style of all our plots."""
    if ax is None:
        import matplotlib.pyplot

        _, ax = matplotlib.pyplot.subplots(figsize=(4.8, 3.5), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", linewidth=0.4, alpha=0.5)
    return ax


def caution_lines(reports: Sequence[Report], characters: int) -> list[str]:
    """What the reports' serious notes found, in lines of at most so many characters."""
    notes = shared_notes(reports)
    findings = [f"{CAUTION_MARK} {note.caution()}" if note.subject else note.caution() for note in notes]
    return [literal(line) for finding in findings for line in textwrap.wrap(finding, characters)]


def add_legend(ax: Axes, keys: Sequence[Artist], reports: Sequence[Report]) -> None:
    """Puts a legend where it covers nothing: above the marks, or if the axis is too small, beside it.

    What the reports' serious notes found is its title. Below the axis, another plot could hide that.
    """
    root = ax.figure.figure
    if engine := root.get_layout_engine():
        engine.execute(root)  # The axis gets the size that it will be drawn in.
    ems = ax.bbox.width * 72 / root.dpi / FontProperties(size="small").get_size_in_points()
    title = "\n".join(caution_lines(reports, max(int(_CHARACTERS_AN_EM * ems), 20)))
    if not (keys or title):
        return
    legend = functools.partial(ax.legend, handles=keys, title=title, **_LEGEND_STYLE)
    for columns in (4, 3, 2, 1):
        box = legend(loc="upper center", ncols=columns).get_window_extent()
        if box.width <= ax.bbox.width:
            break
    free_share = (box.y0 - ax.bbox.y0) / ax.bbox.height
    if box.width > ax.bbox.width or free_share < _LEAST_FREE_SHARE or ax.get_yscale() != "linear":
        legend(loc="upper left", bbox_to_anchor=(1, 1))
        return
    bottom, top = ax.get_ylim()
    needed = bottom + (ax.dataLim.y1 - bottom) / (0.95 * free_share)
    # As a limit of the data, the room also survives a later plot on an axis that shares this one.
    ax.update_datalim([(0, needed)], updatex=False)
    ax.set_ylim(bottom, max(top, needed))


class Look(NamedTuple):
    """The style of one line, in matplotlib's names and codes."""

    color: str
    marker: str
    linestyle: Literal["-", "--", ":", "none"] = "-"
    fillstyle: Literal["full", "none"] = "full"

    def drawn(self, x: Sequence[float], y: Sequence[float | None], label: str = "") -> Line2D:
        """A line in this style. It has a hole where y is None."""
        return Line2D(x, np.array(y, float), label=literal(label), **self._asdict(), **_LINE_SIZES)

    def key(self, label: str) -> Line2D:
        """An entry for a legend."""
        return self.drawn([], [], label)


def bound_look(name: str, place: int) -> Look:
    """The style of a bound, which is at `place` among those drawn."""
    if name in _BOUND_LOOKS:
        return Look(*_BOUND_LOOKS[name])
    return Look(to_hex(f"C{(place + 3) % 10}"), _OTHER_MARKERS[place % len(_OTHER_MARKERS)])


def learner_colours(learners: Collection[str]) -> dict[str, str]:
    """A colour for each learner: from the palette, or else from a scale."""
    shades = map(to_hex, matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(learners))))
    return dict(zip(learners, _PALETTE if len(learners) <= len(_PALETTE) else shades, strict=False))
