"""Keeps the pilot's log in memory too, and sends it to the server."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from dirac_wms.pilot.bootstrap import LOG_VARIABLE
from dirac_wms.pilot.common.loop import Loop
from dirac_wms.pilot.common.transport import Transport
from dirac_wms.wire.startup import LOG_CHARACTERS, LOG_PATH, both_ends

_SEND_EVERY_SECONDS = 60.0
# The agent sends the log as well, so this is all that it may add to the pilot's leaving.
_LAST_SEND_SECONDS = 1.0


class LogBuffer(logging.Handler):
    def __init__(self, beginning: str) -> None:
        super().__init__()
        self._text = beginning
        self.entries = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._text += f"{self.format(record)}\n"
        self.entries += 1
        if len(self._text) > 2 * LOG_CHARACTERS:
            self._text = self.text()

    def text(self) -> str:
        # A file name may hold bytes that JSON can't.
        return both_ends(self._text, LOG_CHARACTERS).encode(errors="replace").decode()


def open_log_buffer() -> LogBuffer:
    """From now on, what is logged goes there and to standard error."""
    log_buffer = LogBuffer(os.environ.pop(LOG_VARIABLE, ""))
    handlers = [logging.StreamHandler(), log_buffer]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=handlers)
    return log_buffer


class LogSender:
    """One copy is in flight at a time, on a connection of its own. A failure waits for the next round."""

    def __init__(self, loop: Loop, log_buffer: LogBuffer, connect: Callable[[], Transport]) -> None:
        self._loop = loop
        self._book = log_buffer
        self._connect = connect
        self._sent = 0
        self._busy = self._finishing = self._too_late = False

    @property
    def holds_up_leaving(self) -> bool:
        """The pilot's token ends with its last call, so the log has to go first."""
        return self._finishing and self._busy and not self._too_late

    def start(self) -> None:
        self._send()
        self._loop.after(_SEND_EVERY_SECONDS, self.start)

    def finish(self) -> None:
        self._finishing = True
        self._send()
        self._loop.after(_LAST_SEND_SECONDS, self._give_up)

    def _give_up(self) -> None:
        self._too_late = True

    def _send(self) -> None:
        if self._busy or self._sent == self._book.entries:
            return
        self._busy, entries, text = True, self._book.entries, self._book.text()

        def post() -> int:
            line = self._connect()
            try:
                line.post(LOG_PATH, {"text": text}, {})
            finally:
                line.close()
            return entries

        self._loop.in_background(post, self._done, self._failed)

    def _done(self, entries: int) -> None:
        self._busy, self._sent = False, entries
        if self._finishing:
            self._send()

    def _failed(self, error: Exception) -> None:
        self._busy = False
