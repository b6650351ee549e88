"""The `genbound` command."""
