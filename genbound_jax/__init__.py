"""Information-theoretic generalization bounds for losses over any number of samples.

The public names are listed in `__init__.pyi`. They load on first use, so that the command's help and
training jobs in other frameworks do not wait for JAX.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
