"""The metadata of a job's last attempt. It lies beside the job's description, and is archived with that."""

from collections.abc import Sequence
from enum import IntEnum

import msgspec
import sqlalchemy as sa

from dirac_wms.core.metadata import Metadata
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import descriptions, jobs


class Side(IntEnum):
    """Sections of the table. Those from 0 up are the description's."""

    INPUT = -1  # what its input files agreed on
    OUTPUT = -2  # what its output files get


_THIS = (descriptions.c.job_id == sa.bindparam("job"), descriptions.c.section == sa.bindparam("side"))
SELECT = sa.select(descriptions.c.data).where(*_THIS)
_OF_SUCCEEDED = (
    sa.select(jobs.c.id, jobs.c.state, descriptions.c.data)
    .join_from(jobs, descriptions, descriptions.c.job_id == jobs.c.id)
    .where(jobs.c.id.in_(KEYS), descriptions.c.section == Side.INPUT.value)
    .order_by(jobs.c.id)
)


def decode(data: bytes | None) -> Metadata:
    return msgspec.json.decode(data, type=Metadata) if data else {}


def save(tx: Transaction, job_id: int, side: Side, metadata: Metadata) -> None:
    """The job must be locked."""
    drop(tx, job_id, side)
    tx.insert_row(descriptions, job_id=job_id, section=side.value, part=0, data=msgspec.json.encode(metadata))


def drop(tx: Transaction, job_id: int, side: Side = Side.INPUT) -> None:
    tx.execute(descriptions.delete().where(*_THIS), job=job_id, side=side.value)


def load(tx: Transaction, job_id: int, side: Side) -> Metadata:
    return decode(tx.scalar(SELECT, job=job_id, side=side.value))


def inputs_of_succeeded(tx: Transaction, job_ids: Sequence[int]) -> dict[int, Metadata]:
    """A job that read no file is left out."""
    rows = tx.rows_in(_OF_SUCCEEDED, list(job_ids))
    return {row.id: decode(row.data) for row in rows if row.state == State.OUTPUTREADY}
