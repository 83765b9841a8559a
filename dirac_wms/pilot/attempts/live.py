"""Lets users see into and steer the payloads that run here."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from dirac_wms.pilot.attempts.credentials import Delegated
from dirac_wms.pilot.attempts.live_attempt import LiveAttempt
from dirac_wms.pilot.common import job_command
from dirac_wms.pilot.common.loop import Loop, Timer
from dirac_wms.pilot.payload.mailbox import mailbox_path
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.live import Word
from dirac_wms.wire.messages import AttemptId, SyncReply, SyncRequest, Usage

if TYPE_CHECKING:
    from dirac_wms.pilot.attempts.attempt import Attempt

_POLL_SECONDS = 0.2
# However many payloads talk and however fast, this is the most that they make the pilot call and send.
_TELL_SECONDS = 1.0
_LOG_BYTES = 2 * 1024 * 1024
_USAGE_SECONDS = 1.0
_NOTICEABLE_GROWTH = 1.05


class Live:
    """An attempt costs nothing here until there is something to say. Then it gets a LiveAttempt."""

    def __init__(self, loop: Loop, held: Mapping[AttemptId, Attempt], scratch: str) -> None:
        self._loop = loop
        self._held = held
        folder = f"{scratch}/{job_command.LIVE_FOLDER}"
        # They hold no secret, and every payload must be able to reach them.
        self.folders = [folder]
        self._programs = job_command.install(folder)
        self._has_bell = job_command.listen(folder, lambda ids: loop.soon(partial(self._rung, ids)))
        self._live_attempts: dict[AttemptId, LiveAttempt] = {}
        self._has_updates = False
        self._next_poll: Timer | None = None
        self._quiet_until = 0.0
        self._patient = False  # the call in flight comes back when the next check is due
        self._usage_check: Timer | None = None  # while the server wants usage
        self._reported_mb: dict[AttemptId, float] = {}

    def needs_time(self, attempt: Attempt) -> bool:
        """Whether `prepare` has work to do for it."""
        return attempt.job.get("credential", False)

    def prepare(self, attempt: Attempt, server_files: ServerFiles) -> None:
        """In a thread, while the attempt stages. It may raise a Verdict."""
        if self.needs_time(attempt):
            delegated = Delegated(self._loop, attempt.workspace)
            self._loop.soon(partial(self._ask_for_credentials, attempt, delegated))
            delegated.await_first(server_files)

    def environment(self, attempt: Attempt) -> dict[str, str]:
        """More variables for a payload that is about to start. A PATH goes before the payload's own."""
        variables = {"PATH": self._programs, job_command.MAILBOX: mailbox_path(attempt.workspace)}
        if attempt.job.get("node_groups") or not self._has_bell:
            self._live_attempt(attempt).polled = True
            self._plan_a_poll()
        if (live_attempt := self._live_attempts.get(attempt.id)) and live_attempt.delegated:
            variables.update(live_attempt.delegated.environment)
        return variables

    def secrets(self, attempt: Attempt) -> list[str]:
        live_attempt = self._live_attempts.get(attempt.id)
        return sorted(live_attempt.delegated.secrets) if live_attempt and live_attempt.delegated else []

    def ended(self, attempt: Attempt) -> None:
        """Before its last report is made and its folders go."""
        # The pilot may not have read the payload's last signal on the FIFO yet.
        if attempt.id in self._live_attempts or os.access(mailbox_path(attempt.workspace), os.F_OK):
            self._live_attempt(attempt).end()

    def has_updates(self) -> bool:
        """Whether to abandon a held call, so that a new one can carry the updates."""
        return self._has_updates

    def add_to(self, request: SyncRequest) -> None:
        self._has_updates = False
        words = [word for live_attempt in self._live_attempts.values() if (word := live_attempt.word())]
        request["live"] = {"words": words} if words else {}
        self._patient = bool(words) and self._offer_patience(request, words)
        if self._usage_check:
            request["usage"] = usage = self._usage()
            self._reported_mb = {(each["job"], each["attempt"]): each["memory_mb"] for each in usage}

    def hear(self, request: SyncRequest, reply: SyncReply) -> None:
        for orders in reply["live"].get("orders", ()) if "live" in reply else ():
            key = (orders["job"], orders["attempt"])
            if key in self._live_attempts or key in self._held:
                (self._live_attempts.get(key) or self._live_attempt(self._held[key])).obey(orders)
        if self._live_attempts:
            kept = self._live_attempts.items()
            self._live_attempts = {key: each for key, each in kept if key in self._held or each.telling}
            was_patient, self._patient = self._patient, False
            if was_patient and time.monotonic() >= self._quiet_until:
                self._poll()
            self._plan_a_poll()
        if reply.get("wants_usage"):
            self._usage_check = self._usage_check or self._loop.after(_USAGE_SECONDS, self._check_usage)
        elif self._usage_check:
            self._usage_check.cancel()
            self._usage_check = None

    def _offer_patience(self, request: SyncRequest, words: list[Word]) -> bool:
        """A check-in is followed by a second call, in case another server took the last one meanwhile."""
        told = [word for word in words if "telling" in word]
        seconds = min(request.get("wait_seconds", 0), self._quiet_until - time.monotonic())
        if seconds <= 0 or not told or any("check_ins" in word for word in told):
            return False
        request["wait_seconds"], request["live"]["patient"] = seconds, True
        return True

    def _live_attempt(self, attempt: Attempt) -> LiveAttempt:
        if attempt.id not in self._live_attempts:
            self._live_attempts[attempt.id] = LiveAttempt(attempt)
        return self._live_attempts[attempt.id]

    def _ask_for_credentials(self, attempt: Attempt, delegated: Delegated) -> None:
        if attempt.id in self._held:
            self._live_attempt(attempt).delegated = delegated
            self._has_updates = True

    def _rung(self, ids: set[AttemptId]) -> None:
        for key in ids & self._held.keys():
            self._live_attempt(self._held[key]).rung = True
        self._plan_a_poll()

    def _plan_a_poll(self) -> None:
        if not self._next_poll and any(
            live_attempt.needs_polling for live_attempt in self._live_attempts.values()
        ):
            self._next_poll = self._loop.after(self._quiet_until - time.monotonic(), self._poll)

    def _poll(self) -> None:
        """Each attempt gets an equal share of the call's bytes, and what one leaves goes to the others."""
        if self._next_poll:
            self._next_poll.cancel()
        self._next_poll = None
        if self._patient:
            return
        due = [(each.unsent_bytes(), each) for each in self._live_attempts.values() if each.needs_polling]
        room_bytes = _LOG_BYTES
        for place, (size, live_attempt) in enumerate(sorted(due, key=lambda pair: pair[0])):
            share = min(size, room_bytes // (len(due) - place))
            room_bytes -= share
            if live_attempt.poll(share):
                self._has_updates = True
                self._quiet_until = time.monotonic() + _TELL_SECONDS
        # A payload that keeps signalling on the FIFO is polled no more often than any other.
        self._quiet_until = max(self._quiet_until, time.monotonic() + _POLL_SECONDS)
        self._plan_a_poll()

    def _usage(self) -> list[Usage]:
        return [usage for attempt in self._held.values() if (usage := attempt.usage())]

    def _check_usage(self) -> None:
        self._usage_check = self._loop.after(_USAGE_SECONDS, self._check_usage)
        for usage in self._usage():
            reported_mb = self._reported_mb.get((usage["job"], usage["attempt"]), 0.0)
            self._has_updates = self._has_updates or usage["memory_mb"] > reported_mb * _NOTICEABLE_GROWTH
