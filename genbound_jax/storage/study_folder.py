"""The folder of a study: its results, beside a subfolder for each learner or setting.

Each subfolder says all that there is to know about itself, so there is no index to lose.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from genbound_jax.storage.files import DESIGN_FILE, SETTINGS_FILE

_LONGEST = 120  # Bytes. File systems allow 255.


def part_name(name: str | None, values: Mapping[str, object]) -> str:
    """The subfolder of a learner with these values. Where a name must be cut or changed, it gets a checksum.

    >>> part_name("forest", {"depth": 3, "n": 50}), part_name("a/b", {"n": 50})
    ('forest,depth=3,n=50', 'a_b-4f035203,n=50')
    """
    *others, last = (f"{key}={value}" for key, value in values.items())
    start = ",".join([name, *others] if name else others)
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]|^\.", "_", start)[:_LONGEST]
    if safe != start:
        safe += f"-{zlib.crc32(json.dumps(start).encode()):08x}"
    return f"{safe},{last}" if safe else last


def sweep_parts(folder: Path) -> list[Path]:
    """The sweep folders of a study that was made from Python."""
    return sorted(path.parent for path in folder.glob(f"*,n=*/{DESIGN_FILE}"))


def run_parts(folder: Path) -> list[Path]:
    """The run folders of a `genbound run` that was given several values of a hyper-parameter."""
    return sorted(path.parent for path in folder.glob(f"learning_rate=*/{SETTINGS_FILE}"))
