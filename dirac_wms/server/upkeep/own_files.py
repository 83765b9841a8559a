"""Takes a server's small files into a backup, and out of it: its identity, login and settings."""

import contextlib
import fnmatch
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from dirac_wms.core.limits import MB
from dirac_wms.db.engine import sqlite_file
from dirac_wms.server import certificate_copies
from dirac_wms.server.databases import RECORD, read_record
from dirac_wms.server.saved_settings import IN_FORCE, RESTORED, as_yaml, with_files
from dirac_wms.server.state import turn_at, write_private
from dirac_wms.server.upkeep.installation import Installation
from dirac_wms.services.auth.revocations import BACKUP_FOLDERS, BACKUP_PATHS, FOLDER, backup_folders, paths_in
from dirac_wms.services.common.settings import ServerSettings

SETTINGS = "settings.yaml"
_STATE, SHARED, _NAMED = "state", "shared", "named-files"
_KEY = "credential.key"
# Whatever else is small goes along, so a file that a later release adds needs no thought here.
_LEFT_OUT = (
    *(".*", "*.lock", "*.partial", "*.log", "*.db", "*.db-*", f"{_KEY}*", "url", "data", "sandboxes"),
    *("restoring", RECORD, IN_FORCE, RESTORED, BACKUP_FOLDERS, BACKUP_PATHS),
)


def save(server: Installation, draft: Path) -> dict[str, str]:
    """Returns the checksums, by path in the backup."""
    found = {
        f"{SHARED}/{path.relative_to(server.shared)}": path for path in _small_files(server, server.shared)
    }
    for path in _small_files(server, server.state):
        if server.shared != server.state or path.name.startswith("operator."):
            found = {name: other for name, other in found.items() if other != path}
            found[f"{_STATE}/{path.relative_to(server.state)}"] = path

    def name(path: str) -> str:
        found[_place_of(path)] = Path(path).expanduser()
        return path

    with_files(msgspec.structs.replace(server.settings, credential_key_file=""), name)
    key = b""
    with contextlib.suppress(OSError):
        key = Path(server.settings.credential_key_file or server.shared / _KEY).read_bytes().strip()
    sums = {SETTINGS: _write(draft / SETTINGS, as_yaml(server.settings))}
    for place, path in found.items():
        with contextlib.suppress(FileNotFoundError):
            content, changed_at = path.read_bytes(), path.stat().st_mtime
            if not key or key not in content:
                sums[place] = _write(draft / place, content, changed_at)
    return sums


def _small_files(server: Installation, top: Path) -> Iterator[Path]:
    """Those at the top, and in folders that hold no other folder."""
    databases = [f"{file.name}*" for url in server.urls.values() if (file := sqlite_file(url))]

    def listed(folder: Path) -> list[Path]:
        paths = sorted(folder.glob("*"))
        return [p for p in paths if not any(fnmatch.fnmatch(p.name, no) for no in (*_LEFT_OUT, *databases))]

    for entry in listed(top):
        if entry.is_dir() and (entry in (server.shared, server.state) or any(entry.glob("*/"))):
            continue
        for path in listed(entry) if entry.is_dir() else [entry]:
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and path.stat().st_size <= MB:
                    yield path


def restore(backup: Path, places: list[str], server: Installation) -> ServerSettings:
    """Returns the settings, with this machine's paths."""
    # The files of a folder that has gone on serving are newer.
    served = {folder for folder in (server.state, server.shared) if read_record(folder)}
    has_certificates = server.shared in served and (server.shared / "tls.crt").exists()
    for place in places:
        part, _, name = place.partition("/")
        if has_certificates and name.startswith(f"{certificate_copies.KEPT}/"):
            continue  # one that is missing has been retired
        folder = {_STATE: server.state, SHARED: server.shared}.get(part)
        if folder and not (folder in served and (folder / name).exists()):
            _write(folder / name, (backup / place).read_bytes(), (backup / place).stat().st_mtime)
    if not has_certificates:
        certificate_copies.restore(backup.parent, server.shared)

    def find(path: str) -> str:
        if os.access(Path(path).expanduser(), os.R_OK) or (place := _place_of(path)) not in places:
            return path
        _write(server.state / place, (backup / place).read_bytes())
        return str(server.state / place)

    return with_files(server.settings, find)


def note_backup_folder(shared: Path, folder: Path) -> None:
    if folder not in (known := backup_folders(shared)):
        lines = (f"{each}\n" for each in (*filter(Path.is_dir, known), folder))
        write_private(shared / BACKUP_FOLDERS, os.fsencode("".join(lines)))
    with turn_at(shared):
        certificate_copies.save(shared)


def note_backups(shared: Path, folder: Path) -> None:
    """Has pilots hide them. A folder that is open to others may hold what jobs need, so it stays in view."""
    folder = folder.resolve()
    found = [folder]
    if folder.stat().st_mode & 0o77:
        found = [folder / FOLDER, *sorted(path.parent for path in folder.glob("*/backup.json"))]
    known = filter(Path.is_dir, paths_in(shared / BACKUP_PATHS))
    others = [path for path in known if folder not in (path, path.parent)]
    write_private(shared / BACKUP_PATHS, os.fsencode("".join(f"{path}\n" for path in (*others, *found))))


def _place_of(path: str) -> str:
    return f"{_NAMED}/{hashlib.sha256(path.encode()).hexdigest()[:12]}-{Path(path).name}"


def _write(path: Path, content: bytes, changed_at: float | None = None) -> str:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_private(path, content)
    if changed_at:
        os.utime(path, (changed_at, changed_at))  # a revocation is dated by its file
    return hashlib.sha256(content).hexdigest()
