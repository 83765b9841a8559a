"""The portal's sessions and one-time links. Only their hashes are stored, and none outlives its token."""

import json
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import NotAuthenticated, NotPermitted
from dirac_wms.core.identity import Caller, Right, Role
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import tokens, users
from dirac_wms.db.tables.portal_tables import portal_sessions as sessions
from dirac_wms.services.auth.tokens import new_token, token_hash
from dirac_wms.services.jobdb.access import IS_BARRED
from dirac_wms.services.jobdb.ledger import JobDb

LINK_PREFIX = "wmslink_"
SESSION_PREFIX = "wmssession_"
# A script that signs in for every request must not fill the table.
MOST_FOR_AN_OWNER = 200
_SWEPT_AT_ONCE = 100

_HASH = sessions.c.sha256 == sa.bindparam("hash")
_FIND = (
    sa.select(sessions, tokens.c.revoked_at, IS_BARRED.label("is_barred"))
    .outerjoin(tokens, tokens.c.id == sessions.c.token_id)
    .outerjoin(users, users.c.name == sessions.c.owner)
    .where(_HASH)
)
_EXPIRED = (
    sa.select(sessions.c.sha256).where(sessions.c.expires_at <= sa.bindparam("now")).limit(_SWEPT_AT_ONCE)
)
_OWN = (
    sa.select(sessions.c.sha256)
    .where(sessions.c.owner == sa.bindparam("name"), sessions.c.role == sa.bindparam("kind"))
    .order_by(sessions.c.created_at.desc())
)
_DELETE = sessions.delete().where(sessions.c.sha256.in_(KEYS))


class Sessions:
    """Nothing is cached, so that signing out on one server holds on all of them at once."""

    def __init__(self, db: JobDb, session_seconds: float) -> None:
        self._db = db
        self._session_seconds = session_seconds

    def make_link(self, caller: Caller, seconds: float) -> str:
        """The code of a link, which `redeem` takes once."""
        return self._db.write(lambda tx: _add(tx, caller, LINK_PREFIX, seconds))

    def begin(self, caller: Caller) -> str:
        """The secret of a new session."""
        if caller.role is Role.PILOT:
            raise NotPermitted("a pilot's token can't sign in")
        return self._db.write(lambda tx: _add(tx, caller, SESSION_PREFIX, self._session_seconds))

    def redeem(self, code: str) -> str:
        """Turns a link into a session, and returns that one's secret."""

        def swap(tx: Transaction) -> str:
            caller = _find(tx, code, LINK_PREFIX)
            if not caller or not tx.change_in(_DELETE, [token_hash(code)]):
                raise NotAuthenticated(
                    "this link has been used or has expired: `dirac-wms portal` prints a new one"
                )
            return _add(tx, caller, SESSION_PREFIX, self._session_seconds)

        return self._db.write(swap)

    def caller(self, secret: str) -> Caller:
        if caller := self._db.read(lambda tx: _find(tx, secret, SESSION_PREFIX)):
            return caller
        raise NotAuthenticated("your session has ended")

    def end(self, secret: str) -> None:
        self._db.write(lambda tx: tx.change_in(_DELETE, [token_hash(secret)]))


def _add(tx: Transaction, caller: Caller, prefix: str, seconds: float) -> str:
    surplus = tx.rows(_OWN, name=caller.owner, kind=caller.role.value)[MOST_FOR_AN_OWNER - 1 :]
    tx.change_in(_DELETE, sorted({row.sha256 for row in (*surplus, *tx.rows(_EXPIRED, now=tx.now))}))
    secret = new_token(prefix)
    tx.execute(
        sessions.insert(),
        sha256=token_hash(secret),
        token_id=caller.token_id,
        role=caller.role.value,
        owner=caller.owner,
        owner_group=caller.group,
        sites=json.dumps(caller.sites),
        rights=json.dumps(sorted(caller.rights)),
        created_at=tx.now,
        expires_at=min(tx.now + seconds, caller.expires_at or tx.now + seconds),
        token_expires_at=caller.expires_at,
    )
    return secret


def _find(tx: Transaction, secret: str, prefix: str) -> Caller | None:
    # The prefix is part of what is hashed, so a link can't pass for a session.
    row: Any = secret.startswith(prefix) and tx.row(_FIND, hash=token_hash(secret))
    if not row or row.revoked_at or row.is_barred or row.expires_at <= tx.now:
        return None
    return Caller(
        Role(row.role),
        row.owner,
        row.owner_group,
        tuple(json.loads(row.sites)),
        row.token_id,
        rights=frozenset(map(Right, json.loads(row.rights))),
        expires_at=row.token_expires_at,
    )
