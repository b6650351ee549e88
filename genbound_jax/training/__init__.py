"""Training all runs of a design: mapped over JAX's devices, or looped over joblib's workers."""
