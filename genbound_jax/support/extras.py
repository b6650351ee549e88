"""Importing the packages of an optional extra."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """The module, or an error that says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(
            f"This needs {module}. From the project's folder, run: pip install '.[{extra}]'"
        ) from error
