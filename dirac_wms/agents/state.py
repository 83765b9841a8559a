"""The agent's state folder: a record of each pilot until the server knows of its end."""

import fcntl
import hashlib
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.startup import LOG_CHARACTERS, both_ends

_KEPT_LOGS = 20


class Record(msgspec.Struct):
    id: int
    ce: str
    type: str
    # Which server the id belongs to. Its URL or the agent's token may change between two starts.
    url: str
    token_sha256: str
    batch_id: str = ""
    ended: str = ""
    sure: bool = True  # of its end, which is otherwise only inferred from its absence
    # In a batch system: the job's name there, the CE's `ssh`, and whether a cancellation was accepted.
    name: str = ""
    host: str = ""
    cancelled: bool = False
    size: Size | None = None  # what it asks of a batch system
    # By the calendar, or 0: when it was submitted, when a later pilot was first seen to have started, and
    # when one of its size was, that came after it was overdue.
    queued_at: float = 0
    overtaken_at: float = 0
    outrun_at: float = 0


@dataclass(eq=False)
class PilotEntry:
    """A pilot's files. They are written before it is submitted, so a restarted agent can look for it."""

    folder: Path
    record: Record

    @property
    def settings_file(self) -> Path:
        return self.folder / "pilot.json"

    @property
    def log_file(self) -> Path:
        return self.folder / "pilot.log"

    def save(self) -> None:
        with (self.folder / "record.part").open("wb") as file:
            file.write(msgspec.json.encode(self.record))
            # A batch job outlives a crash of this machine.
            if self.record.name:
                file.flush()
                os.fsync(file.fileno())
        os.replace(self.folder / "record.part", self.folder / "record.json")

    def is_known_to(self, endpoint: Endpoint) -> bool:
        return endpoint.shares_a_server_with(self.record.url) or self.record.token_sha256 == _hash(
            endpoint.token
        )

    def log_text(self) -> str:
        """Both ends of its log, or nothing if it left none here."""
        try:
            with self.log_file.open("rb") as file:
                data = file.read(LOG_CHARACTERS)
                file.seek(max(len(data), file.seek(0, os.SEEK_END) - LOG_CHARACTERS))
                return both_ends((data + file.read(LOG_CHARACTERS)).decode(errors="replace"), LOG_CHARACTERS)
        except OSError:
            return ""

    def last_words(self) -> str:
        """The last line of its log."""
        try:
            with self.log_file.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
                return file.read().decode(errors="replace").strip().rpartition("\n")[2][:500]
        except OSError:
            return ""


class AgentState:
    """Holds the folder's lock until it is closed, so that two agents never share their pilots."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._pilots = self.folder / "pilots"
        self._logs = self.folder / "logs"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._pilots.mkdir(0o700, exist_ok=True)
            self._logs.mkdir(0o700, exist_ok=True)
            self._lock = (self.folder / "agent.lock").open("a")
        except OSError as error:
            raise BadInput(f"can't use {folder} as the agent's state folder: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._lock.close()
            if isinstance(error, BlockingIOError):
                raise Conflict(f"another agent is using {folder}; give this one its own --state") from None
            raise BadInput(f"can't lock {folder}: {error.strerror}; put --state on a local disk") from None

    def close(self) -> None:
        self._lock.close()

    def entries(self, tidy: bool = True) -> list[PilotEntry]:
        """Without `tidy` it changes nothing, and any thread may call it."""
        found = []
        for folder in sorted(self._pilots.iterdir()):
            try:
                record = msgspec.json.decode((folder / "record.json").read_bytes(), type=Record)
                found.append(PilotEntry(folder, record))
            except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
                # The agent died before submitting it, or the machine did, and took the pilot along.
                if tidy:
                    shutil.rmtree(folder, ignore_errors=True)
        return found

    def add(
        self,
        pilot_id: int,
        ce: str,
        ce_type: str,
        endpoint: Endpoint,
        name: str = "",
        host: str = "",
        size: Size | None = None,
    ) -> PilotEntry:
        folder = self._pilots / f"{pilot_id}-{secrets.token_hex(4)}"
        folder.mkdir(0o700)
        record = Record(
            pilot_id, ce, ce_type, endpoint.url, _hash(endpoint.token), name=name, host=host, size=size
        )
        entry = PilotEntry(folder, record)
        entry.save()
        return entry

    def remove(self, entry: PilotEntry) -> None:
        """Its log is kept, among the last few."""
        if entry.log_file.exists():
            entry.log_file.rename(self._logs / f"{entry.folder.name}.log")
        shutil.rmtree(entry.folder, ignore_errors=True)
        for old in sorted(self._logs.iterdir(), key=lambda path: path.stat().st_mtime)[:-_KEPT_LOGS]:
            old.unlink()


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
