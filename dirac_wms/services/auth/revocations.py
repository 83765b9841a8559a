"""Notes each loss of access, hand-over and change of rules outside the database, so no restore undoes it.

A note is a text and a time. The text is a revoked token's hash, or one of `rotated/OLD/NEW` with two hashes,
`user/NAME/STATE`, `group/NAME/GROUP` and `command/JSON`. Beside the notes lie the files that a command needs.
"""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import tokens, users
from dirac_wms.services.jobdb import access
from dirac_wms.services.jobdb.access import UserState

log = logging.getLogger(__name__)

FOLDER = "revoked"
# In the shared folder. It lists the backups' folders, which get the notes too, in case the machine is lost.
BACKUP_FOLDERS = "backup-folders"
# There too. It lists the backups themselves, so that a server needn't look at a disk that may hang.
BACKUP_PATHS = "backup-paths"
_COMMAND = "command/"
_FILE = ".file"
_ROUNDING_SECONDS = 1e-5  # of a file's time
_REVOKED = sa.select(tokens.c.sha256, tokens.c.revoked_at).where(tokens.c.revoked_at.is_not(None))
_VALID = sa.select(tokens.c.id, tokens.c.sha256).where(tokens.c.revoked_at.is_(None))
_TOKEN = sa.select(tokens).where(tokens.c.sha256 == sa.bindparam("hash"))
_CURRENT = tokens.alias("current_tokens")
_ROTATED = sa.select(tokens.c.sha256, _CURRENT.c.sha256, tokens.c.created_at).join(
    _CURRENT, _CURRENT.c.id == tokens.c.current_id
)


def of_rotation(old_sha256: str, new_sha256: str) -> str:
    return f"rotated/{old_sha256}/{new_sha256}"


def of_state(name: str, state: str) -> str:
    return f"user/{name}/{state}"


def of_group(name: str, group: str) -> str:
    return f"group/{name}/{group}"


def of_command(name: str, at: float, arguments: Mapping[str, object]) -> str:
    """With its time, since the same command again doesn't stand for the earlier one."""
    return _COMMAND + json.dumps([at, name, arguments])


def commands_after(texts: Iterable[str], since: float) -> list[tuple[str, dict[str, Any]]]:
    """Each one's name and arguments, in order."""
    found = []
    for text in (text for text in texts if text.startswith(_COMMAND)):
        # A full disk may have cut it short.
        with contextlib.suppress(ValueError):
            found.append(json.loads(text.removeprefix(_COMMAND)))
    return [
        (name, arguments) for at, name, arguments in sorted(found, key=lambda each: each[0]) if at > since
    ]


def backup_folders(shared: Path) -> list[Path]:
    return paths_in(shared / BACKUP_FOLDERS)


def paths_in(file: Path) -> list[Path]:
    try:
        return [Path(line) for line in os.fsdecode(file.read_bytes()).splitlines() if line]
    except OSError:
        return []


def note(shared: Path, texts: Iterable[str], at: float) -> None:
    """A file for each needs no lock between servers. A token's is empty, for a disk that is full."""
    texts = list(texts)
    for folder in [shared, *backup_folders(shared)]:
        try:
            _write(folder / FOLDER, texts, at)
        except OSError as error:
            log.warning("access has changed, but restoring an earlier backup could undo that: %s", error)


def _write(folder: Path, texts: Iterable[str], at: float) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    for text in texts:
        content = text.encode() if "/" in text else b""
        path = folder / (f"{hashlib.sha256(content).hexdigest()}.txt" if content else text)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
            file.write(content)
            os.utime(file.fileno(), (at, at))
            os.fsync(file.fileno())
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def note_file(shared: Path, sha256: str, content: Callable[[], bytes]) -> None:
    for folder in [shared, *backup_folders(shared)]:
        try:
            if noted_file([folder], sha256) is None:
                path = folder / FOLDER / f"{sha256}{_FILE}"
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(content())
                    file.truncate()  # which flushes it too
                    os.fsync(file.fileno())
        except OSError as error:
            log.warning("after a restore, the pilots' files may have to be published again: %s", error)


def noted_file(folders: Iterable[Path], sha256: str) -> bytes | None:
    """From the first that has it whole."""
    for folder in folders:
        with contextlib.suppress(OSError):
            data = (folder / FOLDER / f"{sha256}{_FILE}").read_bytes()
            if hashlib.sha256(data).hexdigest() == sha256:
                return data
    return None


def forget_file(shared: Path, sha256: str) -> None:
    for folder in [shared, *backup_folders(shared)]:
        with contextlib.suppress(OSError):
            (folder / FOLDER / f"{sha256}{_FILE}").unlink()


def noted(shared: Path) -> dict[str, float]:
    """Each note's time, by its text."""
    paths = (path for path in (shared / FOLDER).glob("*") if path.suffix != _FILE and path.is_file())
    return {path.read_text("utf-8", "replace") or path.name: path.stat().st_mtime for path in paths}


def revoked_in(tx: Transaction) -> dict[str, float]:
    """Likewise, from a database of this release or an earlier one."""
    times = {row.sha256: row.revoked_at for row in tx.rows(_REVOKED)}
    if sa.inspect(tx.connection).has_table(users.name):
        times |= {of_rotation(old, new): at for old, new, at in tx.rows(_ROTATED)}
        for user in tx.rows(sa.select(users)):
            times[of_state(user.name, user.state)] = user.changed_at
            if user.regrouped_at:
                times[of_group(user.name, user.owner_group)] = user.regrouped_at
    return times


def revoke_again(tx: Transaction, times: Mapping[str, float]) -> int:
    """Applies the notes that the database has missed. Returns how many valid tokens that has revoked."""
    revoked = []
    for text, at in sorted(times.items(), key=lambda item: item[1]):
        match text.split("/"):
            case ["rotated", old, new]:
                token = tx.row(_TOKEN, hash=old)
                if token and not token.current_id and not tx.row(_TOKEN, hash=new):
                    access.replace_secret(tx, token, new, at, 0)
            case ["user", name, state] if state in set(UserState):
                user = access.find_user(tx, name)
                # Whoever has the name since a removal must not get what the backup holds of its last owner.
                if not user or (user.changed_at < at - _ROUNDING_SECONDS and user.state != UserState.REMOVED):
                    revoked += access.set_state(tx, name, UserState(state), "by an operator", at)
            case ["group", name, group]:
                user = access.find_user(tx, name)
                if not user or (user.regrouped_at or 0) < at - _ROUNDING_SECONDS:
                    access.set_group(tx, name, group, at)
    for row in tx.rows(_VALID):
        if row.sha256 in times:
            revoked += access.revoke(tx, [row.id], times[row.sha256])
    return sum(not row.current_id for row in revoked)
