"""What must be done to the command line before it is parsed."""

from __future__ import annotations

import typing
from collections.abc import Sequence

from genbound_jax.storage.run_folder import TUNED
from genbound_jax.tasks.defaults import TaskName

_LISTS = {"--" + spelt for name in TUNED for spelt in (name, name.replace("_", "-"))}


def with_task_first(arguments: Sequence[str]) -> list[str]:
    """A flag that takes several values would take a task's name after them for one more.

    >>> with_task_first(["run", "--learning-rate", "0.1", "synthetic"])
    ['run', 'synthetic', '--learning-rate', '0.1']
    """
    words, flag = list(arguments), ""
    for place, word in enumerate(words if words[:1] == ["run"] else ()):
        if flag in _LISTS and word in typing.get_args(TaskName):
            return ["run", word, *words[1:place], *words[place + 1 :]]
        if word.startswith("--"):
            flag = word.partition("=")[0]
    return words
