from genbound_jax.tasks.flags import Machine, Request, RunFlags  # noqa: F401
