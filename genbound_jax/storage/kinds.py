"""What a file really is, so that a sound one of the wrong kind is named and not called damaged."""

from __future__ import annotations

import contextlib
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

_EXPORT = "Export the table as CSV, .xlsx or Parquet."
_SAVE = "save the arrays by name with numpy.savez."


class Kind(NamedTuple):
    """A kind of file.

    Attributes:
        name: what a message calls it.
        as_arrays: what to do with it where named arrays were wanted.
        as_table: what to do with it where a table was wanted.
    """

    name: str
    as_arrays: str
    as_table: str = _EXPORT


NPZ = Kind("an .npz file", "", "It has its labels under the key label, so leave `label` out.")
_FOR_TABLES = "To train on a table, name the column of its labels with `label=COLUMN`."
WORKBOOK = Kind("an Excel workbook", _FOR_TABLES)
PARQUET = Kind("a Parquet file", _FOR_TABLES)
_FROM_ARFF = (
    "Save it as CSV, or give read_table the DataFrame pandas.DataFrame(scipy.io.arff.loadarff(path)[0])."
)
_ARFF = Kind("an ARFF file", _FROM_ARFF, _FROM_ARFF)
_TORCH = Kind("a PyTorch file", f"It is a pickle, which is never opened here. Load it yourself, and {_SAVE}")
_ARCHIVE = Kind("an archive", "Unpack it.", "Unpack it.")
_SAFETENSORS = Kind("a safetensors file", f"Load it with safetensors.numpy.load_file, and {_SAVE}")
_PICKLE = Kind("a pickle", f"Pickles are never opened here. Load it yourself, and {_SAVE}")
_BY_START = {
    b"\x93NUMPY": Kind("one array in an .npy file", f"Load it with numpy.load, and {_SAVE}"),
    b"PAR1\x15": PARQUET,
    b"\x89HDF": Kind("an HDF5 file", f"Load it with h5py, and {_SAVE}"),
    b"MATLAB ": Kind("a MATLAB file", f"Load it with scipy.io.loadmat, and {_SAVE}"),
    b"\xd0\xcf\x11\xe0": Kind("an Excel workbook in the old .xls format", _EXPORT),
    b"\x1f\x8b": _ARCHIVE,
    b"\x80\x02\x8a\x0al\xfc": _TORCH,
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
}
# The first statement of an ARFF file. It can follow a byte order mark and pages of comments.
_ARFF_START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|%[^\r\n]*)*+@relation\s", re.IGNORECASE)
_FIRST_BYTES = 2**18


def _kind_of_zip(names: list[str]) -> Kind:
    if not names or any(name.endswith(".npy") for name in names):
        return NPZ
    if any(name.endswith("data.pkl") for name in names):
        return _TORCH
    if "xl/workbook.xml" in names:
        return WORKBOOK
    if "content.xml" in names:
        return Kind("an OpenDocument workbook", _EXPORT)
    return _ARCHIVE


def kind_of(path: Path) -> Kind | None:
    """The kind that a file's first bytes or its members show. Plain text and damaged archives have none."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check the path.")
    with path.open("rb") as file:
        start = file.read(_FIRST_BYTES)
    if start.startswith(b"PK"):
        damage = contextlib.suppress(zipfile.BadZipFile, OSError, RuntimeError, UnicodeError)
        with damage, zipfile.ZipFile(path) as archive:
            return _kind_of_zip(archive.namelist())
    if start[4:10] == b'\0\0\0\0{"':  # The length of a header, in 64 bits, and then that header.
        return _SAFETENSORS
    if _ARFF_START.match(start):
        return _ARFF
    return next((kind for magic, kind in _BY_START.items() if start.startswith(magic)), None)
