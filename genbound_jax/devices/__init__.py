"""How work reaches the hardware.

`spreading` gives each device one item of a batch, `compiling` decides when a function is traced and
compiled again, and `hosts` keeps several processes in step.
"""

from genbound_jax.devices.compiling import check_untraced, fresh
from genbound_jax.devices.hosts import first_host_first, least_over_hosts, on_first_host, to_host
from genbound_jax.devices.spreading import (
    compiled,
    memory_errors,
    on_cpu,
    replicate,
    spread,
    threads_a_device,
    use_all_cores,
    wait_for,
)

__all__ = [
    "check_untraced",
    "compiled",
    "first_host_first",
    "fresh",
    "least_over_hosts",
    "memory_errors",
    "on_cpu",
    "on_first_host",
    "replicate",
    "spread",
    "threads_a_device",
    "to_host",
    "use_all_cores",
    "wait_for",
]


class Spreader:
    """`spread` of one function. Its callers are moving to `spread` and `fresh`."""

    def __init__(self, function, *, users_code):  # type: ignore[no-untyped-def]
        self._function = fresh(function) if users_code else function

    def __call__(self, shared, items):  # type: ignore[no-untyped-def]
        return spread(self._function, shared, items)
