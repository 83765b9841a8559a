"""Who used what.

An attempt is in a report through the Job DB, or else through its fact in the Provenance DB. The Job DB's
counter `archived` says which: it reaches a fact's batch in the transaction that deletes the attempt.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.provenance.usage_tables import usage_facts, usage_sums
from dirac_wms.services.accounting.facts import attempt_facts, during, pilot_facts
from dirac_wms.services.accounting.periods import DAY, HOUR, Period, parse_period
from dirac_wms.services.accounting.recording import ARCHIVED, FOLDED, LENGTHS, Folder
from dirac_wms.services.accounting.report import Grouping, Report, make_report
from dirac_wms.services.accounting.tally import Tally
from dirac_wms.services.archive.reading import JobReader
from dirac_wms.services.duties import Duty
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.settings import ServerSettings

MOST_ROWS = 200_000
# By label, the values that a fact may have.
Filters = Mapping[str, Sequence[Any]]


class Accounting:
    def __init__(self, db: JobDb, archive: Database, settings: ServerSettings) -> None:
        self._db = db
        self._reader = JobReader(db, archive)
        self.duties = [Duty("accounting", Folder(db, archive).run_once, 5 * settings.poll_seconds)]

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
    ) -> Report:
        """Of a user's own jobs, an agent's sites, or everything for an operator."""
        grouping = Grouping(by)
        now, archived = self._db.read(lambda tx: (tx.now, tx.scalar(ARCHIVED)))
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
        # The sums come first, so they can hold no batch that the Job DB still has when it is read.
        used, folded = _tally(grouping), 0
        if archived:
            used, folded = self._reader.archived(lambda tx: _folded(tx, grouping, period, filters))

        def read_live(tx: Transaction) -> tuple[int, Tally, Tally | None]:
            archived, facts, held = tx.scalar(ARCHIVED), attempt_facts(now, during(period)), None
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


def _folded(tx: Transaction, grouping: Grouping, period: Period, filters: Filters) -> tuple[Tally, int]:
    """What the batches up to the returned one add to the period: whole days, whole hours, then its edges."""
    tally, folded = _tally(grouping), tx.scalar(FOLDED)
    hours = period.whole(HOUR)
    days = Period(hours.until, hours.until) if grouping.step == HOUR else hours.whole(DAY)
    for step, part in [(DAY, days), *((HOUR, part) for part in hours.around(days))]:
        tally.read(tx, usage_sums, part, [usage_sums.c.step == step, *_conditions(usage_sums, filters)])
    facts = usage_facts.c
    for edge in period.around(hours):
        for length in LENGTHS:
            # `+ 0` keeps the database off the index of batches.
            near = [facts.longest == length, facts.ended < edge.until + length, facts.batch + 0 <= folded]
            tally.read(tx, usage_facts, edge, near + _conditions(usage_facts, filters))
    return tally, folded
