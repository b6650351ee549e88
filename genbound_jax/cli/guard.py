"""How a command speaks to standard error, and how it ends when something is wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from typing import NoReturn

from genbound_jax.cli.interrupts import ending_promptly
from genbound_jax.tasks.flags import Request, RunFlags

_KEPT = "Finished runs are kept: the same command resumes."
_QUOTES = "'\""
_FLAGS = {field.name for group in (RunFlags, Request) for field in dataclasses.fields(group)}
_FLAGS |= {"against", "baseline", "confidence"}


def in_flags(text: str) -> str:
    """The library names arguments, as `name` or `name=value`. The command has a flag for each.

    >>> in_flags("Give `loss_range`, `clip=True` or `tuples='auto'`.")
    'Give --loss-range, --clip or --tuples auto.'
    """

    def flag(found: re.Match[str]) -> str:
        name, value = found.groups()
        if name not in _FLAGS:
            return found[0]
        spelt = "--" + name.replace("_", "-")
        return spelt if value in (None, "True") else f"{spelt} {shlex.quote(value.strip(_QUOTES))}"

    return re.sub(r"`(\w+)(?:=([^`]+))?`", flag, text)


def say(text: str) -> None:
    """Progress and notes go to standard error, and results to standard output."""
    print(in_flags(text), file=sys.stderr)


def _stop(status: int, message: str) -> NoReturn:
    say(f"genbound: {message}")
    raise SystemExit(status)


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """No traceback: status 2 for bad input, 1 for a full disk or memory, and 130 for Ctrl-C."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        say(f"Note: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            with ending_promptly(f"genbound: Interrupted. {_KEPT}"):
                yield
        except ValueError as error:
            if os.environ.get("GENBOUND_TRACEBACK"):
                raise
            _stop(2, str(error))
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                _stop(1, f"The disk is full ({error}). Free some space. {_KEPT}")
            _stop(2, f"{error}. Check the path and its permissions.")
        except MemoryError as error:
            _stop(1, f"Out of memory. {error}")
        except KeyboardInterrupt:
            _stop(130, f"Interrupted. {_KEPT}")
