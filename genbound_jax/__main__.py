"""`python -m genbound_jax` is the `genbound` command."""

from genbound_jax.cli.main import main

if __name__ == "__main__":
    main()
