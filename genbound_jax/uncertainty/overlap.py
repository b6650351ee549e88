"""What intervals are limited to."""

from genbound_jax.report import Note


def scope(share: float | None, k1: int) -> Note | None:
    """Every interval speaks of new data, so there is nothing to say."""
    return None
