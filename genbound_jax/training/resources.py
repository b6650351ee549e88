"""What a run uses of the memory and of a GPU, and how many workers therefore have room.

This module imports neither JAX nor PyTorch.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from genbound_jax.support.arrays import is_tensor

# Workers get this share of the free memory. A later run may need more than the first one did.
_USABLE_SHARE = 0.8
# Sending a learner takes its size this many times: as a pickle here, in the pipe and there, and unpacked.
_COPIES_IN_TRANSIT = 4
_GPU_FILES = ("/dev/nvidia", "/dev/kfd")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
# In versions 2 and 1 of control groups: the folder, and the names of the limit, the use and the spare cache.
_CONTROL_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Usage(NamedTuple):
    """What a process has needed for a run.

    Attributes:
        peak_bytes: the most memory that it has had, with its libraries and its learner.
        kept_bytes: what it still has, and would give back if it ended.
    """

    peak_bytes: int
    kept_bytes: int
    uses_gpu: bool


def _numbers_in(path: Path) -> dict[str, int]:
    """The lines of a name and a number in one of Linux's tables."""
    lines = (line.split() for line in path.read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if words[1:] and words[1].isdecimal()}


def _room_in_control_groups() -> list[int]:
    """The bytes left under each limit that a container or a cluster's scheduler has set for this process."""
    groups = {Path("/")}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[-1])
            groups |= {own, *own.parents}
    rooms = []
    for group in groups:
        for controller, limit, used, spare in _CONTROL_FILES:
            with contextlib.suppress(OSError, ValueError):  # A group without a limit has the word "max".
                folder = _CONTROL_GROUPS / controller / group.relative_to("/")
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                rooms.append(room + _numbers_in(folder / "memory.stat").get(spare, 0))
    return rooms


def free_bytes() -> int:
    """The memory that new work can have without swapping or being killed."""
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _is_on_gpu(value: Any) -> bool:
    if is_tensor(value):
        return value.device.type not in ("cpu", "meta")
    is_of_jax = hasattr(type(value), "addressable_shards")
    return is_of_jax and any(device.platform != "cpu" for device in value.devices())


def can_be_sent(objects: Collection[Any]) -> bool:
    """Whether a worker can have a copy of the objects that a learner holds."""
    size = sum(each.nbytes for each in objects if issubclass(type(each), np.ndarray))
    return _COPIES_IN_TRANSIT * size < free_bytes() and not any(map(_is_on_gpu, objects))


def bytes_of(array: Any) -> int:
    """The size of an array or a tensor. A sparse tensor counts as if it were dense."""
    return array.numel() * array.element_size() if is_tensor(array) else array.nbytes


def has_room_to_copy(arrays: Iterable[Any]) -> bool:
    """Whether copies of these arrays would leave at least half of the free memory, also of a GPU's."""
    in_memory, on_cuda = 0, 0
    for array in arrays:
        if is_tensor(array) and array.is_cuda:
            on_cuda += bytes_of(array)
        else:
            in_memory += bytes_of(array)
    if on_cuda and 2 * on_cuda > sys.modules["torch"].cuda.mem_get_info()[0]:
        return False
    return in_memory < 2**20 or 2 * in_memory <= free_bytes()


def _has_opened_a_gpu() -> bool:
    """Whether any library has a GPU's device file open. Only Linux tells."""
    with contextlib.suppress(OSError):
        opened = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
        return any(path.startswith(_GPU_FILES) for path in opened)
    return False


def uses_gpu() -> bool:
    """Whether this process has computed on a GPU. Asking starts none."""
    torch, bridge = sys.modules.get("torch"), sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized() and sys.modules["jax"].default_backend() != "cpu":
        return True
    if torch is None:
        return _has_opened_a_gpu()
    # PyTorch opens the device file even when it is only asked whether there is a GPU.
    uses_apples = torch.backends.mps.is_available() and torch.mps.driver_allocated_memory() > 0
    return bool(torch.cuda.is_initialized() or torch.xpu.is_initialized() or uses_apples)


def _peak_and_kept_bytes() -> tuple[int, int]:
    if sys.platform == "linux":
        # `getrusage` would count the process that started this one. Workers share what is mapped from files.
        kibibytes = _numbers_in(Path("/proc/self/status"))
        if "VmHWM" in kibibytes:
            mapped = kibibytes.get("RssFile", 0)
            return 1024 * (kibibytes["VmHWM"] - mapped), 1024 * (kibibytes["VmRSS"] - mapped)
    memory = psutil.Process().memory_info()
    if sys.platform == "win32":
        return memory.peak_wset, memory.rss
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, memory.rss


def usage() -> Usage:
    """What this process has needed so far."""
    return Usage(*_peak_and_kept_bytes(), uses_gpu())


def worker_count(first: Usage, cores: int) -> int:
    """How many workers can train at once, if each needs what the one with the first run did."""
    if first.uses_gpu:
        return 1
    room = _USABLE_SHARE * (free_bytes() + first.kept_bytes)
    return max(1, min(cores, int(room / max(first.peak_bytes, 1))))
