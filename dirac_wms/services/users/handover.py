"""Gives one user's catalogue files and results to another.

Jobs are archived first and change hands there, where nothing else changes them and their use of resources has
been booked to whoever ran them. Each step can be repeated, so a second call finishes one that was cut short.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import MB, PAGE_ROWS
from dirac_wms.core.records import Refusal
from dirac_wms.db import tables as t
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Database, Transaction, chunks
from dirac_wms.db.tables.archive_tables import fetches
from dirac_wms.db.tables.data_tables import producers
from dirac_wms.services.archive.job_monitor import JobMonitor
from dirac_wms.services.auth.tokens import Tokens
from dirac_wms.services.control.service import CHUNK
from dirac_wms.services.jobdb.families import Family, load_families, sealed
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.sandboxes.kept_output import copy_usage, count_output
from dirac_wms.services.sandboxes.sandbox_refs import add_holds, holds_of, release_holds
from dirac_wms.services.sandboxes.sandboxes import Sandboxes
from dirac_wms.services.users.service import Users

_WHO: sa.BindParameter[str] = sa.bindparam("who")
_AFTER: sa.BindParameter[int] = sa.bindparam("after")
_FILES = sa.select(t.catalogue.c.id).where(t.catalogue.c.owner == _WHO, t.catalogue.c.id > _AFTER)
_ROOTS = sa.select(t.jobs.c.id).where(t.jobs.c.parent_id == 0, t.jobs.c.owner == _WHO, t.jobs.c.id > _AFTER)
_GIVE_FILES = t.catalogue.update().where(t.catalogue.c.id.in_(KEYS), t.catalogue.c.owner == _WHO)
_GIVE_JOBS = t.jobs.update().where(t.jobs.c.id.in_(KEYS), t.jobs.c.owner == _WHO)
_GIVE_NAMES = producers.update().where(producers.c.job_id.in_(KEYS))
_OWN_SANDBOXES = sa.select(t.sandboxes).where(t.sandboxes.c.owner == _WHO, t.sandboxes.c.sha256.in_(KEYS))


class Handed(TypedDict):
    files: int
    jobs: int  # submissions
    left: list[Refusal]


class Handover:
    def __init__(
        self,
        db: JobDb,
        archive: Database,
        users: Users,
        tokens: Tokens,
        monitor: JobMonitor,
        sandboxes: Sandboxes,
    ) -> None:
        self._db = db
        self._archive = archive
        self._users = users
        self._tokens = tokens
        self._monitor = monitor
        self._sandboxes = sandboxes

    def run(self, operator: Caller, giver: str, heir: str) -> Handed:
        if giver == heir:
            raise BadInput(f"the files of {giver} must go to another user")
        self._users.require_known(giver)
        group = self._users.group_of(heir)
        self._require_room(operator, giver, heir)
        # At its end too, for a backup that was taken meanwhile.
        self._tokens.note_command("hand-over", giver=giver, heir=heir)
        handed = self._give(operator, giver, heir, group)
        self._tokens.note_command("hand-over", giver=giver, heir=heir)
        return handed

    def repeat(self, giver: str, heir: str) -> Handed:
        """For a restored database that has missed it. The heir may be unknown there, or have left since."""
        # A removal that came first has ended the giver's jobs, and an older release's must be listed.
        while self._users.run_once() or self._monitor.run_once():
            pass
        return self._give(Caller(Role.OPERATOR, ""), giver, heir, self._users.last_group(heir))

    def _give(self, operator: Caller, giver: str, heir: str, group: str) -> Handed:
        handed: Handed = {"files": 0, "jobs": 0, "left": []}
        for ids in _pages(self._db, _ROOTS, giver):
            handed["left"] += self._send_off(operator, ids)[: PAGE_ROWS - len(handed["left"])]
        for ids in _pages(self._archive, _ROOTS, giver):
            # One that is still on its way there would be copied again, with its old owner.
            live = {row.id for row in self._db.read(lambda tx: tx.rows_in(SELECT_JOBS, ids))}  # noqa: B023
            handed["jobs"] += self._give_jobs([n for n in ids if n not in live], giver, heir, group)
        copy_usage(self._db, self._archive)
        for ids in _pages(self._db, _FILES, giver):
            handed["files"] += self._db.write(partial(_give_files, file_ids=ids, giver=giver, heir=heir))
        return handed

    def _require_room(self, operator: Caller, giver: str, heir: str) -> None:
        (given,), (own,) = (self._sandboxes.quotas(operator, name) for name in (giver, heir))
        if given["Bytes"] and own["QuotaBytes"] and own["Bytes"] + given["Bytes"] > own["QuotaBytes"]:
            raise TooLarge(
                f"the sandboxes of {giver} take {given['Bytes'] / MB:.1f} MB, and {heir} has used "
                f"{own['Bytes'] / MB:.1f} MB of {own['QuotaBytes'] // MB} MB: raise `sandbox_quotas_mb`, "
                "or free some with `dirac-wms delete --sandboxes IDS`"
            )

    def _send_off(self, operator: Caller, root_ids: list[int]) -> list[Refusal]:
        """Returns those that can't be archived yet."""
        outcome = self._monitor.delete(Selection(operator, tuple(root_ids), (), ""))
        while self._db.read(lambda tx: sealed(tx, root_ids)):
            self._monitor.run_once()
            self._monitor.unarchiver.run_once()
        reasons = {each["JobID"]: each["Reason"] for each in (*outcome["refused"], *outcome["postponed"])}
        return [
            {"JobID": row.id, "Reason": reasons.get(row.id, "it is yet to be archived")}
            for row in self._db.read(lambda tx: tx.rows_in(SELECT_JOBS, root_ids))
        ]

    def _give_jobs(self, root_ids: list[int], giver: str, heir: str, group: str) -> int:
        """The owner in the archive changes last, since that says what is left to do."""
        values = {"owner": heir, "owner_group": group} if group else {"owner": heir}

        def give_records(tx: Transaction) -> None:
            tx.change_in(_GIVE_NAMES, root_ids, owner=heir)
            tx.change_in(t.requests.delete().where(t.requests.c.job_id.in_(KEYS)), root_ids)

        def give(archive: Transaction, ids: Sequence[int]) -> None:
            counter(archive, "recorded", lock=True)
            # A family's output is counted under one owner, so it changes hands in one transaction.
            for some in chunks(ids):
                count_output(archive, some, -1)
            archive.change_in(_GIVE_JOBS, ids, who=giver, **values)
            for some in chunks(ids):
                count_output(archive, some, 1)

        self._db.write(give_records)
        for ids in _batches(self._archive.read(lambda tx: load_families(tx, root_ids))):
            for some in chunks(ids, CHUNK):
                self._db.change(partial(_give_sandboxes, job_ids=some, giver=giver, heir=heir))
            self._archive.write(partial(give, ids=ids))
        return len(root_ids)


