"""Certificates for one trained model: confidence bounds on its risk, from held-out samples."""
