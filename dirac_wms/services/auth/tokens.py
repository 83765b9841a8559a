"""Tokens. Only their hashes are stored."""

import contextlib
import hashlib
import json
import math
import re
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict, NotAuthenticated, NotFound, NotPermitted, Unavailable
from dirac_wms.core.identity import Caller, Role, check_name
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.installation import Fact, facts
from dirac_wms.db.tables import pilots, tokens, users
from dirac_wms.services.auth import revocations
from dirac_wms.services.auth.delegation import wake_holders
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.groups import note_sign_on_groups
from dirac_wms.services.jobdb import access
from dirac_wms.services.jobdb.access import UserState
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.resources import PilotState
from dirac_wms.services.matching.rules import announce

if TYPE_CHECKING:
    from dirac_wms.services.auth.sign_on import SignOn

PILOT_PREFIX = "wmspilot_"
# How long a revocation can go unnoticed if its notification is lost.
_CACHE_SECONDS = 10.0
_CACHED_TOKENS = 50_000
# A token's holder is warned in this last part of its life, but for no longer than this.
_WARNING_PART, _WARNING_SECONDS = 0.2, 14 * 24 * 3600

_TOKEN = sa.select(tokens).where(tokens.c.sha256 == sa.bindparam("hash"))
_PILOTS = pilots.join(tokens, tokens.c.id == pilots.c.token_id).outerjoin(
    users, users.c.name == tokens.c.owner
)
_PILOT = (
    sa.select(tokens, pilots.c.id.label("pilot_id"), pilots.c.site, pilots.c.state)
    .add_columns(pilots.c.reason, access.IS_BARRED.label("is_barred"))
    .select_from(_PILOTS)
    .where(pilots.c.sha256 == sa.bindparam("hash"))
)
_CUT_OFF_PILOTS = (
    sa.select(pilots.c.sha256)
    .select_from(_PILOTS)
    .where(pilots.c.sha256.in_(KEYS), tokens.c.revoked_at.is_not(None) | access.IS_BARRED)
)
_LISTED = sa.select(tokens).where(tokens.c.current_id.is_(None)).order_by(tokens.c.id)
_PILOT_COUNTS = (
    sa.select(pilots.c.token_id, sa.func.count())
    .where(pilots.c.state.in_([PilotState.SUBMITTED.value, PilotState.RUNNING.value]))
    .group_by(pilots.c.token_id)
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
    From: int | None  # the operator's token that an agent exchanged for it
    Pilots: int  # queued or running, which revoking it would end
    Created: str
    Expires: str | None
    Revoked: str | None


def new_token(prefix: str = "wms_") -> str:
    return prefix + secrets.token_hex(24)


def check_secret(secret: str) -> str:
    """One that a client has chosen."""
    if not re.fullmatch(r"wms_[0-9a-f]{48}", secret):
        raise BadInput("a new secret must be `wms_` and 48 random hexadecimal digits, in lower case")
    return secret


def token_hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _is_jwt(token: str) -> bool:
    return token.count(".") == 2


class Tokens:
    def __init__(self, db: JobDb, settings: ServerSettings) -> None:
        self._db = db
        self.delays = db.delays
        self.own_paths: list[str] = []  # where the server keeps secrets and users' files
        self.shared_folder: Path | None = None  # where revocations are noted, for a restore
        self._cache: Cache[str, tuple[Caller, float]] = Cache(_CACHED_TOKENS)
        self.on_rotation: Callable[[str, str], object] = lambda old_sha256, secret: None
        db.notifier.subscribe(self._hear)
        self.sign_on: SignOn | None = None
        if settings.issuers:
            # The cryptography behind it would slow every start.
            from dirac_wms.services.auth import sign_on

            self.sign_on = sign_on.SignOn(settings.issuers)
            note_sign_on_groups(db, settings)

    def private_paths(self) -> list[str]:
        """What no confined payload may see: those, and the backups as of now."""
        shared = self.shared_folder
        backups = revocations.paths_in(shared / revocations.BACKUP_PATHS) if shared else []
        return [*self.own_paths, *map(str, backups)]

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
        readmit: bool = False,
    ) -> None:
        """Makes `token` valid, unless it is known already: a revoked one stays revoked.

        `readmit` is for whoever holds the server's state folder, and lifts a suspension or a removal.
        """

        def insert(ledger: Ledger) -> list[str]:
            tx, notes = ledger.tx, []
            ledger.exclude_others()
            if tx.row(_TOKEN, hash=token_hash(token)):
                return []
            if (user := access.find_user(tx, owner)) and user.state != UserState.ACTIVE:
                if not readmit:
                    way = "add" if user.state == UserState.REMOVED else "resume"
                    raise Conflict(f"{access.describe(user)}: use `dirac-wms users {way}`")
                notes = self.set_state(ledger, owner, UserState.ACTIVE, "")
            insert_token(tx, token, owner, role, group, sites, lifetime_seconds)
            return notes

        self.change_access(insert)

    def change_access(self, work: Callable[[Ledger], Sequence[str]]) -> None:
        """Commits `work`, which returns the notes that a restore needs. With any, every server hears."""

        def change(ledger: Ledger) -> tuple[Sequence[str], float]:
            notes = work(ledger)
            ledger.notification.tokens |= bool(notes)
            return notes, ledger.tx.now

        notes, at = self._db.change(change)
        if notes and self.shared_folder:
            revocations.note(self.shared_folder, notes, at)

    def note_command(self, name: str, **arguments: object) -> None:
        """For one that the restore of an earlier backup is to repeat."""
        if self.shared_folder:
            at = self._db.read(lambda tx: tx.now)
            revocations.note(self.shared_folder, [revocations.of_command(name, at, arguments)], at)

    def set_state(self, ledger: Ledger, name: str, state: UserState, reason: str) -> list[str]:
        """For `change_access`."""
        revoked = access.set_state(ledger.tx, name, state, reason, ledger.tx.now)
        announce(ledger.tx)
        ledger.notification.waiting = ledger.notification.capacity = True
        return [revocations.of_state(name, state), *(row.sha256 for row in revoked)]

    def revoke(self, token_id: int) -> None:
        """With its sessions, the credentials that it delegated, and the agents' tokens that came from it."""

        def update(ledger: Ledger) -> list[str]:
            tx = ledger.tx
            ledger.exclude_others()
            token, had_an_operator = _find(tx, token_id), access.has_an_operator(tx)
            access.revoke(tx, [token_id], tx.now)
            if had_an_operator:
                access.require_an_operator(tx)
            wake_holders(ledger, token.owner)
            return [token.sha256]

        self.change_access(update)

    def renew(self, token_id: int, lifetime_seconds: float) -> str | None:
        """Returns when it now expires: that long from now or, with 0, never."""

        def update(ledger: Ledger) -> float | None:
            tx = ledger.tx
            ledger.exclude_others()
            token = _changeable(tx, token_id, "renewed")
            until = tx.now + lifetime_seconds if lifetime_seconds else None
            if until and not token.expires_at:
                raise BadInput(f"token {token_id} never expires, so it needs no renewal")
            if until and until < token.expires_at:
                raise BadInput(f"token {token_id} lasts until {iso_time(token.expires_at)} already")
            family = (tokens.c.id == token_id) | (tokens.c.parent_id == token_id)
            tx.execute(tokens.update().where(family), expires_at=until)
            ledger.notification.tokens = True
            return until

        return iso_time(until) if (until := self._db.change(update)) else None

    def rotate(self, caller: Caller, token_id: int, overlap_seconds: float, secret: str = "") -> str:
        """Returns the new secret. A caller that chooses it can repeat the call after a lost reply."""
        token_id, secret = token_id or caller.token_id, check_secret(secret or new_token())
        if not token_id:
            raise BadInput("this token is an issuer's, so only the issuer can replace it")
        if token_id != caller.token_id and not caller.is_operator:
            raise NotPermitted("only an operator can rotate another token than the one that is presented")
        new_sha256, old_sha256 = token_hash(secret), ""

        def update(ledger: Ledger) -> list[str]:
            nonlocal old_sha256
            tx = ledger.tx
            ledger.exclude_others()
            token = _changeable(tx, token_id, "rotated")
            if token.sha256 == new_sha256:
                return []
            if caller.is_former:
                raise NotPermitted("this secret has been rotated away, so it can't rotate: use the new one")
            if tx.row(_TOKEN, hash=new_sha256):
                raise Conflict("that secret has been used before")
            access.replace_secret(tx, token, new_sha256, tx.now, overlap_seconds)
            old_sha256 = token.sha256
            return [revocations.of_rotation(old_sha256, new_sha256)]

        self.change_access(update)
        if old_sha256:
            self.on_rotation(old_sha256, secret)
        return secret

    def refusals(self, given: Iterable[str]) -> dict[str, NotAuthenticated]:
        """Those of these tokens that have lost their access, each with why."""
        found, of_pilots = {}, {}
        for token in given:
            if token.startswith(PILOT_PREFIX):
                of_pilots[token_hash(token)] = token
                continue
            try:
                self.authenticate(token)
            except NotAuthenticated as error:
                found[token] = error
        for row in self._db.read(lambda tx: tx.rows_in(_CUT_OFF_PILOTS, list(of_pilots))):
            found[of_pilots[row.sha256]] = NotAuthenticated("the token has been revoked")
        return found

    def records(self) -> list[TokenRecord]:
        rows, pilot_counts = self._db.read(lambda tx: (tx.rows(_LISTED), dict(tx.rows(_PILOT_COUNTS))))
        return [
            {
                "TokenID": row.id,
                "Owner": row.owner,
                "Group": row.owner_group,
                "Role": row.role,
                "Sites": json.loads(row.sites),
                "From": row.parent_id,
                "Pilots": pilot_counts.get(row.id, 0),
                "Created": iso_time(row.created_at),
                "Expires": iso_time(row.expires_at) if row.expires_at else None,
                "Revoked": iso_time(row.revoked_at) if row.revoked_at else None,
            }
            for row in rows
        ]

    def remembered(self, token: str) -> Caller | None:
        """The caller, if that is known without blocking."""
        entry = self._cache.get(token_hash(token))
        return entry[0] if entry and time.monotonic() < entry[1] else None

    def prepare(self, token: str) -> "Future[None] | None":
        """What to wait for before `authenticate`, which never waits for an issuer itself."""
        return self.sign_on.prepare(token) if self.sign_on and _is_jwt(token) else None

    def authenticate(self, token: str) -> Caller:
        # What is read before the notification of a revocation must not be remembered after it.
        cache = self._cache
        if self.sign_on and _is_jwt(token):
            caller, seconds_left = self._authenticate_jwt(self.sign_on, token)
        else:
            caller, seconds_left = self._db.read(lambda tx: _authenticate(tx, token))
        cache.put(token_hash(token), (caller, time.monotonic() + min(seconds_left, _CACHE_SECONDS)))
        return caller

    def confirm(self, token: str, owner: str) -> None:
        """For a request that it has begun. An issuer's token may last for less time than an upload."""
        if self.sign_on and _is_jwt(token):
            self._db.read(lambda tx: access.require_active(tx, owner))
        else:
            self.authenticate(token)

    def _authenticate_jwt(self, sign_on: "SignOn", token: str) -> tuple[Caller, float]:
        caller, seconds_left, is_listed = sign_on.verify(token)

        def check(tx: Transaction) -> bool:
            if not is_listed and tx.row(_PRIVILEGED, name=caller.owner):
                raise NotAuthenticated(
                    f"{caller.owner} is the name of an operator or agent here: "
                    "if that is you, it must be listed in the issuer's `owners`"
                )
            access.require_active(tx, caller.owner)
            return bool(access.find_user(tx, caller.owner))

        if not self._db.read(check):
            # It only lets `users` list them, so a full disk doesn't keep them out.
            with contextlib.suppress(Unavailable):
                self._db.write(lambda tx: access.save_user(tx, caller.owner, owner_group=caller.group))
        return replace(caller, expires_at=time.time() + seconds_left), seconds_left

    def _hear(self, notification: Notification) -> None:
        if notification.tokens:
            self._cache = Cache(_CACHED_TOKENS)


