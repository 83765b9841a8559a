"""Accounting: reports of who used which resources.

An attempt is in a report through the Job DB, or else through its fact in the Provenance DB. The Job DB's
counter `archived` says which: it reaches a fact's batch in the transaction that deletes the attempt.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.counters import counter
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.provenance.usage_tables import usage_facts, usage_sums
from dirac_wms.db.tables.summary_tables import live_sums
from dirac_wms.services.accounting import snapshots
from dirac_wms.services.accounting.facts import attempt_facts, during, pilot_facts
from dirac_wms.services.accounting.periods import DAY, HOUR, Period, parse_period
from dirac_wms.services.accounting.recording import LENGTHS, Folder
from dirac_wms.services.accounting.report import Grouping, Report, make_report
from dirac_wms.services.accounting.tally import Tally
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.records import iso_time

MOST_ROWS = 200_000
# By label, the values that a fact may have.
Filters = Mapping[str, Sequence[Any]]


class Accounting:
    def __init__(self, db: JobDb, archive: Database, settings: ServerSettings) -> None:
        self._db = db
        self._reader = JobReader(db, archive)
        self.duties = [Duty("accounting", Folder(db, archive).run_once, 5 * settings.poll_seconds)]
        self.snapshot_taker = snapshots.SnapshotTaker(db)
        self.duties.append(
            Duty("usage snapshots", self.snapshot_taker.run_once, snapshots.SHORTEST_REST_SECONDS)
        )

    def report(
        self,
        caller: Caller,
        by: Sequence[str] = (),
        since: str = "",
        until: str = "",
        owner: str = "",
        group: str = "",
        site: str = "",
        job_type: str = "",
        parent: int = 0,
        quick: bool = False,
    ) -> Report:
        """Of a user's own jobs, an agent's sites, or everything for an operator.

        Where live attempts are many, a `quick` one covers whole hours, and ends when they were last summed.
        """
        grouping = Grouping(by)
        now, archived = self._db.read(lambda tx: (tx.now, counter(tx, "archived")))
        period = parse_period(since, until, now)
        asked = {
            "owner": owner,
            "owner_group": group,
            "site": site,
            "job_type": job_type,
            "parent_id": parent,
        }
        filters = _permitted(caller, grouping, {name: [value] for name, value in asked.items() if value})
        if parent:
            self._check_parent(caller, parent)
        if quick and (report := self._from_snapshot(grouping, period, filters)):
            return report
        # The sums come first, so they can hold no batch that the Job DB still has when it is read.
        used, folded = _tally(grouping), 0
        if archived:
            used, folded = self._reader.archived(lambda tx: _folded(tx, grouping, period, filters))

        def read_live(tx: Transaction) -> tuple[int, Tally, Tally | None]:
            archived, facts, held = counter(tx, "archived"), attempt_facts(now, during(period)), None
            live = _tally(grouping).read(tx, facts, period, _conditions(facts, filters))
            if filters.keys() <= {"site"}:
                pilots = pilot_facts(now)
                held = _tally(grouping if grouping.suits_pilots else Grouping(()))
                held.read(tx, pilots, period, _conditions(pilots, filters))
            return archived, live, held

        archived, live, held = self._reader.live(read_live)
        if folded > archived:  # the Job DB has gone back to a backup
            used, folded = _tally(grouping), 0
        used.absorb(live)
        if folded < archived:
            recent = [usage_facts.c.batch.between(folded + 1, archived), *_conditions(usage_facts, filters)]
            used.absorb(
                self._reader.archived(lambda tx: _tally(grouping).read(tx, usage_facts, period, recent))
            )
        return make_report(period, grouping, used, held)

    def _from_snapshot(self, grouping: Grouping, asked: Period, filters: Filters) -> Report | None:
        def read_live(tx: Transaction) -> tuple[Any, Period, Tally, Tally | None] | None:
            snapshot = snapshots.current(tx)
            if not snapshot or asked.since >= snapshot.made / 1000:
                return None
            # Nothing lies beyond the snapshot, and a whole day is less to read than its hours.
            step = DAY if asked.until > snapshot.made / 1000 else HOUR
            period = Period(asked.since // HOUR * HOUR, math.ceil(asked.until / step) * step)

            def add_up(by: Grouping, kind: snapshots.SnapshotKind) -> Tally:
                these = [live_sums.c.made == snapshot.made, live_sums.c.kind == kind.value]
                return _sums(tx, live_sums, by, period, these + _conditions(live_sums, filters))

            used = add_up(grouping, snapshots.kind_for([*grouping.labels, *filters]))
            if not filters.keys() <= {"site"}:
                return snapshot, period, used, None
            held = add_up(grouping if grouping.suits_pilots else Grouping(()), snapshots.SnapshotKind.PILOTS)
            return snapshot, period, used, held

        def read_archived(tx: Transaction) -> int:
            """The batches that had left the Job DB when the snapshot was taken, and no others."""
            sums, folded = _folded(tx, grouping, period, filters)
            used.absorb(sums)
            low, high = sorted((folded, snapshot.archived))
            between = [usage_facts.c.batch.between(low + 1, high), *_conditions(usage_facts, filters)]
            difference = _tally(grouping).read(tx, usage_facts, period, between)
            (used.absorb if folded < snapshot.archived else used.deduct)(difference)
            return folded

        if not (found := self._reader.live(read_live)):
            return None
        snapshot, period, used, held = found
        folded = self._reader.archived(read_archived) if snapshot.archived else 0
        if folded and folded > self._db.read(lambda tx: counter(tx, "archived")):
            return None  # the Job DB has gone back to a backup
        report = make_report(
            Period(period.since, min(period.until, snapshot.made / 1000)), grouping, used, held
        )
        report["Summed"] = iso_time(snapshot.made / 1000)
        return report

    def _check_parent(self, caller: Caller, parent: int) -> None:
        if not self._reader.job(caller, parent, lambda tx, job: job.is_parent):
            raise BadInput(f"job {parent} has no subjobs: `parameters` shows what one job used")


def _permitted(caller: Caller, grouping: Grouping, filters: dict[str, list[Any]]) -> Filters:
    if caller.is_operator:
        return filters
    if caller.role is Role.AGENT:
        if "cause" in grouping.names:
            raise NotPermitted("causes can name users' files, so an agent's token can only group by outcome")
        for site in filters.get("site", ()):
            caller.require_site(site)
        return {"site": caller.sites, **filters}
    if filters.get("owner", [caller.owner]) != [caller.owner]:
        raise NotPermitted("only an operator can see what another user has used")
    return {**filters, "owner": [caller.owner]}


def _tally(grouping: Grouping) -> Tally:
    return Tally(grouping.labels, grouping.step, MOST_ROWS)


def _conditions(facts: sa.FromClause, filters: Filters) -> list[Any]:
    return [
        # As for a limit, case doesn't count in a job type. MySQL keeps names as bytes, which have none.
        sa.func.lower(sa.cast(facts.c[name], sa.Text)) == sa.func.lower(values[0])
        if name == "job_type"
        else facts.c[name].in_(values)
        for name, values in filters.items()
    ]


def _sums(tx: Transaction, sums: sa.Table, grouping: Grouping, hours: Period, conditions: list[Any]) -> Tally:
    tally = _tally(grouping)
    days = Period(hours.until, hours.until) if grouping.step == HOUR else hours.whole(DAY)
    for step, part in [(DAY, days), *((HOUR, part) for part in hours.around(days))]:
        tally.read(tx, sums, part, [sums.c.step == step, *conditions])
    return tally


def _folded(tx: Transaction, grouping: Grouping, period: Period, filters: Filters) -> tuple[Tally, int]:
    """What the batches up to the returned one add to the period: whole days, whole hours, then its edges."""
    folded, hours = counter(tx, "folded"), period.whole(HOUR)
    tally = _sums(tx, usage_sums, grouping, hours, _conditions(usage_sums, filters))
    facts = usage_facts.c
    for edge in period.around(hours):
        for length in LENGTHS:
            # `+ 0` keeps the database off the index of batches.
            near = [facts.longest == length, facts.ended < edge.until + length, facts.batch + 0 <= folded]
            tally.read(tx, usage_facts, edge, near + _conditions(usage_facts, filters))
    return tally, folded
