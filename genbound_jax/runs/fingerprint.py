"""What a folder remembers of the learner that made its runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_MOST_SHOWN = 5


class Fingerprint(NamedTuple):
    """A learner's digest, which decides, and the digests of its parts, which only say what has changed.

    Attributes:
        parts: by a path such as `fit -> args.depth` or `estimator.steps[0]`. It holds no values.
    """

    digest: str
    parts: Mapping[str, str]

    def changes_from(self, earlier: Fingerprint) -> str:
        """The innermost parts that differ, as text.

        >>> before = Fingerprint("a", {"fit": "1", "fit -> RATE": "2", "fit -> DEPTH": "3"})
        >>> Fingerprint("b", {"fit": "4", "fit -> RATE": "5", "fit -> DEPTH": "3"}).changes_from(before)
        'fit -> RATE'
        """
        changed = [path for path, digest in self.parts.items() if earlier.parts.get(path, digest) != digest]
        innermost = [
            path
            for path in changed
            if not any(other.startswith((f"{path} ", f"{path}.", f"{path}[")) for other in changed)
        ]
        more = ", and more" if len(innermost) > _MOST_SHOWN else ""
        return ", ".join(innermost[:_MOST_SHOWN]) + more or "its code, a value that it reads, or a library"
