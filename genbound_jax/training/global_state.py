"""What belongs to the whole process, and is set up for each run of a Python learner and restored after it.

These are the generators of random numbers, the settings of libraries, the environment and the working folder.
This module imports neither JAX nor PyTorch.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# A generator of `random`, NumPy or PyTorch. They share no base class.
RandomSource: TypeAlias = Any
# By library, the value of each of its settings.
LibrarySettings = Mapping[str, Mapping[str, object]]

LIBRARIES = frozenset({"numpy", "sklearn", "jax", "torch"})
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


class _Setting(NamedTuple):
    """How to read a piece of state as a plain value, and how to set it from one."""

    read: Callable[[], Any]
    write: Callable[[Any], object]

    def value(self) -> object:
        """Older versions of PyTorch lack some, and its old way to choose a precision fails after the new."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return self.read()
        return _UNREADABLE


_UNREADABLE = object()


def _torch_settings(torch: ModuleType) -> dict[str, _Setting]:
    """In the order in which they are set. Of two ways to choose a precision, the newer comes last."""

    def backend(path: str) -> _Setting:
        *owners, name = path.split(".")
        owner = functools.partial(functools.reduce, getattr, owners, torch.backends)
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


def _jax_setting(config: Any, name: str) -> _Setting:
    return _Setting(lambda: getattr(config, name), lambda value: config.update(name, value))


@functools.cache
def _settings_of(library: str) -> dict[str, _Setting]:
    module = sys.modules[library]
    if library == "numpy":
        return {"errors": _Setting(module.geterr, lambda modes: module.seterr(**modes))}
    if library == "sklearn":
        return {"config": _Setting(module.get_config, lambda config: module.set_config(**config))}
    if library == "jax":
        return {name: _jax_setting(module.config, f"jax_{name}") for name in _JAX_SETTINGS}
    return _torch_settings(module)


def imported_libraries() -> set[str]:
    """Which of the libraries with settings this process has imported."""
    return sys.modules.keys() & LIBRARIES


def current_settings() -> LibrarySettings:
    """The settings of the libraries that are imported."""

    def values(library: str) -> dict[str, object]:
        found = {name: setting.value() for name, setting in _settings_of(library).items()}
        return {name: value for name, value in found.items() if value is not _UNREADABLE}

    return {library: values(library) for library in imported_libraries()}


def _set_libraries(settings: LibrarySettings) -> None:
    for library in imported_libraries() & settings.keys():
        for name, value in settings[library].items():
            setting = _settings_of(library)[name]
            if setting.value() != value:
                setting.write(value)


@contextlib.contextmanager
def settings_applied(settings: LibrarySettings) -> Iterator[None]:
    """Gives these settings to the imported libraries. Afterwards they and the environment are as before."""
    before, variables, folder = current_settings(), dict(os.environ), os.getcwd()
    try:
        _set_libraries(settings)
        yield
    finally:
        _set_libraries(before)
        os.chdir(folder)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())


def global_generators() -> list[RandomSource]:
    """The generators behind `random.random`, `np.random.rand` and, if it is imported, `torch.rand`."""
    found = [random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
    return [*found, sys.modules["torch"].default_generator] if "torch" in sys.modules else found


def is_generator(value: object) -> bool:
    """Whether a value is a generator that can be seeded."""
    kinds = [random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator]
    kinds += [sys.modules["torch"].Generator] if "torch" in sys.modules else []
    return issubclass(type(value), tuple(kinds)) and not issubclass(type(value), random.SystemRandom)


def _core(generator: RandomSource) -> RandomSource:
    """A NumPy `Generator` keeps all its state in its bit generator."""
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def _state(generator: RandomSource) -> _Setting:
    """That of a bit generator includes the seeds from which it spawns others."""
    core = _core(generator)
    if hasattr(core, "manual_seed"):
        return _Setting(core.get_state, core.set_state)
    return _Setting(core.__getstate__, core.__setstate__)


def state_of(generator: RandomSource) -> Any:
    """A copy of what decides a generator's next numbers."""
    core = _core(generator)
    return core.state if isinstance(core, np.random.BitGenerator) else _state(core).read()


def _seed(generator: RandomSource, seed: int) -> None:
    core = _core(generator)
    if isinstance(core, np.random.BitGenerator):
        _state(core).write(_state(type(core)(seed)).read())
    elif isinstance(core, np.random.RandomState):
        core.set_state(state_of(np.random.RandomState(type(core._bit_generator)(seed))))
    elif isinstance(core, random.Random):
        core.seed(seed)
    else:
        core.manual_seed(seed)


def seed_all(own: Sequence[RandomSource], entropy: np.random.SeedSequence) -> None:
    """Gives each global generator, and each of the learner's `own`, a stream of its own."""
    python_seed, numpy_seed, torch_seed, *own_seeds = entropy.generate_state(3 + len(own)).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(torch_seed)  # This also seeds every accelerator's generator.
    for generator, seed in zip(own, own_seeds, strict=True):
        _seed(generator, seed)


@contextlib.contextmanager
def generators_restored(own: Sequence[RandomSource]) -> Iterator[None]:
    """Afterwards the global generators, and these, go on from where they were before."""
    every = [*global_generators(), *own]
    if "torch" in sys.modules:
        every += sys.modules["torch"].cuda.default_generators  # There are none until CUDA has started.
    with contextlib.ExitStack() as undo:
        for state in map(_state, every):
            undo.callback(state.write, state.read())
        yield
