"""The audit trail of operators' actions, and of agents' changes to their sites."""

import logging
from typing import Any, Literal, TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable, WmsError
from dirac_wms.core.identity import Caller
from dirac_wms.db.audit_tables import audit
from dirac_wms.db.database import Transaction
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.records import iso_time
from dirac_wms.services.redaction import HIDDEN, redact, scrub

log = logging.getLogger(__name__)

# `unknown` is an action that is still going on, or that a crash cut short.
Ending = Literal["unknown", "done", "refused", "failed"]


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
