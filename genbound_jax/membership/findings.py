from genbound_jax.membership.examination import examine  # noqa: F401
