"""Which catalogue files each attempt read and made. It stays true whatever happens to them afterwards."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import sqlalchemy as sa

from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import lineage
from dirac_wms.services.data.replicas import DataFile

Direction = Literal["read", "made"]
# In place of a direction, with no attempt and no checksum.
WITHDRAWN = "withdrawn"

_OF_JOBS = (
    sa.select(lineage)
    .where(lineage.c.job_id.in_(KEYS), lineage.c.direction == sa.bindparam("way"))
    .order_by(lineage.c.name)
)
_NTH = (
    sa.select(lineage.c.job_id)
    .where(lineage.c.job_id.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(lineage.c.job_id)
    .limit(1)
    .offset(sa.bindparam("skipped"))
)
_FORGET = lineage.delete().where(
    lineage.c.job_id == sa.bindparam("job"),
    lineage.c.number == sa.bindparam("attempt"),
    lineage.c.direction == sa.bindparam("way"),
    lineage.c.name.in_(KEYS),
)


class Use(NamedTuple):
    name: str
    sha256: str


def record(
    tx: Transaction, job_id: int, number: int, direction: Direction, files: Sequence[DataFile]
) -> None:
    tx.change_in(_FORGET, [file.name for file in files], job=job_id, attempt=number, way=direction)
    rows = [{"name": file.name, "sha256": file.sha256} for file in files]
    tx.insert(lineage, rows, job_id=job_id, number=number, direction=direction)


def record_withdrawn(tx: Transaction, job_id: int, names: Sequence[str]) -> None:
    """So that a redo finds the job if such a file comes back, even one that no attempt has read."""
    tx.change_in(_FORGET, names, job=job_id, attempt=0, way=WITHDRAWN)
    tx.insert(
        lineage, [{"name": name} for name in names], job_id=job_id, number=0, direction=WITHDRAWN, sha256=""
    )


def with_few_uses(tx: Transaction, job_ids: range, most: int) -> range:
    """As many of the first jobs as have at most so many uses together, but at least one."""
    beyond = job_ids and tx.scalar(_NTH, first=job_ids[0], last=job_ids[-1], skipped=most)
    return job_ids[: max(beyond - job_ids[0], 1)] if beyond else job_ids


def uses(tx: Transaction, job_ids: Sequence[int], direction: Direction) -> dict[tuple[int, int], list[Use]]:
    """By job and attempt."""
    found = defaultdict(list)
    for row in tx.rows_in(_OF_JOBS, job_ids, way=direction):
        found[row.job_id, row.number].append(Use(row.name, row.sha256))
    return found
