"""The report and its samples, as values, with their text."""

from genbound_jax.report.leakage import Leakage
from genbound_jax.report.notes import Note
from genbound_jax.report.pairing import Pairing
from genbound_jax.report.values import (
    FORMAT,
    REPORT_FORMAT,
    Bound,
    ByMasks,
    Report,
    RowShares,
    Setting,
    as_params,
    check_format,
)

__all__ = [
    "FORMAT",
    "REPORT_FORMAT",
    "Bound",
    "ByMasks",
    "Leakage",
    "Note",
    "Pairing",
    "Report",
    "RowShares",
    "Setting",
    "as_params",
    "check_format",
]
