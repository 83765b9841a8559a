"""Tells a client on which shared file systems its job could work."""

from typing import TypedDict

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.identity import Caller
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import ces
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.queues import QueueKey
from dirac_wms.services.matching import trust
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.node_forecast import expected
from dirac_wms.services.optimizer.queue_assignment import QueueAssigner
from dirac_wms.services.why.submit_warnings import PASSING
from dirac_wms.wire.shared import roots_of

_RECENT_SECONDS = 3600
_PATIENCE_SECONDS = 10
_CES = sa.select(ces.c.site, ces.c.shape, ces.c.seen_at).order_by(ces.c.site, ces.c.name)


class FileSystemRecord(TypedDict):
    Name: str
    CEName: str
    Paths: list[str]
    Hosts: list[str]


def file_systems(
    db: JobDb, match: Filter, queue_assigner: QueueAssigner, caller: Caller, text: str
) -> list[FileSystemRecord]:
    """With a JDL, only those of CEs that could run it. A CE that is long silent counts only if all are."""
    queue = None
    if text:
        needs = queue_assigner.needs_of_file(jdl.parse(text, dialect="dirac"))
        queue = queue_assigner.trial_queue(QueueKey(caller.owner, caller.group, needs))

    def read(tx: Transaction) -> list[FileSystemRecord]:
        match.refresh(tx)
        known = tx.rows(_CES)
        found: list[FileSystemRecord] = []
        for row in [row for row in known if row.seen_at > tx.now - _RECENT_SECONDS] or known:
            ce = expected(tx, row.site, row.shape)
            refusals = match.explain(queue, ce, ce.total) if queue and ce.shape.file_systems else []
            if not ce.shape.is_doctors and all(each.kind in PASSING or each.uncertain for each in refusals):
                found += (
                    {
                        "Name": each["name"],
                        "CEName": ce.ce_name,
                        "Paths": roots_of(each["paths"], caller.owner),
                        "Hosts": each["hosts"],
                    }
                    for each in ce.shape.file_systems
                    if trust.may_work_on(each, caller.owner, ce, match.rules.policy(ce, caller.group))
                )
        return found

    return match.evaluator.settled(lambda: db.read(read), _PATIENCE_SECONDS)
