"""How a command speaks to standard error, and how it ends when something is wrong or on Ctrl-C."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
import shlex
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import NoReturn

from genbound_jax.tasks.flags import Request, RunFlags

_KEPT = "Finished runs are kept: the same command resumes."
_PATIENCE = 0.5  # Seconds for the main thread to tidy up by itself.
_SHOW_CURSOR = "\x1b[?25h\n"  # A progress bar hides it.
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


def _is_a_command() -> bool:
    """Whether the process is ours to end. A notebook's or a prompt's is not."""
    interactive = "IPython" in sys.modules or hasattr(sys, "ps1")
    listening = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return listening and not interactive and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _ending_promptly() -> Iterator[None]:
    """Ends the process with status 130 on Ctrl-C, though it is compiling or the devices are in mid-chunk.

    Python handles a signal only once the main thread is back from XLA, and at exit it waits for the devices.
    So another thread hears the signal through a socket, and exits. Every file is written atomically.
    """
    if not _is_a_command():
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    left = threading.Event()

    def watch() -> None:
        while heard := receiver.recv(1):
            if heard[0] == signal.SIGINT:
                left.wait(_PATIENCE)
                start = _SHOW_CURSOR if os.isatty(2) else ""
                os.write(2, f"{start}genbound: Interrupted. {_KEPT}\n".encode())
                os._exit(130)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    before = signal.set_wakeup_fd(sender.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        left.set()
        sender.close()
        watcher.join()
        receiver.close()


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """No traceback: status 2 for bad input, 1 for a full disk or memory, and 130 for Ctrl-C."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        say(f"Note: {message}")

    try:
        with warnings.catch_warnings(), _ending_promptly():
            warnings.showwarning = show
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
