"""The report and its samples, as values, with their text."""

from genbound_jax.report.notes import Note
from genbound_jax.report.pairing import Pairing
from genbound_jax.report.values import FORMAT, Bound, ByMasks, Report, Setting, as_params, check_format

__all__ = ["FORMAT", "Bound", "ByMasks", "Note", "Pairing", "Report", "Setting", "as_params", "check_format"]
