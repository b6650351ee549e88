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
    one_blas_thread,
    replicate,
    spread,
    spread_at_once,
    threads_a_device,
    use_all_cores,
    wait_for,
    with_wide_vectors,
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
    "one_blas_thread",
    "replicate",
    "spread",
    "spread_at_once",
    "threads_a_device",
    "to_host",
    "use_all_cores",
    "wait_for",
    "with_wide_vectors",
]
