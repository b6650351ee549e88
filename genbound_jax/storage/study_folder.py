"""Its callers are moving to `folders`."""

from genbound_jax.storage.folders import run_parts, sweep_parts

__all__ = ["run_parts", "sweep_parts"]
