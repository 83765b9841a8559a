"""Lets users see into and steer the payloads that run here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from dirac_wms.pilot.line import Line
from dirac_wms.pilot.loop import Loop
from dirac_wms.wire.messages import AttemptId, SyncReply, SyncRequest

if TYPE_CHECKING:
    from dirac_wms.pilot.attempt import Attempt


class Live:
    def __init__(
        self, loop: Loop, held: Mapping[AttemptId, Attempt], scratch: str, connect: Callable[[], Line]
    ) -> None:
        self._held = held
        # They hold no secret, and every payload must be able to reach them.
        self.folders: list[str] = []

    def needs_time(self, attempt: Attempt) -> bool:
        """Whether `prepare` has work to do for it."""
        return False

    def prepare(self, attempt: Attempt) -> None:
        """In a thread, while the attempt stages. It may raise a Verdict."""

    def environment(self, attempt: Attempt) -> dict[str, str]:
        """More variables for a payload that is about to start. A PATH goes before the payload's own."""
        return {}

    def ended(self, attempt: Attempt) -> None:
        """Before its last report is made and its folders go."""

    def has_news(self) -> bool:
        """Whether a held call should give way to a new one."""
        return False

    def add_to(self, request: SyncRequest) -> None:
        """It may take `wait_seconds` out."""

    def hear(self, request: SyncRequest, reply: SyncReply) -> None:
        pass
