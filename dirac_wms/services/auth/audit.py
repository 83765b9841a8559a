"""The audit trail of operators' actions and of agents' changes to their sites. It holds no secret."""

import logging
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any, Literal, TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable, WmsError
from dirac_wms.core.identity import Caller
from dirac_wms.core.secrets_in_files import HIDDEN, SECRET_TEXT
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables.audit_tables import audit
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.records import iso_time

_CHARACTERS = 4096
_ITEMS = 100
_VALUES = 500  # a text counts as one more for every 100 characters
_DEPTH = 6
_SECRET_NAME = re.compile(
    r"secret|passw|credential(?!sites$)|proxy|(token|login|key|data|content|environment)s?$", re.IGNORECASE
)


log = logging.getLogger(__name__)

# `unknown` is an action that is still going on, or that a crash cut short.
Ending = Literal["unknown", "done", "refused", "failed"]


def scrub(text: str) -> str:
    # The margin lets a secret that straddles the cut be recognised.
    cleaned = SECRET_TEXT.sub(HIDDEN, text[: 2 * _CHARACTERS]).encode(errors="replace").decode()
    return cleaned if len(text) <= _CHARACTERS else f"{cleaned[:_CHARACTERS]}... ({len(text)} characters)"


def redact(value: object) -> Any:
    """Plain JSON values, of bounded size however large `value` is."""
    return _Walk().reduce(value, 0)


class _Walk:
    def __init__(self) -> None:
        self._room = _VALUES

    def reduce(self, value: object, depth: int) -> Any:
        self._room -= 1
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, bytes | bytearray):
            return f"({len(value)} bytes)"
        if self._room < 0 or depth > _DEPTH:
            return "..."
        if isinstance(value, str):
            self._room -= min(len(value), _CHARACTERS) // 100
            return scrub(value)
        if isinstance(value, msgspec.Struct):
            names = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
            value = dict(names)
        if isinstance(value, Mapping):
            return self._mapping(value, depth + 1)
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.reduce(item, depth + 1) for item in islice(value, _ITEMS)]
            return items + [f"... {len(value) - _ITEMS} more"] * (len(value) > _ITEMS)
        return f"({type(value).__name__})"

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        reduced = {}
        for key, item in islice(value.items(), _ITEMS):
            name = scrub(str(key))[:255]
            is_secret = _SECRET_NAME.search(name) and not isinstance(item, bool | int | float | bytes)
            reduced[name] = HIDDEN if is_secret else self.reduce(item, depth)
        if len(value) > _ITEMS:
            reduced["..."] = f"{len(value) - _ITEMS} more"
        return reduced


class AuditRecord(TypedDict):
    EntryID: int
    Time: str
    Owner: str
    Role: str
    TokenID: int
    Action: str
    Arguments: dict[str, Any]
    Outcome: Ending
    Result: Any


def enter(tx: Transaction, caller: Caller, action: str, arguments: object, outcome: Ending) -> int:
    """`arguments` must hold no secret."""
    result = tx.execute(
        audit.insert(),
        time=tx.now,
        owner=caller.owner,
        role=caller.role.value,
        token_id=caller.token_id,
        action=action,
        arguments=_json(arguments),
        outcome=outcome,
        result="null",
    )
    return int(result.lastrowid)


class Audit:
    def __init__(self, db: JobDb) -> None:
        self._db = db

    def begin(self, caller: Caller, action: str, arguments: object) -> int:
        """Returns the entry's id once it is on disk. If this raises, the action must not start."""
        shown = redact(arguments)
        return self._db.write(lambda tx: enter(tx, caller, action, shown, "unknown"))

    def end(self, entry_id: int, result: object) -> None:
        """`result` is what the action returned or raised."""
        outcome: Ending = "done"
        if isinstance(result, Unavailable):
            outcome, shown = "failed", scrub(result.message)
        elif isinstance(result, WmsError):
            outcome, shown = "refused", scrub(result.message)
        elif isinstance(result, Exception):
            outcome, shown = "failed", type(result).__name__
        else:
            # Text with no name to judge it by may be a secret that was just made.
            shown = HIDDEN if isinstance(result, str) else redact(result)
        update = audit.update().where(audit.c.id == entry_id).values(outcome=outcome, result=_json(shown))
        try:
            self._db.write(lambda tx: tx.execute(update))
        except Unavailable as error:
            # The action has happened, so its caller must still get the result, such as a new token.
            log.error("the audit entry %d stays unknown, but was %s: %s", entry_id, outcome, error)

    def records(
        self, owner: str = "", action: str = "", last_seconds: float = 0, before: int = 0, limit: int = 100
    ) -> list[AuditRecord]:
        """Newest first."""
        query = sa.select(audit).order_by(audit.c.id.desc()).limit(limit)
        if owner:
            query = query.where(audit.c.owner == owner)
        if action:
            query = query.where(audit.c.action == action)
        if before:
            query = query.where(audit.c.id < before)

        def read(tx: Transaction) -> list[AuditRecord]:
            recent = query.where(audit.c.time >= tx.now - last_seconds) if last_seconds else query
            return [_record(row) for row in tx.rows(recent)]

        return self._db.read(read)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _record(row: Any) -> AuditRecord:
    return {
        "EntryID": row.id,
        "Time": iso_time(row.time),
        "Owner": row.owner,
        "Role": row.role,
        "TokenID": row.token_id,
        "Action": row.action,
        "Arguments": msgspec.json.decode(row.arguments),
        "Outcome": row.outcome,
        "Result": msgspec.json.decode(row.result),
    }
