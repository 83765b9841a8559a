"""Lists the servers, for operators."""

from typing import Literal, TypedDict

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.server_tables import duty_holders, servers
from dirac_wms.services.records import iso_time


class ServerRecord(TypedDict):
    Place: str
    URL: str
    State: Literal["up", "silent", "stopped"]
    Started: str
    Services: list[str]
    Duties: list[str]


def server_records(tx: Transaction) -> list[ServerRecord]:
    holders = tx.rows(sa.select(duty_holders).order_by(duty_holders.c.duty))
    records: list[ServerRecord] = []
    for row in tx.rows(sa.select(servers).order_by(servers.c.started_at)):
        is_up = (row.expires_at or 0) > tx.now
        records.append(
            {
                "Place": row.place,
                "URL": row.url,
                "State": "up" if is_up else "silent" if row.expires_at else "stopped",
                "Started": iso_time(row.started_at),
                "Services": row.services.split(","),
                "Duties": [held.duty for held in holders if is_up and held.server_id == row.id],
            }
        )
    return records