def _pages(database: JobDb | Database, query: sa.Select[int], owner: str) -> Iterator[list[int]]:
    page, ids = query.order_by(*query.selected_columns).limit(CHUNK), [0]
    while ids := [row.id for row in database.read(lambda tx: tx.rows(page, who=owner, after=ids[-1]))]:
        yield ids


def _batches(families: Sequence[Family]) -> Iterator[list[int]]:
    """The members of whole families."""
    ids: list[int] = []
    for family in families:
        ids += family.members(0, family.size)
        if len(ids) >= CHUNK or family is families[-1]:
            yield ids
            ids = []


def _give_files(tx: Transaction, file_ids: Sequence[int], giver: str, heir: str) -> int:
    return tx.change_in(_GIVE_FILES, file_ids, who=giver, owner=heir)


def _give_sandboxes(ledger: Ledger, job_ids: Sequence[int], giver: str, heir: str) -> None:
    ledger.exclude_others()
    tx = ledger.tx
    old = [
        hold for is_input in (True, False) for hold in holds_of(tx, job_ids, is_input) if hold.owner == giver
    ]
    inputs = sorted({hold.sha256 for hold in old if hold.is_input})
    has = {row.sha256 for row in tx.rows_in(_OWN_SANDBOXES, inputs, who=heir)}
    lacks = [row for row in tx.rows_in(_OWN_SANDBOXES, inputs, who=giver) if row.sha256 not in has]
    tx.insert(t.sandboxes, [{**row._mapping, "owner": heir} for row in lacks])
    add_holds(ledger, [hold._replace(owner=heir) for hold in old])
    release_holds(ledger, old)
    # Output is kept until its owner has fetched it, and this one hasn't.
    tx.change_in(fetches.delete().where(fetches.c.job_id.in_(KEYS)), job_ids)
