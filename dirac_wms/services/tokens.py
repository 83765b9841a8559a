"""Tokens. Only their hashes are stored."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotAuthenticated, NotFound
from dirac_wms.core.identity import Caller, Role, check_name
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import pilots, tokens
from dirac_wms.services import revocations
from dirac_wms.services.cache import Cache
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.notifications import News
from dirac_wms.services.records import iso_time
from dirac_wms.services.resources import PilotState
from dirac_wms.services.settings import ServerSettings

if TYPE_CHECKING:
    from dirac_wms.services.sign_on import SignOn

PILOT_PREFIX = "wmspilot_"
# How long a revocation can go unnoticed if the news of it is lost.
_CACHE_SECONDS = 10.0

_TOKEN = sa.select(tokens).where(tokens.c.sha256 == sa.bindparam("hash"))
_PILOT = (
    sa.select(tokens, pilots.c.id.label("pilot_id"), pilots.c.site, pilots.c.state)
    .join(tokens, tokens.c.id == pilots.c.token_id)
    .where(pilots.c.sha256 == sa.bindparam("hash"))
)
_REVOKED = sa.select(tokens.c.sha256).where(tokens.c.sha256.in_(KEYS), tokens.c.revoked_at.is_not(None))
_REVOKED_PILOTS = (
    sa.select(pilots.c.sha256)
    .join(tokens, tokens.c.id == pilots.c.token_id)
    .where(pilots.c.sha256.in_(KEYS), tokens.c.revoked_at.is_not(None))
)
_PRIVILEGED = sa.select(tokens.c.id).where(
    tokens.c.owner == sa.bindparam("name"), tokens.c.role != Role.USER.value
)


class TokenRecord(TypedDict):
    TokenID: int
    Owner: str
    Group: str
    Role: str
    Sites: list[str]
    Created: str
    Expires: str | None
    Revoked: str | None


def new_token(prefix: str = "wms_") -> str:
    return prefix + secrets.token_hex(24)


def token_hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _is_jwt(token: str) -> bool:
    return token.count(".") == 2


class Tokens:
    def __init__(self, db: JobDb, settings: ServerSettings) -> None:
        self._db = db
        self.delays = db.delays
        self.shared_folder: Path | None = None  # where revocations are noted, for a restore
        self._cache: Cache[str, tuple[Caller, float]] = Cache(50_000)
        db.notifier.subscribe(self._hear)
        self.sign_on: SignOn | None = None
        if settings.issuers:
            # The cryptography behind it would slow every start.
            from dirac_wms.services import sign_on

            self.sign_on = sign_on.SignOn(settings.issuers)

    def create(
        self, owner: str, role: Role, group: str, sites: Sequence[str] = (), lifetime_seconds: float = 0
    ) -> str:
        token = new_token()
        self.register(token, owner, role, group, sites, lifetime_seconds)
        return token

    def register(
        self,
        token: str,
        owner: str,
        role: Role,
        group: str,
        sites: Sequence[str] = (),
        lifetime_seconds: float = 0,
    ) -> None:
        """Makes `token` valid, unless it is known already: a revoked one stays revoked."""
        if (role is Role.AGENT) != bool(sites):
            raise BadInput("an agent's token needs at least one site, and no other token takes any")
        values = {
            "sha256": token_hash(token),
            "role": role.value,
            "owner": check_name("the owner", owner),
            "owner_group": check_name("the group", group),
            "sites": json.dumps([check_name("the site", site) for site in sites]),
        }

        def insert(tx: Transaction) -> None:
            if not tx.row(_TOKEN, hash=values["sha256"]):
                expires_at = tx.now + lifetime_seconds if lifetime_seconds else None
                tx.execute(tokens.insert(), created_at=tx.now, expires_at=expires_at, **values)

        self._db.write(insert)

    def revoke(self, token_id: int) -> None:
        def update(tx: Transaction) -> str:
            first_time = sa.func.coalesce(tokens.c.revoked_at, tx.now)
            tx.execute(tokens.update().where(tokens.c.id == token_id).values(revoked_at=first_time))
            return tx.scalar(sa.select(tokens.c.sha256).where(tokens.c.id == token_id)) or ""

        if not (sha256 := self._db.write(update)):
            raise NotFound(f"there is no token {token_id}")
        self._db.notifier.publish(News(tokens=True))
        if self.shared_folder:
            revocations.note(self.shared_folder, sha256)

    def revoked_among(self, given: Iterable[str]) -> set[str]:
        by_hash = {token_hash(token): token for token in given}

        def find(tx: Transaction) -> set[str]:
            queries = (_REVOKED, _REVOKED_PILOTS)
            return {by_hash[row.sha256] for query in queries for row in tx.rows_in(query, list(by_hash))}

        return self._db.read(find)

    def records(self) -> list[TokenRecord]:
        return [
            {
                "TokenID": row.id,
                "Owner": row.owner,
                "Group": row.owner_group,
                "Role": row.role,
                "Sites": json.loads(row.sites),
                "Created": iso_time(row.created_at),
                "Expires": iso_time(row.expires_at) if row.expires_at else None,
                "Revoked": iso_time(row.revoked_at) if row.revoked_at else None,
            }
            for row in self._db.read(lambda tx: tx.rows(sa.select(tokens).order_by(tokens.c.id)))
        ]

    def remembered(self, token: str) -> Caller | None:
        """The caller, if that is known without blocking."""
        entry = self._cache.get(token_hash(token))
        return entry[0] if entry and time.monotonic() < entry[1] else None

    def prepare(self, token: str) -> "Future[None] | None":
        """What to wait for before `authenticate`, which never waits for an issuer itself."""
        return self.sign_on.prepare(token) if self.sign_on and _is_jwt(token) else None

    def authenticate(self, token: str) -> Caller:
        if self.sign_on and _is_jwt(token):
            return self._authenticate_jwt(self.sign_on, token)
        is_pilot, hashed = token.startswith(PILOT_PREFIX), token_hash(token)
        row, now = self._db.read(lambda tx: (tx.row(_PILOT if is_pilot else _TOKEN, hash=hashed), tx.now))
        if not row:
            hint = ", and its settings name no issuer of JWTs" if _is_jwt(token) else ""
            raise NotAuthenticated(f"this server doesn't know the token{hint}")
        if row.revoked_at:
            raise NotAuthenticated("the token has been revoked")
        trusted_seconds = _CACHE_SECONDS
        if is_pilot:
            # The agent's token may expire under a pilot: that must not cost a running job.
            if row.state == PilotState.ENDED:
                raise NotAuthenticated(f"pilot {row.pilot_id} has ended")
            caller = Caller(Role.PILOT, row.owner, sites=(row.site,), pilot_id=row.pilot_id)
        else:
            if row.expires_at:
                trusted_seconds = min(trusted_seconds, row.expires_at - now)
            if trusted_seconds <= 0:
                raise NotAuthenticated(f"the token expired at {iso_time(row.expires_at)}")
            sites = tuple(json.loads(row.sites))
            caller = Caller(
                Role(row.role), row.owner, row.owner_group, sites, row.id, expires_at=row.expires_at
            )
        self._cache.put(hashed, (caller, time.monotonic() + trusted_seconds))
        return caller

    def _authenticate_jwt(self, sign_on: "SignOn", token: str) -> Caller:
        caller, seconds_left, is_listed = sign_on.verify(token)
        caller = replace(caller, expires_at=time.time() + seconds_left)
        if not is_listed and self._db.read(lambda tx: tx.row(_PRIVILEGED, name=caller.owner)):
            raise NotAuthenticated(
                f"{caller.owner} is the name of an operator or agent here: "
                "if that is you, it must be listed in the issuer's `owners`"
            )
        self._cache.put(token_hash(token), (caller, time.monotonic() + min(seconds_left, _CACHE_SECONDS)))
        return caller

    def _hear(self, news: News) -> None:
        if news.tokens:
            self._cache.clear()
