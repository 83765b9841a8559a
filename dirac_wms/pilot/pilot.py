"""The pilot's main loop. It decides when to call the server, what to send, and when to exit."""

from __future__ import annotations

import logging
import math
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dirac_wms.pilot.attempts.attempt import Attempt, AttemptContext
from dirac_wms.pilot.attempts.live import Live
from dirac_wms.pilot.attempts.outbox import Outbox
from dirac_wms.pilot.attempts.slots import HeldAttempts, Slots
from dirac_wms.pilot.common.config import (
    LEAVE_LATER_SECONDS,
    LEAVE_WITHIN_SECONDS,
    LEAVING_SIGNALS,
    PilotConfig,
)
from dirac_wms.pilot.common.loop import Loop, Timer
from dirac_wms.pilot.common.transport import Transport
from dirac_wms.pilot.host import gpus, node
from dirac_wms.pilot.host.lifetime import RETIRED
from dirac_wms.pilot.host.node_watch import NodeWatch
from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.host.supervisor import Supervisor
from dirac_wms.pilot.log_upload import LogBuffer, LogSender
from dirac_wms.pilot.payload.command import base_environment
from dirac_wms.pilot.staging.copy_commands import Copier, SupervisedRun
from dirac_wms.pilot.staging.input_sandbox import InputCache
from dirac_wms.pilot.staging.server_files import ConnectionPool, Terms
from dirac_wms.pilot.startup.node_check import Prepared
from dirac_wms.pilot.sync import PilotSync
from dirac_wms.wire.errors import Refused, WireError
from dirac_wms.wire.messages import PROTOCOL, Node, SyncReply, SyncRequest
from dirac_wms.wire.relay import RelayClient
from dirac_wms.wire.startup import TIME_RAN_OUT
from dirac_wms.wire.trust import is_trusted

log = logging.getLogger(__name__)

# How long reports gather: while every core has work, and while one has none or an owner's last job has ended.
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


