"""The commands for a running payload, such as to suspend it. The column `attempts.orders` stores them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import sqlalchemy as sa

from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import attempts
from dirac_wms.services.jobdb.ledger import UPDATE_OPEN_ATTEMPT, Ledger
from dirac_wms.wire.live import Window

_OPEN = sa.select(*attempts.c["job_id", "number", "holder_id", "orders"]).where(
    attempts.c.job_id.in_(KEYS), attempts.c.closed_at.is_(None)
)


class Wanted(msgspec.Struct, omit_defaults=True):
    suspended: bool = False
    windows: list[Window] = []
    vacate: str = ""


_DECODER = msgspec.json.Decoder(Wanted)


def wanted(orders: str | None) -> Wanted:
    return _DECODER.decode(orders) if orders else Wanted()


def edit_orders(
    ledger: Ledger, job_ids: Sequence[int], edit: Callable[[Wanted], None], number: int = 0
) -> None:
    """Changes the commands for these locked jobs' open attempts, or for one, and tells their pilots."""
    alike: dict[tuple[int, str | None], list[int]] = defaultdict(list)
    for row in ledger.tx.rows_in(_OPEN, job_ids):
        edit(orders := wanted(row.orders))
        text = None if orders == Wanted() else msgspec.json.encode(orders).decode()
        if text != row.orders and number in (0, row.number):
            alike[row.number, text].append(row.job_id)
            ledger.notification.pilots.add(row.holder_id)
    for (attempt, text), ids in alike.items():
        ledger.tx.change_in(UPDATE_OPEN_ATTEMPT, ids, attempt=attempt, orders=text)
