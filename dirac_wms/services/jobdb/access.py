"""Whether a token or a user still has access, and the writes that end it.

Those writes, and each check that must not be overtaken by one, hold the history counter's lock.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import Conflict, NotAuthenticated
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import tokens, users
from dirac_wms.db.tables.live_tables import credentials
from dirac_wms.db.tables.portal_tables import portal_sessions
from dirac_wms.services.jobdb.records import iso_time


class UserState(StrEnum):
    ACTIVE = "active"
    SUSPENDED = "suspended"
    REMOVED = "removed"


IS_BARRED = users.c.state != UserState.ACTIVE.value
TOKEN_BY_ID = sa.select(tokens).where(tokens.c.id == sa.bindparam("token"))
_THIS_USER = users.c.name == sa.bindparam("user")
_USER = sa.select(users).where(_THIS_USER)
_FAMILY = sa.select(tokens).where(
    tokens.c.revoked_at.is_(None),
    sa.or_(*(column == sa.bindparam("token") for column in tokens.c["id", "parent_id", "current_id"])),
)
_OPERATORS = (
    sa.select(tokens.c.id)
    .outerjoin(users, users.c.name == tokens.c.owner)
    .where(tokens.c.role == Role.OPERATOR.value, tokens.c.revoked_at.is_(None), tokens.c.current_id.is_(None))
    .where(tokens.c.expires_at.is_(None) | (tokens.c.expires_at > sa.bindparam("now")))
    .where(users.c.name.is_(None) | ~IS_BARRED)
)


def find_user(tx: Transaction, name: str) -> Any:
    return tx.row(_USER, user=name)


def save_user(tx: Transaction, name: str, **values: object) -> None:
    if not find_user(tx, name):
        tx.insert_row(
            users,
            name=name,
            state=UserState.ACTIVE.value,
            reason="",
            changed_at=0.0,
            settled=True,
            owner_group="",
        )
    tx.execute(users.update().where(_THIS_USER).values(values), user=name)


def describe(user: Any) -> str:
    """For one who isn't active."""
    return f"{user.name} was {user.state} at {iso_time(user.changed_at)} {user.reason}".strip()


def require_active(tx: Transaction, name: str) -> None:
    if (user := find_user(tx, name)) and user.state != UserState.ACTIVE:
        raise NotAuthenticated(describe(user))


def require_valid(tx: Transaction, token: Any) -> None:
    """For a row of `tokens`."""
    require_active(tx, token.owner)
    if token.revoked_at:
        raise NotAuthenticated("the token has been revoked")
    if token.expires_at and token.expires_at <= tx.now:
        ended = iso_time(token.expires_at)
        if token.current_id:
            raise NotAuthenticated(
                f"the token was rotated, and this secret ended at {ended}: use the new one",
                rotated=token.current_id,
            )
        raise NotAuthenticated(
            f"the token expired at {ended}: an operator's `token renew {token.id}` revives it"
        )


def require_access(tx: Transaction, caller: Caller) -> None:
    """For the end of a request that may have been let in long ago."""
    if not (token := tx.row(TOKEN_BY_ID, token=caller.token_id)):
        return require_active(tx, caller.owner)
    require_valid(tx, token)
    if token.owner == caller.owner and token.owner_group != caller.group:
        raise Conflict(f"{caller.owner} has just been moved to the group {token.owner_group}: try again")
    return None


def has_an_operator(tx: Transaction) -> bool:
    return bool(tx.row(_OPERATORS, now=tx.now))


def require_an_operator(tx: Transaction) -> None:
    """After a change, whose transaction this undoes."""
    if not has_an_operator(tx):
        raise Conflict(
            "that would leave no operator with a valid token: "
            "first make another with `dirac-wms token create NAME --role operator`"
        )


def revoke(tx: Transaction, token_ids: Sequence[int], at: float) -> list[Any]:
    """Also what came from them. Returns the rows of those that were not revoked before."""
    rows = list({row.id: row for each in token_ids for row in tx.rows(_FAMILY, token=each)}.values())
    ids = sorted(row.id for row in rows)
    tx.change_in(tokens.update().where(tokens.c.id.in_(KEYS)), ids, revoked_at=at)
    tx.change_in(portal_sessions.delete().where(portal_sessions.c.token_id.in_(KEYS)), ids)
    tx.change_in(credentials.delete().where(credentials.c.token_id.in_(KEYS)), ids)
    for row in rows:
        # Where it wasn't recorded, any token that the owner had by then may have delegated it.
        unrecorded = credentials.c.token_id.is_(None), credentials.c.delegated_at >= row.created_at
        if row.role != Role.AGENT:
            tx.execute(credentials.delete().where(credentials.c.owner == row.owner, *unrecorded))
    return rows


def replace_secret(tx: Transaction, token: Any, sha256: str, at: float, overlap_seconds: float) -> None:
    """The token keeps its id, and so its pilots and credentials. Its old secret gets a row of its own."""
    until = min(at + overlap_seconds, token.expires_at or at + overlap_seconds)
    tx.execute(tokens.update().where(tokens.c.id == token.id), sha256=sha256)
    # No earlier secret, and no browser that signed in with one, outlasts this overlap.
    for table, column in ((tokens, "current_id"), (portal_sessions, "token_id")):
        later = table.c[column] == token.id, table.c.expires_at > until
        tx.execute(table.update().where(*later).values(expires_at=until))
    tx.execute(portal_sessions.update().where(portal_sessions.c.token_id == token.id), token_expires_at=until)
    same = {name: getattr(token, name) for name in ("sha256", "role", "owner", "owner_group", "sites")}
    tx.execute(tokens.insert(), **same, created_at=at, expires_at=until, current_id=token.id)


def set_state(tx: Transaction, name: str, state: UserState, reason: str, at: float) -> list[Any]:
    """Returns the tokens that this has revoked. Their jobs follow later, in steps."""
    save_user(tx, name, state=state.value, reason=reason, changed_at=at, settled=state is UserState.ACTIVE)
    if state is not UserState.ACTIVE:
        tx.execute(portal_sessions.delete().where(portal_sessions.c.owner == name))
    if state is not UserState.REMOVED:
        return []
    tx.execute(credentials.delete().where(credentials.c.owner == name))
    return revoke(tx, [row.id for row in tx.rows(sa.select(tokens.c.id).where(tokens.c.owner == name))], at)


def set_group(tx: Transaction, name: str, group: str, at: float) -> None:
    save_user(tx, name, owner_group=group, regrouped_at=at)
    for table in (tokens, portal_sessions):
        tx.execute(table.update().where(table.c.owner == name), owner_group=group)