class Pilot:
    def __init__(
        self,
        config: PilotConfig,
        scratch: str,
        connect: Callable[[], Transport],
        prepared: Prepared,
        log_buffer: LogBuffer,
    ) -> None:
        self._config = config
        self._loop = loop = Loop()
        # Before the supervisor's SIGCHLD, so that a payload that dies with the pilot counts as evicted.
        for number in LEAVING_SIGNALS:
            loop.on_signal(number, partial(self._leave, f"The pilot received {number.name}"))
        self._prepared = prepared
        self._lifetime = prepared.lifetime
        self._introduced = False
        self._known_node: Node | None = None  # as the server has it
        self._life_timers: list[Timer] = []
        self._terms = Terms()
        self._outbox = Outbox()
        total = prepared.node["total"]
        supervisor = Supervisor(loop)
        self._watch = NodeWatch(
            loop, scratch, self._lifetime, prepared.deadlines, supervisor.ignore, self._node_changed
        )
        self._attempts = HeldAttempts(Slots(total, gpus.own().names(total["gpus"])), self._watch.objection)
        self._sync = PilotSync(loop, connect(), self._terms, self._on_reply, self._on_rejected)
        self._logs = LogSender(loop, log_buffer, connect)
        self._live = Live(loop, self._attempts.held, scratch)
        prepared.starter.attach(loop, supervisor)
        relay = RelayClient(config.relay) if config.relay else None
        self._context = AttemptContext(
            loop,
            supervisor,
            Copier(partial(SupervisedRun, loop, supervisor), config.copy_commands or {}),
            # Merges run it, and an agent may replace the file with another release's.
            Path(sys.argv[0]).read_bytes(),
            ConnectionPool(connect, self._terms, config.give_up_seconds, relay),
            InputCache(f"{scratch}/cache", config.cache_mb * node.MB),
            self._outbox,
            Scratch(scratch),
            base_environment(os.environ, config.site),
            config.kill_grace_seconds,
            self._attempts.staged,
            self._attempts.ended,
            prepared.starter,
            self._live,
            self._watch.note_scratch,
        )
        self._sequence = 0
        self._idle_since = time.monotonic()
        self._is_awaited = False  # the server has a job for it, which waits for room under a limit
        self._retiring = ""
        self._leaving = ""
        self._faulty = False
        self._silenced = False  # no further call will be made
        self._gone = False
        self._allowed_failures = math.inf

    def run(self) -> tuple[str, bool]:
        """Works until it leaves. Returns why it did, and whether that was a fault."""
        if self._config.trial and not self._prepared.fault:
            from dirac_wms.pilot.attempts.trial import run_trials

            if cause := run_trials(self._config, self._context, lambda: self._leaving):
                self._prepared.fail(cause)
        self._plan_its_end()
        while True:
            self._advance()
            if self._gone or (self._silenced and not self._attempts.open):
                return self._leaving, self._faulty
            self._loop.turn()

    def _plan_its_end(self) -> None:
        lifetime, now, timers = self._lifetime, time.monotonic(), self._life_timers
        while timers:
            timers.pop().cancel()
        if lifetime.leave_at < math.inf:
            leave = partial(self._leave, TIME_RAN_OUT)
            timers.append(self._loop.after(lifetime.leave_at - now, leave))
            timers.append(self._loop.after(lifetime.save_at - now, self._ask_for_checkpoints))
        if lifetime.retire_at < lifetime.leave_at:
            timers.append(self._loop.after(lifetime.retire_at - now, self._reach_retirement))

    def _ask_for_checkpoints(self) -> None:
        for attempt in list(self._attempts.held.values()):
            if "checkpoint" in attempt.job:
                attempt.evict(TIME_RAN_OUT, self._lifetime.leave_at - time.monotonic() + _KILL_AFTER_SECONDS)

    def _node_changed(self) -> None:
        self._prepared.update(self._watch.scratch_fault)
        self._plan_its_end()

    def _advance(self) -> None:
        """Does whatever the present state calls for. It runs after every event."""
        sync = self._sync
        if due := self._attempts.hand_back_overdue():
            self._loop.wake_at(due)
        if fault := self._watch.scratch_fault:
            for attempt in list(self._attempts.unstarted.values()):
                attempt.evict(fault)
        if sync.in_touch and not self._leaving:
            self._attempts.fill_slots()
        if not self._attempts.unstarted:
            self._context.scratch.drop_spares()
        if sync.failures:
            self._consider_giving_up()
        if self._silenced:
            return
        if held := sync.held:
            if self._reports_are_due() or self._is_outdated(held) or self._live.has_updates():
                sync.interrupt()
        elif sync.can_send and (self._reports_are_due() if self._outbox else not self._logs.holds_up_leaving):
            sync.send(self._request())

    def _reports_are_due(self) -> bool:
        if not self._outbox:
            return False
        # Once half of the jobs that it holds are done, the pilot should be fetching more.
        if self._leaving or self._outbox.results >= max(1, len(self._attempts.unstarted)):
            return True
        offer = self._attempts.offer()
        is_urgent = self._attempts.awaited or (offer and offer["cores"])
        pause = _IDLE_GATHER_SECONDS if is_urgent else _BUSY_GATHER_SECONDS
        due = self._outbox.waiting_since + pause
        if time.monotonic() >= due:
            return True
        self._loop.wake_at(due)
        return False

    def _is_outdated(self, held: SyncRequest) -> bool:
        if self._leaving:
            return "free" in held or not self._attempts.open
        if held.get("node", self._known_node) is not self._prepared.node:
            return True
        return bool(self._retiring) and ("free" in held or not self._attempts.held)

    @property
    def _takes_jobs(self) -> bool:
        return not (self._retiring or self._prepared.fault or self._watch.scratch_fault)

    def _request(self) -> SyncRequest:
        attempts = self._attempts
        self._sequence += 1
        reports = self._outbox.batch()
        request: SyncRequest = {
            "protocol": PROTOCOL,
            "sequence": self._sequence,
            "holding": list(attempts.held),
            "reports": reports,
            "unstarted": len(attempts.unstarted),
            "stopping": list(attempts.stopping),
        }
        if self._known_node is not self._prepared.node:
            request["node"] = self._prepared.node
        if self._leaving:
            if not attempts.open and len(reports) == len(self._outbox) and not self._logs.holds_up_leaving:
                request["leaving"] = self._leaving
                return request
        elif self._takes_jobs and (offer := attempts.offer()):
            request["free"] = offer
        if (leave_at := self._lifetime.leave_at) < math.inf:
            request["seconds_left"] = max(0.0, leave_at - time.monotonic())
        # After a failure or a freeze nothing may start until a call is answered, so that one isn't held.
        if not reports and self._sync.in_touch and not (self._retiring and not attempts.held):
            idle_left = math.inf if attempts.held else max(0.0, self._idle_seconds_left())
            request["wait_seconds"] = min(self._terms.lease_seconds / 3, _LONGEST_HOLD_SECONDS, idle_left)
        self._live.add_to(request)
        return request

    def _on_reply(self, request: SyncRequest, reply: SyncReply) -> None:
        attempts = self._attempts
        if not self._introduced and self._config.url:
            self._logs.start()
        self._introduced = True
        self._known_node = request.get("node", self._known_node)
        was_awaited, self._is_awaited = self._is_awaited, reply.get("stay", False)
        if attempts.held or was_awaited:
            self._idle_since = time.monotonic()
        self._outbox.acknowledge(request["reports"])
        for report in request["reports"]:
            if report["event"] == "ended":
                attempts.forget((report["job"], report["attempt"]))
        if "leaving" in request:
            self._silenced = True
            return
        for job in reply["jobs"]:
            if (job["job"], job["attempt"]) not in attempts.held:
                if not is_trusted(job.get("owner", ""), self._config.trusted_owners):
                    job["isolate"] = True
                attempt = Attempt(job, self._context)
                attempts.add(attempt)
                if self._prepared.fault:
                    # Only in direct mode, where the job comes unasked.
                    attempt.refuse(self._prepared.fault)
                elif self._leaving:
                    attempt.evict(self._leaving)
        self._retiring = self._retiring or reply.get("retire", "")
        if self._retiring:
            for attempt in list(attempts.unstarted.values()):
                attempt.evict(self._retiring)
        for attempt in attempts.held.values() if "retire" in reply else ():
            attempt.leave_at_checkpoint(reply["retire"])
        for job_id, number in reply["stop"]:
            if (job_id, number) in attempts.held and (job_id, number) not in attempts.stopping:
                attempts.stopping.add((job_id, number))
                attempts.held[job_id, number].stop()
        for job_id, number in reply["peek"]:
            if (job_id, number) in attempts.held:
                attempts.held[job_id, number].peek()
        self._live.hear(request, reply)
        # The pilot decides this between calls, so no job is matched to a call that it has abandoned.
        self._leave_if_idle()

    def _on_rejected(self, error: WireError) -> None:
        is_bad_input = isinstance(error, Refused) and error.status in (400, 413)
        if is_bad_input and self._config.manifests and not (self._introduced or self._prepared.fault):
            self._prepared.fail(f"the server refuses what the scripts advertise: {error}")
            return
        self._silenced = True
        if isinstance(error, Refused) and error.status == 401:
            self._leave(f"The server has turned the pilot away: {error}", faulty=True)
        else:
            self._leave(f"The server and the pilot can't work together: {error}", faulty=True)

    def _reach_retirement(self) -> None:
        """It leaves after its next call, or once its jobs have ended."""
        log.info("Retiring: no job starts from now on")
        self._retiring = self._retiring or RETIRED

    def _consider_giving_up(self) -> None:
        sync = self._sync
        if self._leaving:
            # With nothing to tell, the server can learn of the pilot's end from its agent or its lease.
            if sync.failures >= self._allowed_failures + (_LAST_CALL_TRIES if self._outbox else 1):
                self._silenced = self._silenced or not self._attempts.open
        elif not self._introduced:
            patience = min(_FIRST_CONTACT_SECONDS, self._config.give_up_seconds)
            if time.monotonic() - sync.failing_since >= patience or self._idle_seconds_left() <= 0:
                self._leave(f"The pilot never reached the server: {sync.last_error}", faulty=True)
        elif time.monotonic() - sync.failing_since >= self._config.give_up_seconds:
            self._leave(f"The server was out of reach for {self._config.give_up_seconds:g} s", faulty=True)
        else:
            self._leave_if_idle()

    def _idle_seconds_left(self) -> float:
        if self._is_awaited and not self._sync.failures:
            return math.inf
        return self._idle_since + self._lifetime.idle_seconds - time.monotonic()

    def _leave_if_idle(self) -> None:
        if self._attempts.held:
            return
        if self._retiring:
            self._leave(self._retiring)
        elif self._idle_seconds_left() <= 0:
            seconds = self._lifetime.idle_seconds
            what = "held its slot" if self._prepared.fault else "had no work"
            self._leave(f"The pilot {what} for {seconds:g} s")

    def _leave(self, reason: str, faulty: bool = False) -> None:
        if self._leaving:
            return
        if self._prepared.fault:
            reason, faulty = f"{self._prepared.fault} ({reason})", True
        log.info("Leaving: %s", reason)
        if self._introduced and self._config.url and not self._sync.failures:
            self._logs.finish()
        self._leaving, self._faulty = reason, faulty
        self._allowed_failures = self._sync.failures
        self._sync.interrupt()
        held, later = list(self._attempts.held.values()), 0.0
        if not faulty and any("checkpoint" in attempt.job for attempt in held):
            later = min(LEAVE_LATER_SECONDS, max(0.0, self._lifetime.leave_at - time.monotonic()))
        grace = min(self._config.kill_grace_seconds, _KILL_AFTER_SECONDS)
        for attempt in held:
            attempt.evict(reason, grace + later * ("checkpoint" in attempt.job))
        self._loop.after(0.0 if self._silenced else later + _ABANDON_AFTER_SECONDS, self._abandon_uploads)
        self._loop.after(later + LEAVE_WITHIN_SECONDS, self._go)

    def _abandon_uploads(self) -> None:
        for attempt in list(self._attempts.held.values()):
            attempt.abandon(self._leaving)

    def _go(self) -> None:
        self._gone = True
