"""Carries each attempt into the spool, and what its batch job leaves there back out."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dirac_wms.agents.backoff import Backoff
from dirac_wms.agents.direct import live
from dirac_wms.agents.direct.attempts import DirectAttempts, Entry
from dirac_wms.agents.direct.folder import Tampered
from dirac_wms.agents.direct.reports import blank, ending, plain, read_report, refusal
from dirac_wms.agents.direct.transfers import Transfers, blame
from dirac_wms.agents.settings import CeSettings
from dirac_wms.pilot.common import spool
from dirac_wms.pilot.common.confinement import ISOLATION_ATTRIBUTE, ISOLATION_FAULT_ATTRIBUTE, SANDBOX_METHODS
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.staging.server_files import Cancelled, ConnectionPool, ServerFiles, Terms
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.messages import Attribute, Report
from dirac_wms.wire.transport import Connection

log = logging.getLogger(__name__)

_AT_ONCE = 4  # in each direction
# For a pilot to notice `stop` and save its logs, before the batch system's cancel cuts that short.
_STOP_LEEWAY_SECONDS = 10.0
# NFS may hide a new file from this machine for that long.
_LONGEST_LAG_SECONDS = 60.0
# In seconds. Each try costs a batch job, but the next may land on a worker that can confine.
_FIRST_ISOLATION_PAUSE, _LONGEST_ISOLATION_PAUSE = 60.0, 6 * 3600.0


class Stager:
    """`on_failure` hears of each fault that the next job would probably meet too, and returns the pause."""

    def __init__(
        self,
        board: DirectAttempts,
        settings: CeSettings,
        transfers: Transfers,
        on_failure: Callable[[str], float],
    ) -> None:
        self._board = board
        self._settings = settings
        self._transfers = transfers
        self._on_failure = on_failure
        self._depot: ConnectionPool | None = None
        self._isolation_fault = ""
        self._isolation_pause = Backoff(time.monotonic, _FIRST_ISOLATION_PAUSE, _LONGEST_ISOLATION_PAUSE)
        self._inward = ThreadPoolExecutor(_AT_ONCE, "spool-in")
        self._outward = ThreadPoolExecutor(_AT_ONCE, "spool-out")

    @property
    def isolation_fault(self) -> str:
        """Why a worker couldn't confine a job, for as long as no other is to be tried."""
        return self._isolation_fault if self._isolation_pause.pause_seconds else ""

    def connect(self, pilot: Endpoint) -> None:
        """Transfers wait out an outage of any length, since the spool keeps their files."""
        self._depot = ConnectionPool(partial(Connection, pilot), Terms(), math.inf)

    def close(self) -> None:
        """After the board's `closing` is set."""
        for entry in self._board.entries():
            if server_files := entry.server_files:
                server_files.cancel()
        for pool in (self._inward, self._outward):
            pool.shutdown(cancel_futures=True)

    def stage(self, entry: Entry) -> None:
        self._begin(self._inward, entry, partial(self._fill, entry))

    def stop(self, entry: Entry) -> None:
        with self._board.lock:
            if entry.record.stopping:
                return
            entry.record.stopping = True
            if entry.progress:
                entry.cancel_at = time.monotonic() + self._settings.kill_grace_seconds + _STOP_LEEWAY_SECONDS
            self._board.try_to_save(entry)
            if server_files := entry.server_files:
                server_files.cancel()
            if not entry.record.sent:
                self._board.post(entry, ending(entry.record.job, "stopped", Verdict.stopped().message))
        if entry.is_in_batch:
            self._signal(entry, spool.STOP)
        self._board.batch_due.set()

    def peek(self, entry: Entry) -> None:
        if entry.progress != "started" or entry.server_files:
            self._board.post(entry, {**blank(entry.record.job), "event": "log"})
        elif not entry.peeking:
            entry.peeking = self._signal(entry, spool.PEEK)

    def scan(self) -> None:
        """Looks at each attempt that may have news in the spool."""
        for entry in self._board.entries():
            # A report that overtook the batch id would leave the job's parameters without it.
            is_known = entry.record.batch_id or not entry.is_in_batch
            if self._depot and entry.record.sent and is_known and not (entry.ended or entry.server_files):
                try:
                    self._look(entry)
                except Tampered as error:
                    self._board.post(entry, ending(entry.record.job, "lost", _damage(error)))
                    self.stop(entry)

    def _look(self, entry: Entry) -> None:
        job, lag = entry.record.job, min(_LONGEST_LAG_SECONDS, 2 * self._settings.poll_seconds)
        # Decided before the reading, which then can't miss a report that came just before the end.
        is_overdue = time.monotonic() >= entry.gone_at + lag
        try:
            if entry.peeking and (answer := read_report(entry.folder, spool.LOG, job)):
                entry.folder.discard(spool.LOG)
                entry.peeking = False
                self._board.post(entry, answer)
            report = read_report(entry.folder, spool.REPORT, job)
            never_began = is_overdue and entry.folder.read(spool.CLAIM, 0, tail=True) is None
            # After the report, so that a job's last word goes with its last report.
            live.gather(self._board, entry)
        except OSError as error:
            # The file server may come back, with the job's result.
            log.debug("Can't read the spool of job %d: %s", job["job"], error, extra=entry.log_fields)
            return
        if report and report["event"] == "ended":
            if "exit_code" in report:
                done = report.get("outcome") == "succeeded"
                self._progress(entry, {**blank(job), "event": "exited" if done else "started"})
            self._begin(self._outward, entry, partial(self._deliver, entry, report))
            return
        live.pass_wishes(self._board, entry)
        if report:
            self._progress(entry, report)
        if is_overdue and entry.record.stopping:
            self._board.post(entry, ending(job, "stopped", Verdict.stopped().message))
        elif never_began:
            # As when the CE's set-up fails. Nothing of the job's has run, so it spends no retry.
            self._board.post(entry, refusal(job, entry.epitaph, self._on_failure(entry.epitaph)))
        elif is_overdue:
            if not entry.progress:
                self._on_failure(entry.epitaph)
            self._board.post(entry, ending(job, "lost", entry.epitaph))

    def _progress(self, entry: Entry, report: Report) -> None:
        if entry.progress not in (report["event"], "exited"):
            entry.progress = report["event"]
            self._board.post(entry, report)
            self._board.batch_due.set()

    def _begin(self, pool: ThreadPoolExecutor, entry: Entry, work: Callable[[ServerFiles], None]) -> None:
        def run(server_files: ServerFiles) -> None:
            try:
                work(server_files)
            finally:
                entry.server_files = None
                self._board.batch_due.set()

        with self._board.lock:
            if self._depot and not self._board.closing:
                entry.server_files = ServerFiles(self._depot, entry.record.job)
                pool.submit(run, entry.server_files)

    def _fill(self, entry: Entry, server_files: ServerFiles) -> None:
        try:
            self._board.save(entry)
            self._transfers.fill(entry, server_files)
            entry.staged = True
        except Exception as error:
            verdict = _verdict(error, "fill the job's folder in the spool")
            if isinstance(error, OSError):
                report = refusal(entry.record.job, verdict.message, self._on_failure(verdict.message))
            else:
                report = ending(entry.record.job, verdict.outcome, verdict.message)
            self._board.post(entry, report)

    def _deliver(self, entry: Entry, report: Report, server_files: ServerFiles) -> None:
        try:
            self._transfers.deliver(entry, report, server_files)
        except Exception as error:
            blame(report, _verdict(error, "send the job's output"))
        found = report["node"]["attributes"] if "node" in report else {}
        if entry.record.job.get("isolate") and found.get(ISOLATION_ATTRIBUTE) in SANDBOX_METHODS:
            self._isolation_pause.reset()
        if self._lacked_isolation(entry, report, found):
            # Trusted owners' jobs can still run, so the CE goes on.
            if not self._isolation_pause.pause_seconds:
                self._isolation_fault = plain(str(found.get(ISOLATION_FAULT_ATTRIBUTE, "")) or "unknown")
                self._isolation_pause.fail()
        elif "exit_code" not in report and report.get("outcome") in ("lost", "unfit"):
            self._on_failure(report.get("message", ""))
        self._board.post(entry, report)

    def _lacked_isolation(self, entry: Entry, report: Report, found: Mapping[str, Attribute]) -> bool:
        """A payload under an account of its own can write its report, so it isn't believed."""
        was_wanted = entry.record.job.get("isolate", False) and not entry.record.account
        return was_wanted and report.get("outcome") == "unfit" and found.get(ISOLATION_ATTRIBUTE) == "none"

    def _signal(self, entry: Entry, name: str) -> bool:
        try:
            entry.folder.put(name, secrets.token_hex(8).encode())
        except OSError as error:
            log.warning(
                "Can't write %s into the spool of job %d: %s",
                name,
                entry.id[0],
                error,
                extra=entry.log_fields,
            )
            return False
        return True


def _damage(error: Tampered) -> str:
    return f"The job's folder in the spool is damaged: {error}"


def _verdict(error: Exception, doing: str) -> Verdict:
    if isinstance(error, Verdict):
        return error
    if isinstance(error, Cancelled):
        return Verdict.stopped()
    if isinstance(error, Tampered):
        return Verdict("lost", _damage(error))
    cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
    return Verdict("lost", f"The agent could not {doing}: {cause}")
