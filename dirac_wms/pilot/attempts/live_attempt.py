"""Reports one attempt's live status to the server, and carries out the server's commands for it."""

from __future__ import annotations

import base64
import contextlib
import itertools
import os
from typing import TYPE_CHECKING

from dirac_wms.pilot.attempts.credentials import Delegated
from dirac_wms.pilot.payload.mailbox import Mailbox
from dirac_wms.wire.live import WINDOW_BYTES, Chunk, Orders, Telling, Window, Word

if TYPE_CHECKING:
    from dirac_wms.pilot.attempts.attempt import Attempt


class LiveAttempt:
    def __init__(self, attempt: Attempt) -> None:
        self.delegated: Delegated | None = None
        self.rung = False  # its mailbox should be read
        self.polled = False  # it always should, since the payload can't signal
        self.ended = False
        self.telling: Telling | None = None
        self._attempt = attempt
        self._mailbox = Mailbox(attempt.workspace)
        self._suspended = self._vacating = False
        self._windows: list[Window] = []
        self._sent_to: dict[int, int] = {}
        self._serials = itertools.count(1)

    @property
    def needs_polling(self) -> bool:
        return not self.ended and (self.rung or self.polled or bool(self._windows))

    def word(self) -> Word | None:
        word: Word = {"job": self._attempt.id[0], "attempt": self._attempt.id[1]}
        plain = len(word)
        if self._suspended:
            word["suspended"] = True
        if self._vacating:
            word["vacating"] = True
        if self._windows:
            word["windows"] = [window["id"] for window in self._windows]
        if self.telling:
            word["telling"] = self.telling
        if self._mailbox.check_ins:
            word["check_ins"] = list(self._mailbox.check_ins.values())
        if self.delegated and not self.ended:
            word["credentials"] = self.delegated.version
        return word if len(word) > plain else None

    def obey(self, orders: Orders) -> None:
        if self.telling and orders.get("heard") == self.telling["serial"]:
            self.telling = None
        was_suspended, self._suspended = self._suspended, orders["suspended"]
        self._windows = orders["windows"]
        self._sent_to = {w["id"]: self._sent_to.get(w["id"], w["start"]) for w in self._windows}
        was_vacating, self._vacating = self._vacating, "vacate" in orders
        if self.ended:
            return
        if self._vacating and not was_vacating:
            self._attempt.vacate(orders["vacate"])
        if self._suspended != was_suspended:
            (self._attempt.suspend if self._suspended else self._attempt.resume)()
        for answer in orders.get("answers", ()):
            self._mailbox.answer(answer)
        if self.delegated and "credentials" in orders:
            self.delegated.receive(orders["credentials"])

    def unsent_bytes(self) -> int:
        return 0 if self.telling else sum(size for _, _, size in self._unsent())

    def poll(self, room_bytes: int) -> bool:
        """Whether it now has a new update to send, with at most that much of the logs in it."""
        if self.telling:
            return False
        has_mail = (self.rung or self.polled) and self._mailbox.read()
        self.rung = False
        chunks = self._read_logs(room_bytes)
        if has_mail or chunks:
            self._tell(has_mail, chunks)
        return self.telling is not None

    def end(self) -> None:
        """The rest of the logs goes with the last report, as any job's does."""
        self.ended = True
        if self.delegated:
            self.delegated.close()
        if self._mailbox.read():
            self._tell(True, self.telling.get("chunks", []) if self.telling else [])

    def _tell(self, with_mail: bool, chunks: list[Chunk]) -> None:
        self.telling = {"serial": next(self._serials)}
        if chunks:
            self.telling["chunks"] = chunks
        if with_mail and self._mailbox.status is not None:
            self.telling["status"] = self._mailbox.status
        if with_mail and self._mailbox.parameters:
            self.telling["parameters"] = dict(self._mailbox.parameters)

    def _unsent(self) -> list[tuple[int, int, int]]:
        """For each window that lacks something: its id, its log's descriptor, and how much."""
        found = []
        for window in self._windows:
            if (descriptor := self._attempt.workspace.logs.get(window["stream"])) is not None:
                with contextlib.suppress(OSError):
                    end = min(os.fstat(descriptor).st_size, window["start"] + WINDOW_BYTES)
                    if (size := end - self._sent_to[window["id"]]) > 0:
                        found.append((window["id"], descriptor, size))
        return found

    def _read_logs(self, room_bytes: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        for window, descriptor, size in self._unsent() if room_bytes else ():
            offset = self._sent_to[window]
            with contextlib.suppress(OSError):
                if data := os.pread(descriptor, min(size, room_bytes), offset):
                    chunks.append(
                        {"window": window, "offset": offset, "data": base64.b64encode(data).decode()}
                    )
                    self._sent_to[window] += len(data)
                    room_bytes -= len(data)
        return chunks
