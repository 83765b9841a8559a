"""Quarantines nodes that fail jobs which succeed elsewhere, and tells the owners of the failed jobs."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import NotFound
from dirac_wms.core.identity import Caller
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables.policy_tables import quarantines, strikes
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.families import confirm_unsealed, sealed
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.rules import announce
from dirac_wms.services.matchmaker.node_failures import NodeFailures

log = logging.getLogger(__name__)

_CHUNK = 500
_STRIKE_SECONDS = 7 * 24 * 3600
_SUSPECTS_A_PASS = 20
_TALLY = sa.select(
    strikes.c.node,
    sa.func.count().label("number"),
    sa.func.min(strikes.c.time).label("first"),
    sa.func.min(strikes.c.refunded).label("refunded"),
).group_by(strikes.c.node)
_OF_NODE = (
    sa.select(strikes).where(strikes.c.node == sa.bindparam("at")).order_by(strikes.c.time).limit(_CHUNK)
)
_THIS_NODE = quarantines.c.node == sa.bindparam("at")


class NodeRecord(TypedDict):
    Node: str
    State: str
    Failures: int
    Since: str
    NextProbe: str | None
    Reason: str


class Quarantine:
    def __init__(self, db: JobDb, descriptions: Descriptions, settings: ServerSettings) -> None:
        self._db = db
        self._descriptions = descriptions
        self._settings = settings
        self._next_suspect = 0

    def records(self, caller: Caller) -> list[NodeRecord]:
        tally, held, now = self._db.read(_survey)
        records: list[NodeRecord] = []
        for node in sorted(tally.keys() | held.keys()):
            if caller.is_operator or node.partition("/")[0] in caller.sites:
                row = held.get(node)
                records.append(
                    {
                        "Node": node,
                        "State": ("quarantined" if now < row.probe_at else "probing") if row else "failing",
                        "Failures": tally[node].number if node in tally else 0,
                        "Since": iso_time(row.since if row else tally[node].first),
                        "NextProbe": iso_time(row.probe_at) if row else None,
                        "Reason": row.reason if row else "",
                    }
                )
        return records

    def release(self, caller: Caller, node: str) -> None:
        caller.require_site(node.partition("/")[0])
        if not self._release(node):
            raise NotFound(f"the node {node} is not quarantined; `nodes` lists them as SITE/HOST")

    def run_once(self) -> bool:
        """A background duty."""
        tally, held, now = self._db.read(_survey)
        enough, more = self._settings.quarantine_failures, False
        for node in held:
            if node not in tally or tally[node].number < enough or not enough:
                self._release(node)
            elif not tally[node].refunded:
                more = self._refund(node)
        if any(row.first < now - _STRIKE_SECONDS for row in tally.values()):
            self._db.write(
                lambda tx: tx.execute(strikes.delete().where(strikes.c.time < now - _STRIKE_SECONDS))
            )
        suspects = sorted(
            node for node, row in tally.items() if node not in held and 0 < enough <= row.number
        )
        if suspects:
            evidence = NodeFailures(self._db, self._descriptions, set(tally))
            self._next_suspect = (self._next_suspect + _SUSPECTS_A_PASS) % len(suspects)
            for node in (suspects[self._next_suspect :] + suspects[: self._next_suspect])[:_SUSPECTS_A_PASS]:
                more |= self._try(node, evidence)
        return more

    def _try(self, node: str, evidence: NodeFailures) -> bool:
        rows = self._db.read(lambda tx: tx.rows(_OF_NODE, at=node))
        unfit = [row for row in rows if row.outcome == Outcome.UNFIT]
        enough = self._settings.quarantine_failures
        proven = unfit if len(unfit) >= enough else evidence.against(node, rows)
        if len(proven) < enough:
            return False
        cause = Counter(row.message for row in proven).most_common(1)[0][0]
        what = (
            "could not start {} jobs in a row"
            if proven is unfit
            else "failed {} jobs in a row that work elsewhere"
        )
        reason = f"it {what.format(len(proven))} ({cause})"

        def confine(ledger: Ledger) -> bool:
            tx = ledger.tx
            announce(tx)
            if not tx.row(_OF_NODE, at=node) or tx.row(sa.select(quarantines).where(_THIS_NODE), at=node):
                return False
            tx.insert_row(
                quarantines,
                node=node,
                since=tx.now,
                probe_at=tx.now + self._settings.quarantine_seconds,
                probes=0,
                reason=reason,
            )
            return True

        if confined := self._db.change(confine):
            log.warning("the node %s is quarantined: %s", node, reason)
        return confined

    def _release(self, node: str) -> bool:
        def release(ledger: Ledger) -> bool:
            announce(ledger.tx)
            if not ledger.tx.execute(quarantines.delete().where(_THIS_NODE), at=node).rowcount:
                return False
            ledger.tx.execute(strikes.delete().where(strikes.c.node == node))
            ledger.notification.waiting = True
            return True

        return self._db.change(release)

    def _refund(self, node: str) -> bool:
        owed = _OF_NODE.where(strikes.c.refunded == sa.false())
        return self._db.change(lambda ledger: _make_good(ledger, ledger.tx.rows(owed, at=node), node))


def _survey(tx: Transaction) -> tuple[dict[str, Any], dict[str, Any], float]:
    return (
        {row.node: row for row in tx.rows(_TALLY)},
        {row.node: row for row in tx.rows(sa.select(quarantines))},
        tx.now,
    )


def _make_good(ledger: Ledger, rows: Sequence[Any], node: str) -> bool:
    """A job that goes on gets its retry back. A Failed one stays so: its owner may have sent it anew."""
    tx = ledger.tx
    locked = ledger.lock(row.job_id for row in rows)
    leaving = sealed(tx, (job.root_id for job in locked.values()))
    locked = {job.id: job for job in locked.values() if job.root_id not in leaving}
    remark = f". Its node {node} has since been quarantined: `reschedule` runs it again"
    for row in rows:
        mark = strikes.update().where(strikes.c.job_id == row.job_id, strikes.c.number == row.number)
        is_new = tx.execute(mark.where(strikes.c.refunded == sa.false()), refunded=True).rowcount
        if not (is_new and (job := locked.get(row.job_id))):
            continue
        if job.state is State.FAILED and job.attempts == row.number:
            ledger.note(job, job.minor_status + remark, Source.MATCH_MAKER)
        elif job.state not in FINAL:
            if row.outcome == Outcome.FAILED:
                job.failures = max(job.failures - 1, 0)
            else:
                job.losses = max(job.losses - 1, 0)
            ledger.save(job)
    confirm_unsealed(ledger, [job.root_id for job in locked.values()])
    return bool(rows)
