"""Decides when to call the server and what to say, and when to leave."""

from __future__ import annotations

import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dirac_wms.pilot import node
from dirac_wms.pilot.attempt import Attempt, Bench
from dirac_wms.pilot.command import base_environment
from dirac_wms.pilot.config import LEAVE_WITHIN_SECONDS, PilotConfig
from dirac_wms.pilot.copier import Copier, SupervisedRun
from dirac_wms.pilot.courier import Depot, Terms
from dirac_wms.pilot.findings import Findings
from dirac_wms.pilot.inputs import InputCache
from dirac_wms.pilot.launcher import Launcher
from dirac_wms.pilot.line import Line
from dirac_wms.pilot.link import Link
from dirac_wms.pilot.live import Live
from dirac_wms.pilot.loop import Loop
from dirac_wms.pilot.outbox import Outbox
from dirac_wms.pilot.processes import Supervisor
from dirac_wms.pilot.roster import Roster
from dirac_wms.pilot.scratch import Scratch
from dirac_wms.pilot.slots import Slots
from dirac_wms.wire.messages import PROTOCOL, SyncReply, SyncRequest

log = logging.getLogger(__name__)

# How long reports gather: while every core has work, and while one has none and only a start is to be told.
_BUSY_GATHER_SECONDS = 0.06
_IDLE_GATHER_SECONDS = 0.005
# Some proxies cut a request that is silent for a minute.
_LONGEST_HOLD_SECONDS = 50.0
# Counted from the decision to leave: payloads are killed, and then uploads are abandoned.
_KILL_AFTER_SECONDS = 2.0
_ABANDON_AFTER_SECONDS = 5.0
_LAST_CALL_TRIES = 4
# A worker that has never reached the server most likely has no route to it, and its batch slot is wasted.
_FIRST_CONTACT_SECONDS = 120.0


class _ExplainedLink(Link):
    last_error = ""

    def _failed(self, error: Exception) -> None:
        self.last_error = " ".join(str(error).split())
        super()._failed(error)


