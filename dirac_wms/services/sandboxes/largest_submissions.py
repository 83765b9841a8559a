"""Which submissions take most of an owner's quota."""

from collections import Counter
from typing import TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import NotPermitted
from dirac_wms.core.identity import Caller
from dirac_wms.db.counters import counter
from dirac_wms.db.provenance.tables import kept_output
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables.archive_tables import holds
from dirac_wms.services.jobdb.reader import Found, JobReader
from dirac_wms.services.jobdb.selection import Selection

_SHOWN = 50
_OWNER: sa.BindParameter[str] = sa.bindparam("whose")
_ROOT = sa.func.coalesce(sa.func.nullif(jobs.c.parent_id, sa.literal_column("0")), holds.c.job_id)
# The Provenance DB counts the output of the jobs that have left.
_HELD = (
    sa.select(_ROOT, sa.func.sum(holds.c.size))
    .select_from(holds.outerjoin(jobs, jobs.c.id == holds.c.job_id))
    .where(holds.c.owner == _OWNER, holds.c.job_id > 0, holds.c.is_input | jobs.c.id.is_not(None))
    .group_by(_ROOT)
    .order_by(sa.func.sum(holds.c.size).desc())
    .limit(_SHOWN)
)
_ARCHIVED = (
    sa.select(kept_output.c.job_id, kept_output.c.size)
    .where(kept_output.c.owner == _OWNER)
    .order_by(kept_output.c.size.desc())
    .limit(_SHOWN)
)


class Holding(TypedDict):
    JobID: int
    JobName: str
    Status: str
    Bytes: int


def largest(reader: JobReader, caller: Caller, owner: str = "") -> list[Holding]:
    """A file that several of them hold counts for each."""
    if owner not in ("", caller.owner) and not caller.is_operator:
        raise NotPermitted("only an operator can see another user's quota")
    owner, sizes = owner or caller.owner, Counter[int]()
    held, any_archived = reader.live(lambda tx: (tx.rows(_HELD, whose=owner), counter(tx, "archived")))
    archived = reader.archived(lambda tx: tx.rows(_ARCHIVED, whose=owner)) if any_archived else []
    for job_id, size in (*held, *archived):
        sizes[job_id] += int(size)
    ids = [job_id for job_id, _ in sizes.most_common(_SHOWN)]
    page: list[Found[None]] = (
        reader.page(Selection(caller, tuple(sorted(ids)), (), ""), 0, _SHOWN) if ids else []
    )
    return [
        Holding(JobID=job.id, JobName=job.name, Status=job.state.value, Bytes=sizes[job.id])
        for job in sorted((found.job for found in page), key=lambda job: -sizes[job.id])
    ]
