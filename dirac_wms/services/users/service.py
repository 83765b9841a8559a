"""Adds, suspends and removes users, and moves them between groups."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict, NotFound
from dirac_wms.core.identity import Caller, Role, check_name
from dirac_wms.core.retry import Outcome
from dirac_wms.core.settings import unknown_name
from dirac_wms.core.states import FINAL, LEASED
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.tables import catalogue, jobs, queues, tokens, users
from dirac_wms.db.tables.data_tables import uploads as upload_table
from dirac_wms.db.tables.live_tables import credentials
from dirac_wms.services.auth import revocations
from dirac_wms.services.auth.delegation import wake_holders
from dirac_wms.services.auth.tokens import Tokens, insert_token, new_token
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.control.service import CHUNK, JobControl, Kill
from dirac_wms.services.data import uploads
from dirac_wms.services.jobdb import access
from dirac_wms.services.jobdb.access import UserState
from dirac_wms.services.jobdb.attempts import end_attempt
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.jobdb.selection import Selection

# A submission or a match that was under way may commit this long after its owner's access has ended.
_STRAGGLER_SECONDS = 600
_SYSTEM = Caller(Role.OPERATOR, "")
_WHO: sa.BindParameter[str] = sa.bindparam("who")

_UNDER_WAY = [uploads.Stage.OPEN.value, uploads.Stage.SILENT.value]
_IS_ROOT = jobs.c.parent_id == 0
_IS_UNFINISHED = jobs.c.state.not_in(sorted(state.value for state in FINAL))
_UNFINISHED = sa.select(jobs.c.id).where(_IS_ROOT, jobs.c.owner == _WHO, _IS_UNFINISHED).limit(CHUNK)
_BUSY_QUEUES = sa.select(queues.c.id).where(queues.c.occupied == sa.true(), queues.c.owner == _WHO)
_LEASED = (
    sa.select(jobs.c.id)
    .where(jobs.c.state.in_(sorted(state.value for state in LEASED)), jobs.c.queue_id.in_(_BUSY_QUEUES))
    .limit(CHUNK)
)
_UPLOADS = (
    sa.select(upload_table.c.id, upload_table.c.owner_group)
    .where(upload_table.c.owner == _WHO, upload_table.c.state.in_(_UNDER_WAY))
    .limit(CHUNK)
)
_UNSETTLED = sa.select(users.c.name).where(users.c.settled == sa.false())
_TOKENS = sa.select(tokens).where(tokens.c.current_id.is_(None), tokens.c.parent_id.is_(None))
_OWN_TOKENS = _TOKENS.where(tokens.c.owner == _WHO, tokens.c.revoked_at.is_(None))
_JOB_OWNERS = sa.select(jobs.c.owner).where(_IS_ROOT).distinct()
_JOB_COUNTS = sa.select(jobs.c.owner, sa.func.count()).where(_IS_ROOT, _IS_UNFINISHED).group_by(jobs.c.owner)
_FILE_COUNTS = sa.select(catalogue.c.owner, sa.func.count()).group_by(catalogue.c.owner)
_A_JOB = sa.select(jobs.c.id).where(_IS_ROOT, jobs.c.owner == _WHO).limit(1)
_A_FILE = sa.select(catalogue.c.id).where(catalogue.c.owner == _WHO).limit(1)
_A_TOKEN = sa.select(tokens.c.id).where(tokens.c.owner == _WHO).limit(1)
_A_CREDENTIAL = sa.select(credentials.c.kind).where(credentials.c.owner == _WHO).limit(1)


class UserRecord(TypedDict):
    Name: str
    State: UserState
    Since: str | None  # of a suspension or a removal
    Reason: str
    Groups: list[str]
    Roles: list[str]
    Tokens: int  # neither revoked nor expired
    Jobs: int  # submissions that have not ended
    Files: int  # in the catalogue


class Users:
    """A user is whoever has a token, a job or a file, or has signed on. Every change can be repeated."""

    def __init__(
        self, db: JobDb, archive: Database, tokens: Tokens, control: JobControl, settings: ServerSettings
    ) -> None:
        self._db = db
        self._archive = archive
        self._tokens = tokens
        self._control = control
        self._settings = settings
        self.duties = [Duty("user states", self.run_once, settings.poll_seconds, lambda n: n.tokens)]

    def records(self) -> list[UserRecord]:
        archived = {row.owner for row in self._archive.read(lambda tx: tx.rows(_JOB_OWNERS))}

        def read(tx: Transaction) -> list[UserRecord]:
            rows, valid = {row.name: row for row in tx.rows(sa.select(users))}, defaultdict(list)
            names = archived | {row.owner for row in tx.rows(_JOB_OWNERS)}
            names |= {row.owner for row in tx.rows(sa.select(credentials.c.owner))}
            for token in tx.rows(_TOKENS):
                names.add(token.owner)
                if not token.revoked_at and not (token.expires_at and token.expires_at <= tx.now):
                    valid[token.owner].append(token)
            job_counts, file_counts = dict(tx.rows(_JOB_COUNTS)), dict(tx.rows(_FILE_COUNTS))
            return [
                _record(name, rows.get(name), valid[name], job_counts.get(name, 0), file_counts.get(name, 0))
                for name in sorted({*names, *rows, *file_counts})
            ]

        return self._db.read(read)

    def require_known(self, name: str) -> None:
        if not self._is_known(name):
            raise NotFound(unknown_name("user", name, [user["Name"] for user in self.records()]))

    def add(self, name: str, role: Role, group: str, lifetime_seconds: float, returning: bool) -> str:
        """Returns their first token. A removed user's name is free once that user owns nothing."""
        token, before = new_token(), self._db.read(lambda tx: access.find_user(tx, name))
        if before and before.state == UserState.REMOVED:
            self._settle(name)
            if not returning and self._owns_something(name):
                raise Conflict(
                    f"{access.describe(before)}, and still owns jobs or files. Say --returning if this is "
                    "the same person. Else choose another name, or first use `dirac-wms users hand-over`"
                )
        elif self._is_known(name):
            raise Conflict(f"there is a user {name} already: `dirac-wms token create` makes another token")

        def add(ledger: Ledger) -> list[str]:
            ledger.exclude_others()
            user = access.find_user(ledger.tx, name)
            if (user and user.changed_at) != (before and before.changed_at):
                raise Conflict(f"the user {name} has just been added or changed")
            insert_token(ledger.tx, token, name, role, group, (), lifetime_seconds)
            access.save_user(ledger.tx, name, owner_group=group)
            return self._tokens.set_state(ledger, name, UserState.ACTIVE, "") if before else []

        self._tokens.change_access(add)
        return token

    def set_state(self, caller: Caller, name: str, state: UserState, reason: str = "") -> None:
        """Access changes at once, and their jobs before it returns. After a crash the duty goes on."""
        why = "" if state is UserState.ACTIVE else f"by {caller.owner}{reason and f': {reason}'}"

        def change(ledger: Ledger, user: Any) -> list[str]:
            if (user.state if user else UserState.ACTIVE) == state:
                return []
            _refuse_removed(user)
            had_an_operator = access.has_an_operator(ledger.tx)
            notes = self._tokens.set_state(ledger, name, state, why)
            if had_an_operator:
                access.require_an_operator(ledger.tx)
            return notes

        self._change(name, change)
        self._settle(name)

    def set_group(self, name: str, group: str) -> None:
        """For their tokens and sessions. Jobs and files keep the group that they have."""
        check_name("the group", group)

        def change(ledger: Ledger, user: Any) -> list[str]:
            _refuse_removed(user)
            if not ledger.tx.row(_OWN_TOKENS, who=name):
                raise BadInput(
                    f"{name} has no token of this server. With sign-on, the issuer gives the group: "
                    "change it there, or in the setting `issuers`"
                )
            access.set_group(ledger.tx, name, group, ledger.tx.now)
            _cancel_uploads(ledger, name, keep=group)
            return [revocations.of_group(name, group)]

        self._change(name, change)

    def group_of(self, name: str) -> str:
        """Of an active user, if it is known."""
        self.require_known(name)
        if (user := self._db.read(lambda tx: access.find_user(tx, name))) and user.state != UserState.ACTIVE:
            raise Conflict(access.describe(user))
        return self.last_group(name)

    def last_group(self, name: str) -> str:
        """Of anybody, or empty."""

        def read(tx: Transaction) -> str:
            newest = tx.row(_OWN_TOKENS.order_by(tokens.c.id.desc()), who=name) or access.find_user(tx, name)
            return str(newest.owner_group) if newest else ""

        return self._db.read(read)

    def run_once(self) -> bool:
        """A background duty."""
        return any([self._step(row.name) for row in self._db.read(lambda tx: tx.rows(_UNSETTLED))])  # noqa: C419

    def _change(self, name: str, change: Callable[[Ledger, Any], list[str]]) -> None:
        def locked(ledger: Ledger) -> list[str]:
            ledger.exclude_others()
            return change(ledger, access.find_user(ledger.tx, name))

        self.require_known(name)
        self._tokens.change_access(locked)

    def _settle(self, name: str) -> None:
        while self._step(name):
            pass

    def _step(self, name: str) -> bool:
        """Brings some of a user's jobs in line with their state, and says whether there may be more."""

        def read(tx: Transaction) -> tuple[Any, list[int], bool, float]:
            if not (user := access.find_user(tx, name)) or user.state == UserState.ACTIVE:
                return None, [], False, tx.now
            is_removed = user.state == UserState.REMOVED
            ids = [row.id for row in tx.rows(_UNFINISHED if is_removed else _LEASED, who=name)]
            return user, ids, is_removed and bool(tx.row(_UPLOADS, who=name)), tx.now

        user, ids, has_uploads, now = self._db.read(read)
        if has_uploads:
            self._db.change(lambda ledger: _cancel_uploads(ledger, name))
        if ids and user.state == UserState.REMOVED:
            kill = Kill(_SYSTEM)
            kill.reason = f"Killed, because {access.describe(user)}"
            return bool(self._control.run(kill, Selection(_SYSTEM, tuple(sorted(ids)), (), ""))["changed"])
        if ids:
            self._db.change(lambda ledger: self._evict(ledger, user, ids))
        elif user and not has_uploads and now > user.changed_at + _STRAGGLER_SECONDS:
            same = users.update().where(users.c.name == name, users.c.changed_at == user.changed_at)
            self._db.write(lambda tx: tx.execute(same, settled=True))
        return bool(ids) or has_uploads

    def _evict(self, ledger: Ledger, user: Any, ids: list[int]) -> None:
        """A payload that ran on would go on reading and writing as its owner."""
        message, locked = f"Evicted, because {access.describe(user)}", ledger.lock(ids)
        if access.find_user(ledger.tx, user.name).state == UserState.SUSPENDED:
            wake_holders(ledger, user.name)
            for job in locked.values():
                if job.state in LEASED:
                    end_attempt(ledger, job, Outcome.EVICTED, message, Source.OPERATOR, self._settings)

    def _is_known(self, name: str) -> bool:
        def read(tx: Transaction) -> bool:
            return bool(
                access.find_user(tx, name) or tx.row(_A_TOKEN, who=name) or tx.row(_A_CREDENTIAL, who=name)
            )

        return self._db.read(read) or self._owns_something(name)

    def _owns_something(self, name: str) -> bool:
        is_live = self._db.read(lambda tx: tx.row(_A_JOB, who=name) or tx.row(_A_FILE, who=name))
        return bool(is_live or self._archive.read(lambda tx: tx.row(_A_JOB, who=name)))


def _refuse_removed(user: Any) -> None:
    if user and user.state == UserState.REMOVED:
        raise Conflict(f"{access.describe(user)}: `dirac-wms users add --returning` lets them in again")


def _cancel_uploads(ledger: Ledger, name: str, keep: str = "") -> None:
    for row in ledger.tx.rows(_UPLOADS, who=name):
        if row.owner_group != keep:
            uploads.cancel(ledger, Caller(Role.USER, name, row.owner_group), row.id)


def _record(name: str, user: Any, valid: list[Any], job_count: int, file_count: int) -> UserRecord:
    state = UserState(user.state) if user else UserState.ACTIVE
    groups = {token.owner_group for token in valid} or {user.owner_group if user else ""}
    return {
        "Name": name,
        "State": state,
        "Since": None if state is UserState.ACTIVE else iso_time(user.changed_at),
        "Reason": user.reason if user else "",
        "Groups": sorted(groups - {""}),
        "Roles": sorted({token.role for token in valid}),
        "Tokens": len(valid),
        "Jobs": job_count,
        "Files": file_count,
    }