class Pilot:
    def __init__(
        self, config: PilotConfig, scratch: str, connect: Callable[[], Line], findings: Findings
    ) -> None:
        self._config = config
        self._loop = loop = Loop()
        # Before the supervisor's SIGCHLD, so that a payload that dies with the pilot counts as evicted.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.on_signal(number, partial(self._leave, f"The pilot received {number.name}"))
        self._node = node.describe(config, scratch)
        self._introduced = False
        self._terms = Terms()
        self._outbox = Outbox()
        self._roster = Roster(Slots(self._node["total"], node.gpu_names(self._node["total"]["gpus"])))
        self._link = _ExplainedLink(loop, connect(), self._terms, self._on_reply, self._on_rejected)
        # It may run programs to probe the node, which the supervisor would take for a payload's orphans.
        self._launcher = Launcher(config, scratch, findings)
        self._node["attributes"].update(self._launcher.attributes)
        self._live = Live(loop, self._roster.held, scratch, connect)
        supervisor = Supervisor(loop)
        self._bench = Bench(
            loop,
            supervisor,
            Copier(partial(SupervisedRun, loop, supervisor), config.copy_commands or {}),
            # Merges run it, and an agent may replace the file with another release's.
            Path(sys.argv[0]).read_bytes(),
            Depot(connect, self._terms, config.give_up_seconds),
            InputCache(f"{scratch}/cache", config.cache_mb * node.MB),
            self._outbox,
            Scratch(scratch),
            base_environment(os.environ, config.site),
            config.kill_grace_seconds,
            self._roster.staged,
            self._roster.ended,
            self._launcher,
            self._live,
        )
        self._sequence = 0
        self._idle_since = time.monotonic()
        self._deadline = self._idle_since + (config.lifetime_seconds or math.inf)
        self._retiring = ""
        self._leaving = ""
        self._faulty = False
        self._silenced = False  # no further call will be made
        self._gone = False
        self._allowed_failures = math.inf

    def run(self) -> tuple[str, bool]:
        """Works until it leaves. Returns why it did, and whether that was a fault."""
        log.info("Started on %s with %s", self._node["host"], self._node["total"])
        if self._config.lifetime_seconds:
            early = min(LEAVE_WITHIN_SECONDS, self._config.lifetime_seconds / 10)
            self._deadline -= early
            self._loop.after(
                self._config.lifetime_seconds - early, partial(self._leave, "The pilot's time ran out")
            )
        while True:
            self._advance()
            if self._gone or (self._silenced and not self._roster.open):
                self._launcher.close()
                return self._leaving, self._faulty
            self._loop.turn()

    def _advance(self) -> None:
        """Does whatever the present state calls for. It runs after every event."""
        link = self._link
        if due := self._roster.hand_back_overdue():
            self._loop.wake_at(due)
        if link.in_touch and not self._leaving:
            self._roster.fill_slots()
        if not self._roster.unstarted:
            self._bench.scratch.drop_spares()
        if link.failures:
            self._consider_giving_up()
        if self._silenced:
            return
        if held := link.held:
            if self._reports_are_due() or self._is_outdated(held) or self._live.has_news():
                link.interrupt()
        elif link.can_send and (not self._outbox or self._reports_are_due()):
            link.send(self._request())

    def _reports_are_due(self) -> bool:
        if not self._outbox:
            return False
        # Once half of the work in hand is done, the next lot should be on its way.
        if self._leaving or self._outbox.results >= max(1, len(self._roster.unstarted)):
            return True
        offer = self._roster.offer()
        pause = _IDLE_GATHER_SECONDS if offer and offer["cores"] else _BUSY_GATHER_SECONDS
        due = self._outbox.waiting_since + pause
        if time.monotonic() >= due:
            return True
        self._loop.wake_at(due)
        return False

    def _is_outdated(self, held: SyncRequest) -> bool:
        return bool(self._leaving) and ("free" in held or not self._roster.open)

    def _request(self) -> SyncRequest:
        roster = self._roster
        self._sequence += 1
        reports = self._outbox.batch()
        request: SyncRequest = {
            "protocol": PROTOCOL,
            "sequence": self._sequence,
            "holding": list(roster.held),
            "reports": reports,
            "unstarted": len(roster.unstarted),
            "stopping": list(roster.stopping),
        }
        if not self._introduced:
            request["node"] = self._node
        if self._leaving:
            if not roster.open and len(reports) == len(self._outbox):
                request["leaving"] = self._leaving
                return request
        elif not self._retiring and (offer := roster.offer()):
            request["free"] = offer
        if self._deadline < math.inf:
            request["seconds_left"] = max(0.0, self._deadline - time.monotonic())
        # After a failure or a freeze nothing may start until a call is answered, so that one isn't held.
        if not reports and self._link.in_touch:
            idle_left = math.inf if roster.held else max(0.0, self._idle_seconds_left())
            request["wait_seconds"] = min(self._terms.lease_seconds / 3, _LONGEST_HOLD_SECONDS, idle_left)
        self._live.add_to(request)
        return request

    def _on_reply(self, request: SyncRequest, reply: SyncReply) -> None:
        roster = self._roster
        self._introduced = True
        if roster.held:
            self._idle_since = time.monotonic()
        self._outbox.acknowledge(request["reports"])
        for report in request["reports"]:
            if report["event"] == "ended":
                roster.forget((report["job"], report["attempt"]))
        if "leaving" in request:
            self._silenced = True
            return
        for job in reply["jobs"]:
            if (job["job"], job["attempt"]) not in roster.held:
                attempt = Attempt(job, self._bench)
                roster.add(attempt)
                if self._leaving:
                    attempt.evict(self._leaving)
        self._retiring = self._retiring or reply.get("retire", "")
        if self._retiring:
            for attempt in list(roster.unstarted.values()):
                attempt.evict(self._retiring)
        for job_id, number in reply["stop"]:
            if (job_id, number) in roster.held and (job_id, number) not in roster.stopping:
                roster.stopping.add((job_id, number))
                roster.held[job_id, number].stop()
        for job_id, number in reply["peek"]:
            if (job_id, number) in roster.held:
                roster.held[job_id, number].peek()
        self._live.hear(request, reply)
        # Deciding this between calls leaves no job matched to a call that nobody reads.
        self._leave_if_idle()

    def _on_rejected(self, cause: str) -> None:
        self._silenced = True
        self._leave(f"The server and the pilot can't work together: {cause}", faulty=True)

    def _consider_giving_up(self) -> None:
        link = self._link
        if self._leaving:
            # With nothing to tell, the server can learn of the pilot's end from its agent or its lease.
            if link.failures >= self._allowed_failures + (_LAST_CALL_TRIES if self._outbox else 1):
                self._silenced = self._silenced or not self._roster.open
        elif not self._introduced:
            patience = min(_FIRST_CONTACT_SECONDS, self._config.give_up_seconds)
            if time.monotonic() - link.failing_since >= patience or self._idle_seconds_left() <= 0:
                self._leave(f"The pilot never reached the server: {link.last_error}", faulty=True)
        elif time.monotonic() - link.failing_since >= self._config.give_up_seconds:
            self._leave(f"The server was out of reach for {self._config.give_up_seconds:g} s", faulty=True)
        else:
            self._leave_if_idle()

    def _idle_seconds_left(self) -> float:
        return self._idle_since + self._config.max_idle_seconds - time.monotonic()

    def _leave_if_idle(self) -> None:
        if self._roster.held:
            return
        if self._retiring:
            self._leave(self._retiring)
        elif self._idle_seconds_left() <= 0:
            self._leave(f"The pilot had no work for {self._config.max_idle_seconds:g} s")

    def _leave(self, reason: str, faulty: bool = False) -> None:
        if self._leaving:
            return
        log.info("Leaving: %s", reason)
        self._leaving, self._faulty = reason, faulty
        self._allowed_failures = self._link.failures
        self._link.interrupt()
        for attempt in list(self._roster.held.values()):
            attempt.evict(reason, min(self._config.kill_grace_seconds, _KILL_AFTER_SECONDS))
        self._loop.after(0.0 if self._silenced else _ABANDON_AFTER_SECONDS, self._abandon_uploads)
        self._loop.after(LEAVE_WITHIN_SECONDS, self._go)

    def _abandon_uploads(self) -> None:
        for attempt in list(self._roster.held.values()):
            attempt.abandon(self._leaving)

    def _go(self) -> None:
        self._gone = True
