"""What a CE in direct mode keeps in the agent's state folder, where no batch job of another account looks."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.messages import Assignment

log = logging.getLogger(__name__)

_LOGIN = "pilot.json"
_SUFFIX = ".job"
_Saved = TypeVar("_Saved")


class Login(msgspec.Struct):
    """The CE's one pilot at the server."""

    token: str
    # Which server it belongs to. Its URL or the agent's token may change between two starts.
    url: str
    agent_sha256: str
    starts: int = 0  # the high half of each call's sequence number

    @classmethod
    def new(cls, token: str, agent: Endpoint) -> "Login":
        return cls(token, agent.url, _hash(agent.token))

    def is_known_to(self, agent: Endpoint) -> bool:
        return self.url == agent.url or self.agent_sha256 == _hash(agent.token)


class JobRecord(msgspec.Struct):
    name: str  # in the batch system
    job: Assignment
    folder: str
    account: str
    max_sandbox_bytes: int
    sent: bool = False  # saved before the submission, which is never repeated
    batch_id: str = ""
    stopping: bool = False
    told: bool = False  # the server has its last report, or has no use for one


class Records:
    def __init__(self, state: Path, settings: CeSettings) -> None:
        self.folder = _folder(state, settings)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"can't make {self.folder}: {error.strerror}") from None

    def login(self) -> Login | None:
        path = self.folder / _LOGIN
        return _load(path, Login) if path.exists() else None

    def save_login(self, login: Login) -> None:
        self._save(_LOGIN, login)

    def jobs(self) -> list[JobRecord]:
        return [_load(path, JobRecord) for path in sorted(self.folder.glob(f"*{_SUFFIX}"))]

    def save(self, record: JobRecord) -> None:
        self._save(record.name + _SUFFIX, record)

    def remove(self, record: JobRecord) -> None:
        (self.folder / (record.name + _SUFFIX)).unlink(missing_ok=True)

    def _save(self, name: str, value: msgspec.Struct) -> None:
        """Durably, since a batch job outlives a crash of this machine."""
        part = self.folder / f"{name}.part"
        with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(msgspec.json.encode(value))
            file.flush()
            os.fsync(file.fileno())
        part.replace(self.folder / name)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def pilot_logins(state: Path) -> list[Login]:
    return [_load(path, Login) for path in sorted(state.glob(f"direct/*/{_LOGIN}"))]


def warn_of_abandoned(state: Path, ces: Iterable[CeSettings]) -> None:
    """Names each CE that has jobs on record, and is no longer among these in direct mode."""
    used = {_folder(state, each) for each in ces if each.mode == "direct"}
    paths = sorted(state.glob(f"direct/*/*{_SUFFIX}"))
    for folder, count in Counter(path.parent for path in paths if path.parent not in used).items():
        log.warning(
            "CE %s is no longer in direct mode under that name and type, so nothing follows its %d jobs."
            " Restore its settings to adopt them, or remove %s",
            folder.stem,
            count,
            folder,
        )


def _folder(state: Path, settings: CeSettings) -> Path:
    # A batch id means nothing to another type of system.
    return state / "direct" / f"{settings.name}.{settings.type}"


def _load(path: Path, kind: type[_Saved]) -> _Saved:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError) as error:
        # Passing over it could submit its job a second time.
        raise BadInput(f"can't read {path}: {error}") from None


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