def insert_token(
    tx: Transaction,
    token: str,
    owner: str,
    role: Role,
    group: str,
    sites: Sequence[str] = (),
    lifetime_seconds: float = 0,
) -> int:
    if (role is Role.AGENT) != bool(sites):
        raise BadInput("an agent's token needs at least one site, and no other token takes any")
    result = tx.execute(
        tokens.insert(),
        sha256=token_hash(token),
        role=role.value,
        owner=check_name("the owner", owner),
        owner_group=check_name("the group", group),
        sites=json.dumps([check_name("the site", site) for site in sites]),
        created_at=tx.now,
        expires_at=tx.now + lifetime_seconds if lifetime_seconds else None,
    )
    return int(result.lastrowid)


def _find(tx: Transaction, token_id: int) -> Any:
    if not (token := tx.row(access.TOKEN_BY_ID, token=token_id)) or token.current_id:
        raise NotFound(f"there is no token {token_id}")
    return token


def _changeable(tx: Transaction, token_id: int, verb: str) -> Any:
    token = _find(tx, token_id)
    if token.revoked_at:
        raise Conflict(f"token {token_id} has been revoked, so it can't be {verb}: make a new one")
    if token.parent_id:
        raise BadInput(f"token {token_id} came from token {token.parent_id}, and only that one can be {verb}")
    return token


