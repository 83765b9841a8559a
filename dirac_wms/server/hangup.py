"""SIGHUP asks for a reload, unless it comes because the server's terminal has been closed."""

import os
import signal
import threading
from collections.abc import Callable


class Hangups:
    """Takes the signal over. One that comes before there is anything to reload is remembered."""

    def __init__(self) -> None:
        self._reload: Callable[[], None] | None = None
        self._is_owed = False
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._ends_with_terminal = not under_nohup and _has_terminal()
        signal.signal(signal.SIGHUP, self._hear)

    def lead_to(self, reload: Callable[[], None]) -> None:
        self._reload = reload
        if self._is_owed:
            self._hear()

    def _hear(self, *_: object) -> None:
        if self._ends_with_terminal and not _has_terminal():
            # An exception raised inside the reactor would only be logged. TERM stops it in good order.
            signal.raise_signal(signal.SIGTERM)
        elif self._reload:
            threading.Thread(target=self._reload, name="reload", daemon=True).start()
        else:
            self._is_owed = True


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
