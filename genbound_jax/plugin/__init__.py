"""From counts to plug-in values, for the eager estimate and the traced one."""
