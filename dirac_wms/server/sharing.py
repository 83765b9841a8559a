"""Admits a server to a shared database, unless it would keep data where the other servers can't find it."""

import contextlib
import hmac
import logging
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import Conflict
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.tables.server_tables import servers
from dirac_wms.server.tls import kept_path
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.servers.membership import Membership

log = logging.getLogger(__name__)

# Repeats what it is given through an outage.
Insist = Callable[[Callable[[], Any]], Any]

_SAME_FOLDER = "give every server the same `shared_folder`, on a file system that all of them mount"
_SANDBOXES, _DATA, _PROVENANCE = "sandbox store", "storage element `server`", "Provenance DB"
_KEY, _CERTIFICATE = "credential key", "TLS certificate"
_REMEDIES = {
    _SANDBOXES: f"{_SAME_FOLDER}, and the same `sandbox_folder` and `sandbox_element`",
    _DATA: _SAME_FOLDER,
    _PROVENANCE: "give every server the same `provenance_url`, on MySQL or MariaDB",
    _KEY: f"{_SAME_FOLDER}, or copies of one `credential_key_file`",
    _CERTIFICATE: f"{_SAME_FOLDER}, or copies of one `tls_certificate`",
}


class Setup(msgspec.Struct):
    """By the name of each thing that servers must have in common."""

    values: dict[str, str]
    # Of a mark that the server left in the folder. Paths prove nothing, as machines differ in their mounts.
    marks: dict[str, tuple[int, int]]


@contextlib.contextmanager
def membership(
    member: Membership,
    state: Path,
    url: str,
    settings: ServerSettings,
    archive: Database,
    key: bytes,
    pin: str,
    insist: Insist = lambda attempt: attempt(),
) -> Iterator[None]:
    """`pin` is the fingerprint that clients know this server by, if any."""
    shared = settings.shared_path(state)
    folders = {_DATA: shared / "data"}
    values = {_SANDBOXES: settings.sandbox_element, _KEY: hmac.digest(key, b"setup", "sha256").hex()}
    values |= {f"storage element `{element.name}`": element.url for element in settings.storage_elements}
    if pin:
        values[_CERTIFICATE] = pin
    if not settings.sandbox_element:
        folders[_SANDBOXES] = settings.sandbox_path(state)
    if archive.url.get_backend_name() == "sqlite":
        file = Path(archive.url.database or "")
        folders[_PROVENANCE], values[_PROVENANCE] = file.parent, file.name
        values["machine"] = socket.gethostname()
    else:
        host = archive.url.host or archive.url.query.get("unix_socket")
        values[_PROVENANCE] = f"{host}:{archive.url.port or 3306}/{archive.url.database}"

    def admit(others: Sequence[Any], now: float) -> None:
        for other in others:
            is_up = (other.expires_at or 0) > now
            if is_up or not settings.ignore_stopped_servers:
                _compare(values, folders, other, is_up)

    gone = [member.id]
    try:
        marks = {name: _leave_mark(folder, member.id) for name, folder in folders.items()}
        setup = Setup(values, {name: stamp for name, stamp in marks.items() if stamp})
        # A join whose answer was lost may stand. Others would be refused if its marks went meanwhile.
        gone = insist(lambda: member.join(_place(state), url, msgspec.json.encode(setup).decode(), admit))
    finally:
        for path in (_mark(folder, server_id) for folder in folders.values() for server_id in gone):
            with contextlib.suppress(OSError):
                path.rmdir()
    try:
        member.start()
        yield
    finally:
        member.leave()


def require_no_other_server(database: Database, state: Path) -> None:
    """The lock on a state folder keeps out only its own server."""

    def running(tx: Transaction) -> list[str]:
        if not sa.inspect(tx.connection).has_table(servers.name):
            return []
        others = sa.select(servers.c.place).where(servers.c.expires_at > tx.now)
        return [row.place for row in tx.rows(others) if row.place != _place(state)]

    if database.url.get_backend_name() != "sqlite" and (places := database.read(running)):
        raise Conflict(f"stop every server of this database first: one is running at {', '.join(places)}")


def _place(state: Path) -> str:
    return f"{socket.gethostname()}:{state.resolve()}"


def _compare(values: Mapping[str, str], folders: Mapping[str, Path], other: Any, is_up: bool) -> None:
    theirs = msgspec.json.decode(other.setup, type=Setup)
    differing = {name for name, value in values.items() if theirs.values.get(name, value) != value}
    for name in folders.keys() & theirs.marks.keys():
        found = _stamp(_mark(folders[name], other.id))
        # A copy of the folder has the mark too. That is a move if the other server is over, and else a fork.
        if not found or (is_up and not any(a == b for a, b in zip(found, theirs.marks[name], strict=True))):
            differing.add(name)
    if "machine" in differing and is_up:
        differing.add(_PROVENANCE)  # SQLite can't be shared between machines
    if _CERTIFICATE in differing and kept_path(folders[_DATA].parent, theirs.values[_CERTIFICATE]).exists():
        differing.remove(_CERTIFICATE)  # it has been replaced, and each server shows both
    differing -= {"machine"} if is_up else {"machine", _KEY, _CERTIFICATE}
    if not differing:
        return
    lines = [
        f"- its {name}: {_REMEDIES.get(name, 'give it the same `url` on every server')}"
        for name in sorted(differing)
    ]
    if not is_up:
        lines.append("If that server is gone for good, start once with `--set ignore_stopped_servers=true`.")
    who = f"the server at {other.place}, which {'uses' if is_up else 'has used'} the same database,"
    raise Conflict("\n".join([f"{who} differs from this one in", *lines]))


def _mark(folder: Path, server_id: str) -> Path:
    return folder / f".server-{server_id}"


def _leave_mark(folder: Path, server_id: str) -> tuple[int, int] | None:
    """A full disk must not keep a server from starting."""
    try:
        _mark(folder, server_id).mkdir(exist_ok=True)
    except OSError as error:
        log.warning("%s: %s, so later servers can't check that they share it", folder, error.strerror)
    return _stamp(_mark(folder, server_id))


def _stamp(path: Path) -> tuple[int, int] | None:
    """No copy keeps either number, and a shared file system shows at least one of them alike everywhere."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