def _authenticate(tx: Transaction, token: str) -> tuple[Caller, float]:
    """The caller, and for how many more seconds the token is valid."""
    is_pilot = token.startswith(PILOT_PREFIX)
    if not (row := tx.row(_PILOT if is_pilot else _TOKEN, hash=token_hash(token))):
        hint = ", and its settings name no issuer of JWTs" if _is_jwt(token) else ""
        if is_pilot and (restored_at := facts(tx).get(Fact.RESTORED_AT)):
            hint = (
                f": it was restored from a backup at {iso_time(float(restored_at))}, which ends every pilot"
            )
        raise NotAuthenticated(f"this server doesn't know the token{hint}")
    if is_pilot:
        # The agent's token may expire under a pilot: that must not cost a running job.
        if row.revoked_at or row.is_barred:
            raise NotAuthenticated("the token has been revoked")
        if row.state == PilotState.ENDED:
            raise NotAuthenticated(f"pilot {row.pilot_id} has ended{row.reason and f': {row.reason}'}")
        return Caller(Role.PILOT, row.owner, sites=(row.site,), pilot_id=row.pilot_id), math.inf
    access.require_valid(tx, row)
    caller = Caller(
        Role(row.role),
        row.owner,
        row.owner_group,
        tuple(json.loads(row.sites)),
        row.current_id or row.id,
        expires_at=row.expires_at,
        is_derived=bool(row.parent_id),
        is_former=bool(row.current_id),
        warning=_warning(row, tx.now),
    )
    return caller, row.expires_at - tx.now if row.expires_at else math.inf


def _warning(token: Any, now: float) -> str:
    if not token.expires_at:
        return ""
    end = iso_time(token.expires_at)
    if token.current_id:
        return f"the token has been rotated, and this secret ends at {end}: log in with the new one"
    if token.expires_at - now > min(_WARNING_SECONDS, (token.expires_at - token.created_at) * _WARNING_PART):
        return ""
    return f"the token expires at {end}: ask an operator for `token renew {token.parent_id or token.id}`"
