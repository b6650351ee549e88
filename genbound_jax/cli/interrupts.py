"""Ending soon after Ctrl-C, though the main thread is compiling and the devices are in mid-chunk."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

_PATIENCE = 0.5  # Seconds for the main thread to tidy up by itself.
_SHOW_CURSOR = "\x1b[?25h\n"  # A progress bar hides it.


def _is_a_command() -> bool:
    """Whether the process is ours to end. A notebook's or a prompt's is not."""
    interactive = "IPython" in sys.modules or hasattr(sys, "ps1")
    listening = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return listening and not interactive and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def ending_promptly(message: str) -> Iterator[None]:
    """Ends the process with status 130 on Ctrl-C.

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
                os.write(2, f"{start}{message}\n".encode())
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
