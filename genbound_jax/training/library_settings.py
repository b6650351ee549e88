"""The caller's settings of scikit-learn, JAX and PyTorch, which every run must have in any worker.

This module imports none of them.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

# By library, the value of each of its settings.
LibrarySettings = Mapping[str, Mapping[str, Any]]
_JAX_SETTINGS = ("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable")


class _Library(NamedTuple):
    """How to read a library's settings, and how to have them for a while."""

    read: Callable[[ModuleType], dict[str, Any]]
    using: Callable[[ModuleType, Mapping[str, Any]], contextlib.AbstractContextManager[object]]


def _read_jax(jax: ModuleType) -> dict[str, Any]:
    return {name: getattr(jax.config, f"jax_{name}") for name in _JAX_SETTINGS}


@contextlib.contextmanager
def _using_jax(jax: ModuleType, settings: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for name, present in _read_jax(jax).items():
            if present != settings[name]:
                held.enter_context(getattr(jax, name)(settings[name]))
        yield


def _read_torch(torch: ModuleType) -> dict[str, Any]:
    return {
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.get_deterministic_debug_mode(),
        "cudnn_deterministic": torch.backends.cudnn.deterministic,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }


def _set_torch(torch: ModuleType, settings: Mapping[str, Any]) -> None:
    if _read_torch(torch) != settings:
        torch.set_default_dtype(getattr(torch, settings["default_dtype"]))
        torch.set_deterministic_debug_mode(settings["deterministic"])
        torch.backends.cudnn.deterministic = settings["cudnn_deterministic"]
        torch.backends.cudnn.benchmark = settings["cudnn_benchmark"]


@contextlib.contextmanager
def _using_torch(torch: ModuleType, settings: Mapping[str, Any]) -> Iterator[None]:
    before = _read_torch(torch)
    _set_torch(torch, settings)
    try:
        yield
    finally:
        _set_torch(torch, before)


_LIBRARIES = {
    "sklearn": _Library(
        read=lambda sklearn: sklearn.get_config(),
        using=lambda sklearn, settings: sklearn.config_context(**settings),
    ),
    "jax": _Library(_read_jax, _using_jax),
    "torch": _Library(_read_torch, _using_torch),
}


def imported() -> set[str]:
    """Which of the libraries this process has imported."""
    return {name for name in _LIBRARIES if name in sys.modules}


def current() -> LibrarySettings:
    """The settings of the libraries that are imported, as plain values."""
    return {name: _LIBRARIES[name].read(sys.modules[name]) for name in imported()}


@contextlib.contextmanager
def applied(settings: LibrarySettings) -> Iterator[None]:
    """Gives these settings to those of the libraries that are imported here."""
    with contextlib.ExitStack() as held:
        for name in imported() & settings.keys():
            held.enter_context(_LIBRARIES[name].using(sys.modules[name], settings[name]))
        yield
