"""The attempts that a CE in direct mode holds, which its threads share."""

import contextlib
import logging
import math
import threading
from dataclasses import dataclass, field
from pathlib import Path

from dirac_wms.agents.batch.base import JobRef
from dirac_wms.agents.direct.folder import Folder
from dirac_wms.agents.direct.state import JobRecord, Records
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.live import Orders, Word
from dirac_wms.wire.messages import AttemptId, Report, Usage
from dirac_wms.wire.staging import Fault

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Entry:
    record: JobRecord
    staged: bool = False
    queued: bool = True  # as far as the batch system has said
    progress: str = ""  # the last event that was passed on from the spool
    server_files: ServerFiles | None = None  # while its files are on their way in or out
    faults: list[Fault] = field(default_factory=list)
    peeking: bool = False
    word: Word | None = None  # the latest from the spool
    usage: Usage | None = None  # likewise
    orders: Orders | None = field(default=None, repr=False)  # they may hold a secret, so they aren't recorded
    wished: int = 0  # a hash of the wishes that are in the spool
    cancel_at: float = 0.0  # once it is stopping
    obstacle: str = ""  # why it can't start, if waiting won't help
    stuck_at: float = math.inf  # since when
    beat: bytes = b""  # the pilot's heartbeat, which is read only while its batch job is missing
    beat_at: float = -math.inf  # when that was seen to change
    gone_at: float = math.inf  # when its batch job was seen to be over
    epitaph: str = ""  # what the batch system said then
    ended: bool = False  # its last report has been made

    @property
    def id(self) -> AttemptId:
        return self.record.job["job"], self.record.job["attempt"]

    @property
    def log_fields(self) -> dict[str, int]:
        return {"job_id": self.id[0], "attempt": self.id[1]}

    @property
    def folder(self) -> Folder:
        return Folder(Path(self.record.folder))

    @property
    def ref(self) -> JobRef:
        record = self.record
        return JobRef(
            name=record.name, folder=self.folder.out, batch_id=record.batch_id, unix_account=record.account
        )

    @property
    def is_in_batch(self) -> bool:
        return self.record.sent and self.gone_at == math.inf


class DirectAttempts:
    """An entry stays until the server has its last report and its batch job is over."""

    def __init__(self, records: Records) -> None:
        self.closing = False
        self.wants_usage = False  # as the server last said
        self.has_tidings = False  # something other than a report is worth breaking a held call for
        # Held for each change that rests on an entry's state, and never during a command or a transfer.
        self.lock = threading.RLock()
        self.server_due = threading.Event()
        self.batch_due = threading.Event()
        self._records = records
        self._entries = {each.name: Entry(each, ended=each.told) for each in records.jobs()}
        self._outbox: dict[tuple[str, str], tuple[Entry, Report]] = {}

    def entries(self) -> list[Entry]:
        with self.lock:
            return list(self._entries.values())

    def add(self, record: JobRecord) -> Entry:
        entry = Entry(record)
        with self.lock:
            self._entries[record.name] = entry
        return entry

    def save(self, entry: Entry) -> None:
        with self.lock:
            self._records.save(entry.record)

    def try_to_save(self, entry: Entry) -> None:
        """For what a later agent can find out again."""
        try:
            self.save(entry)
        except OSError as error:
            log.warning("Can't update the record of job %d: %s", entry.id[0], error, extra=entry.log_fields)

    def remove(self, entry: Entry) -> None:
        entry.folder.remove()
        with self.lock:
            with contextlib.suppress(OSError):
                self._records.remove(entry.record)
            del self._entries[entry.record.name]

    def post(self, entry: Entry, report: Report) -> None:
        """Nothing follows an attempt's last report."""
        with self.lock:
            if entry.ended or self.closing:
                return
            if entry.record.batch_id:
                report["batch_id"] = entry.record.batch_id
            if report["event"] == "ended":
                entry.ended = True
                if entry.faults:
                    report["faults"] = entry.faults
            self._outbox[entry.record.name, report["event"]] = (entry, report)
        self.server_due.set()

    def unsent(self) -> list[tuple[Entry, Report]]:
        """Oldest first."""
        with self.lock:
            return list(self._outbox.values())

    def acknowledge(self, entry: Entry, report: Report) -> None:
        with self.lock:
            # A newer report of that event may have taken its place while it was on its way.
            if self._outbox.get(key := (entry.record.name, report["event"])) == (entry, report):
                del self._outbox[key]
            if report["event"] == "ended":
                entry.record.told = True
                self.try_to_save(entry)
                self.batch_due.set()

    def disown(self) -> None:
        """The server has no use for any report on the present entries."""
        with self.lock:
            self._outbox.clear()
            for entry in self._entries.values():
                entry.ended = entry.record.told = True
