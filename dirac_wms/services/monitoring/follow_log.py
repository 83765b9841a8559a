"""Gives a follower the next piece of a job's log: from the pilot while it runs, and then as it was stored."""

import io
import re
from typing import Any, BinaryIO, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import MB
from dirac_wms.core.records import shown_attempt
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import attempts, files, jobs, results
from dirac_wms.db.tables.live_tables import log_windows
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.live.log_stream import LogView, keep_open
from dirac_wms.services.monitoring.service import JobMonitoring
from dirac_wms.services.sandboxes.outputs import Outputs
from dirac_wms.storage.sandboxes import SandboxStore
from dirac_wms.wire.live import Stream

# The server closes a killed attempt before its pilot has sent the logs.
LAST_LOGS_SECONDS = 30.0
_NO_MORE_LOGS = frozenset(
    {Outcome.FAILED, Outcome.LOST, Outcome.ABANDONED, Outcome.RETURNED, Outcome.REFUSED, Outcome.UNAVAILABLE}
)
_PIECE_BYTES = 4 * MB
# A pilot puts this between the two equal ends of a log that it can't send whole.
_CUT = re.compile(rb"\n\[dirac-wms cut the middle of this log, which had ([0-9]{1,18}) bytes\]\n")
_CUT_BYTES = 100

_ITS_WINDOWS = sa.and_(log_windows.c.job_id == jobs.c.id, log_windows.c.number == attempts.c.number)
# One statement, since each follower asks it a few times a second.
_JOB = (
    sa.select(
        *jobs.c["kind", "owner", "state", "attempts", "numbered"],
        *attempts.c["number", "started_at", "closed_at", "outcome"],
        results.c.number.label("reported"),
        *log_windows.c["id", "stream", "start", "filled_to", "expires_at"],
    )
    .select_from(jobs)
    .outerjoin(
        attempts, sa.and_(attempts.c.job_id == jobs.c.id, attempts.c.number == sa.bindparam("attempt"))
    )
    .outerjoin(results, sa.and_(results.c.job_id == attempts.c.job_id, results.c.number == attempts.c.number))
    .outerjoin(log_windows, _ITS_WINDOWS)
    .where(jobs.c.id == sa.bindparam("job"))
)
_LOG = sa.select(files.c.size, files.c.sha256, files.c.data).where(
    files.c.job_id == sa.bindparam("job"),
    files.c.number == sa.bindparam("attempt"),
    files.c.kind == sa.bindparam("stream"),
)


class LogPiece(TypedDict):
    attempt: int  # with `offset`, where the next piece begins
    offset: int
    data: bytes
    skipped: int  # bytes before `data` that were not kept
    started: bool  # whether this attempt's payload has
    ended: bool  # the job is final, and nothing follows
    status: str


class Follower:
    """One request's place in a log. Attempt 0 stands for the one that runs, or will, or was the last."""

    def __init__(
        self,
        db: JobDb,
        store: SandboxStore,
        monitoring: JobMonitoring,
        outputs: Outputs,
        caller: Caller,
        job_id: int,
        stream: Stream,
        attempt: int,
        offset: int,
    ) -> None:
        self._db = db
        self._store = store
        self._monitoring = monitoring
        self._outputs = outputs
        self._caller = caller
        self._job_id = job_id
        self._stream = stream
        self._attempt = attempt
        self._offset = offset
        self._state = ""
        self._has_looked = False  # one renewal outlasts a request

    def look(self) -> LogPiece:
        """It may move on to later attempts, but never past data, so it can be asked again."""
        db = self._db
        while True:
            row, data, to_open, overdue = db.read(self._read)
            self._has_looked = True
            if row is None:
                return self._from_the_archive()
            if row.number is None:
                return self._piece(ended=row.state in FINAL)
            if to_open:
                place = (self._job_id, self._attempt, self._stream, self._offset)
                db.change(lambda ledger: keep_open(ledger, *place))  # noqa: B023
            if data or not (row.reported or row.outcome in _NO_MORE_LOGS or overdue):
                return self._piece(data, started=row.started_at is not None)
            if piece := self._from_the_store():
                return piece
            if row.number == row.attempts and row.state in FINAL:
                return self._piece(ended=True)
            self._attempt, self._offset = self._attempt + 1, 0

    def _read(self, tx: Transaction) -> tuple[Any, bytes, bool, bool]:
        """The job with this attempt, what its windows have, whether to open them, and whether to give up."""
        rows = tx.rows(_JOB, job=self._job_id, attempt=self._attempt)
        if not rows:
            return None, b"", False, False
        row = rows[0]
        self._caller.require_owner(row.owner, self._job_id)
        if row.kind == "parent":
            raise BadInput(
                f"job {self._job_id} is a parent, with no logs of its own: name one of its subjobs"
            )
        self._state = row.state
        if not self._attempt:
            is_to_come = State(row.state) not in LEASED | FINAL
            self._attempt = max(row.attempts, row.numbered or 0) + 1 if is_to_come else max(row.attempts, 1)
            return self._read(tx)
        if row.number is None:
            return row, b"", False, False
        view = LogView(rows, self._attempt, self._stream, self._offset)
        if row.closed_at is None:
            to_open = bool(view.missing) or (not self._has_looked and view.needs_renewal(tx.now))
            return row, view.read(tx), to_open, False
        return row, view.read(tx), False, tx.now > row.closed_at + LAST_LOGS_SECONDS

    def _from_the_store(self) -> LogPiece | None:
        place = {"job": self._job_id, "attempt": self._attempt, "stream": self._stream}
        row, job = self._db.read(lambda tx: (tx.row(_LOG, **place), tx.row(SELECT_JOBS, keys=[self._job_id])))
        if row is None:
            return None if job else self._from_the_archive()
        return self._from_file(
            self._store.open(row.sha256) if row.data is None else io.BytesIO(row.data), row.size
        )

    def _from_the_archive(self) -> LogPiece:
        """It keeps only the last attempt's logs. This also refuses a job that is nowhere."""
        record = self._monitoring.status(self._caller, self._job_id)
        self._state = record["Status"]
        if self._attempt != shown_attempt(record):
            self._attempt, self._offset = shown_attempt(record), 0
        try:
            file, size = self._outputs.open(self._caller, self._job_id, self._stream)
        except NotFound:
            return self._piece(ended=True)
        return self._from_file(file, size) or self._piece(ended=True)

    def _from_file(self, file: BinaryIO, size: int) -> LogPiece | None:
        """Offsets are those of the log as it was written, whether or not its middle was cut."""
        with file:
            near = max(0, size // 2 - _CUT_BYTES)
            file.seek(near)
            cut = _CUT.search(file.read(2 * _CUT_BYTES))
            position, end, skipped = self._offset, size, 0
            if cut and (half := near + cut.start()) == size - near - cut.end():
                if self._offset < half:
                    end = half
                else:
                    skipped = max(0, int(cut[1]) - half - self._offset)
                    position = size - (int(cut[1]) - self._offset - skipped)
            if not 0 <= position < end:
                return None
            file.seek(position)
            data = file.read(min(end - position, _PIECE_BYTES))
        return self._piece(data, skipped) if data else None

    def _piece(
        self, data: bytes = b"", skipped: int = 0, started: bool = False, ended: bool = False
    ) -> LogPiece:
        return {
            "attempt": self._attempt,
            "offset": self._offset + skipped + len(data),
            "data": data,
            "skipped": skipped,
            "started": started or bool(data),
            "ended": ended,
            "status": self._state,
        }
