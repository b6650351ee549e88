"""Users' names in a font that may lack their characters. Two learners never come to read alike."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

import matplotlib
from anyascii import anyascii
from matplotlib import font_manager

from genbound_jax.report import Report, series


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
