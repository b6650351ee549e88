"""The modules that a Python learner imports only when it runs. This module does not import JAX.

What a run imports cannot be seeded, set up or copied before it starts. So what the code names is imported
ahead of the first run, and any other module of the user's is forgotten after the run that imported it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator

from genbound_jax.training import library_settings, own_code
from genbound_jax.training.digests import Digester
from genbound_jax.training.own_code import own_attributes

_COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _file(module_name: str) -> str:
    return str(own_attributes(sys.modules.get(module_name)).get("__file__") or "")


def _is_users_package(name: str) -> bool:
    """It need not have been imported."""
    if name in sys.modules:
        return own_code.is_users(name)
    spec = importlib.util.find_spec(name)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(not own_code.is_installed(str(place)) for place in places)


def _new_packages(before: Collection[str]) -> list[str]:
    """The modules of the user's packages that are wholly new. Compiled ones cannot be loaded twice."""
    new = [name for name in sys.modules.keys() - before if _package(name) not in before]
    compiled = {_package(name) for name in new if _file(name).endswith(_COMPILED)}
    importable = {name for name in new if _file(name) or hasattr(sys.modules[name], "__path__")}
    packages = {name for name in importable - compiled if "." not in name and own_code.is_users(name)}
    return [name for name in new if _package(name) in packages and not name.startswith("__")]


def import_ahead(look: Callable[[], Digester]) -> tuple[Digester, list[str]]:
    """Imports the user's modules, and the libraries with settings, that a learner's functions import.

    Args:
        look: what the learner holds now. A module that was imported may show further imports.

    Returns:
        What it holds in the end, and the user's modules that are new.
    """
    before = set(sys.modules)
    tried: set[str] = set()
    while True:
        contents, count = look(), len(sys.modules)
        for name in sorted(contents.imports - tried - sys.modules.keys()):
            with contextlib.suppress(Exception):  # The run will show the error, if it gets that far.
                if _package(name) in library_settings.LIBRARIES:
                    importlib.import_module(_package(name))
                elif _is_users_package(_package(name)):
                    importlib.import_module(name)
        tried |= contents.imports
        if len(sys.modules) == count:
            return contents, _new_packages(before)


def sources(contents: Digester) -> list[str]:
    """The files of the user's modules that a learner imports when it runs. Its digest leaves those out."""
    own = (name for name in contents.imports if name in sys.modules and own_code.is_users(name))
    return [file for name in own if name != "__main__" and (file := _file(name))]


def forget(module_names: Collection[str]) -> None:
    """The next import of these modules loads them anew."""
    for name in module_names:
        sys.modules.pop(name, None)


@contextlib.contextmanager
def forgotten_afterwards() -> Iterator[None]:
    """Forgets the user's packages that are first imported within it."""
    before = sys.modules.copy()
    try:
        yield
    finally:
        if len(sys.modules) != len(before):
            forget(_new_packages(before))


def holds_a_module_of_the_user() -> bool:
    """Whether this process has imported one, other than its main script."""
    return _any_is_users(len(sys.modules))


@functools.lru_cache(1)
def _any_is_users(module_count: int) -> bool:
    """The answer stands for as long as the number of modules does."""
    return any(own_code.is_users(name) for name in list(sys.modules) if not name.startswith("__"))
