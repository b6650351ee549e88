"""Any text as ASCII that pdflatex prints as text, with no package and no choice of font encoding."""

from __future__ import annotations

import re
import unicodedata

from anyascii import anyascii
from pylatexenc.latexencode import unicode_to_latex

# The library leaves these to the font encoding, or takes them from a font that may exist only as bitmaps.
_OWN_SPELLINGS = {
    "$": r"\ensuremath{\$}",
    "|": r"\textbar{}",
    "`": r"{}`",
    "\N{MULTIPLICATION SIGN}": r"\ensuremath{\times}",
    "\N{MICRO SIGN}": r"\ensuremath{\mu}",
    "\N{DAGGER}": r"\ensuremath{\dagger}",
    "\N{DEGREE SIGN}": r"\ensuremath{^\circ}",
    "\N{SUPERSCRIPT TWO}": r"\ensuremath{^2}",
    "\N{RIGHTWARDS ARROW}": r"\ensuremath{\rightarrow}",
}
# The commands that need no package. The library also has many that do, such as those of Cyrillic letters.
_GREEK = (
    "alpha|beta|gamma|delta|(var)?(epsilon|theta|pi|rho|sigma|phi)|zeta|eta|iota|kappa|lambda|mu|nu|xi|tau|"
    "upsilon|chi|psi|omega|Gamma|Delta|Theta|Lambda|Xi|Pi|Sigma|Upsilon|Phi|Psi|Omega"
)
_SYMBOLS = "ell|pm|leq|geq|neq|approx|sim|infty|nabla|partial|cdot|in"
_MATHEMATICS = re.compile(rf"\\ensuremath\{{(-|(\\acute)?\\({_GREEK}|{_SYMBOLS}))\}}")
_LETTER = r"([A-Za-z]|\\[ij])"
_ACCENTED = re.compile(rf"""\\[`'^"~=.]{_LETTER}|\\[`'^"~=.uvHcdbr]\{{{_LETTER}\}}""")
_SPECIAL_LETTERS = re.compile(r"\\(ss|ae|AE|oe|OE|[oOlLi]|textendash|textemdash)")
# A longer word may be broken anywhere, or it could not fit a column.
_LONGEST_WORD = 24


def _character(character: str) -> str:
    if character in _OWN_SPELLINGS:
        return _OWN_SPELLINGS[character]
    if character.isascii():
        is_printable = character.isprintable()
        return unicode_to_latex(character, replacement_latex_protection="braces") if is_printable else ""
    spelt = unicode_to_latex(character, replacement_latex_protection="none", unknown_char_warning=False)
    if any(kind.fullmatch(spelt) for kind in (_MATHEMATICS, _ACCENTED, _SPECIAL_LETTERS)):
        return f"{{{spelt}}}"
    return "".join(map(_character, anyascii(character)))


def _word(word: str) -> str:
    joint = r"\allowbreak{}" if len(word) > _LONGEST_WORD else ""
    spelt = joint.join(map(_character, word))
    return re.sub("-(?=-)", "-{}", spelt)  # TeX would join two hyphens into a dash.


def latex_text(text: str) -> str:
    r"""Text for LaTeX. Accents and Greek letters stay, and other scripts are transliterated.

    >>> print(latex_text("caf\u00e9 \u03b2 = 5% \u0416"))
    caf{\'e} {\ensuremath{\beta}} = 5\% Zh
    """
    composed = unicodedata.normalize("NFC", text)
    return " ".join(map(_word, composed.split()))
