from genbound_jax.runs.fingerprint import Fingerprint as Fingerprint
