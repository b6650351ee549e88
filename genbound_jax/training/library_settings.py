"""The caller's settings of NumPy, scikit-learn, JAX and PyTorch, which every run must have in any worker.

This module imports none of them.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

# By library, the value of each of its settings.
LibrarySettings = Mapping[str, Mapping[str, Any]]
_JAX_SETTINGS = ("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable")

_TORCH_BACKEND_SETTINGS = (
    "cudnn.enabled",
    "cudnn.deterministic",
    "cudnn.benchmark",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)


class _Library(NamedTuple):
    """How to read a library's settings, and how to set them."""

    read: Callable[[ModuleType], dict[str, Any]]
    write: Callable[[ModuleType, Mapping[str, Any]], object]


def _read_jax(jax: ModuleType) -> dict[str, Any]:
    return {name: getattr(jax.config, f"jax_{name}") for name in _JAX_SETTINGS}


def _set_jax(jax: ModuleType, settings: Mapping[str, Any]) -> None:
    for name, present in _read_jax(jax).items():
        if present != settings[name]:
            jax.config.update(f"jax_{name}", settings[name])


class _Setting(NamedTuple):
    """How to read one of PyTorch's settings as a plain value, and how to set it from one."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


@functools.cache
def _torch_settings(torch: ModuleType) -> dict[str, _Setting]:
    """In the order in which they are set. Of two ways to choose a precision, the newer comes last."""

    def backend(path: str) -> _Setting:
        *owners, name = path.split(".")

        def owner() -> object:
            return functools.reduce(getattr, owners, torch.backends)

        return _Setting(lambda: getattr(owner(), name), lambda value: setattr(owner(), name, value))

    return {
        "default_dtype": _Setting(
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "default_device": _Setting(
            lambda: str(torch.get_default_device()),
            lambda name: torch.set_default_device(None if name == "cpu" else name),
        ),
        "gradients": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
        "deterministic": _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "matmul_precision": _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    } | {path: backend(path) for path in _TORCH_BACKEND_SETTINGS}


def _read_torch(torch: ModuleType) -> dict[str, Any]:
    found = {}
    for name, setting in _torch_settings(torch).items():
        # Older versions lack some, and the older way to choose a precision fails once the newer one is used.
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = setting.read()
    return found


def _set_torch(torch: ModuleType, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        setting, present = _torch_settings(torch)[name], None
        with contextlib.suppress(RuntimeError):
            present = setting.read()
        if present != value:
            setting.write(value)


LIBRARIES = {
    "numpy": _Library(lambda numpy: numpy.geterr(), lambda numpy, modes: numpy.seterr(**modes)),
    "sklearn": _Library(lambda sklearn: sklearn.get_config(), lambda sklearn, own: sklearn.set_config(**own)),
    "jax": _Library(_read_jax, _set_jax),
    "torch": _Library(_read_torch, _set_torch),
}


def imported() -> set[str]:
    """Which of the libraries this process has imported."""
    return {name for name in LIBRARIES if name in sys.modules}


def current() -> LibrarySettings:
    """The settings of the libraries that are imported, as plain values."""
    return {name: LIBRARIES[name].read(sys.modules[name]) for name in imported()}


@contextlib.contextmanager
def applied(settings: LibrarySettings) -> Iterator[None]:
    """Gives these settings to those of the libraries that are imported here, and undoes any change."""
    with contextlib.ExitStack() as held:
        for name in imported():
            library, module = LIBRARIES[name], sys.modules[name]
            held.callback(library.write, module, library.read(module))
            if name in settings:
                library.write(module, settings[name])
        yield
