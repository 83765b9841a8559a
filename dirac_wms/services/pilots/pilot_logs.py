"""Pilots' logs. A pilot sends its own while it lives, and its agent sends what it finds afterwards."""

import re
import zlib
from typing import Any, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import NotFound
from dirac_wms.core.identity import Caller
from dirac_wms.core.secrets_in_files import TOKEN_PATTERN
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.db.tables.startup_tables import pilot_logs
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.resources import PilotState
from dirac_wms.wire.startup import LOG_CHARACTERS, both_ends

KEPT_SECONDS = 14 * 24 * 3600
_IN_A_PASS = 500

_LOG = (
    sa.select(pilots.c.site, pilots.c.state, pilot_logs.c.data, pilot_logs.c.saved_at)
    .outerjoin(pilot_logs, pilot_logs.c.pilot_id == pilots.c.id)
    .where(pilots.c.id == sa.bindparam("pilot"))
)
_REPLACE = pilot_logs.update().where(pilot_logs.c.pilot_id.in_(KEYS))
_OLD = (
    sa.select(pilot_logs.c.pilot_id)
    .outerjoin(pilots, pilots.c.id == pilot_logs.c.pilot_id)
    .where(pilot_logs.c.saved_at < sa.bindparam("before"))
    .where(sa.func.coalesce(pilots.c.state, "") != PilotState.RUNNING.value)
    .limit(_IN_A_PASS)
)


class LogRecord(TypedDict):
    PilotID: int
    Saved: str
    Text: str


class PilotLogs:
    def __init__(self, db: JobDb) -> None:
        self._db = db
        self.duties = [Duty("pilot log collector", self.collect, 3600)]

    def save(self, caller: Caller, pilot_id: int, text: str) -> None:
        # A script that prints the pilot's settings must not pass its token on to every reader.
        text = re.sub(TOKEN_PATTERN, "[token]", both_ends(text, LOG_CHARACTERS))
        data, last_line = zlib.compress(text.encode(errors="replace")), text.strip().rpartition("\n")[2]

        def write(tx: Transaction) -> None:
            row = _find(tx, caller, pilot_id)
            if row.data is None:
                tx.insert_row(pilot_logs, pilot_id=pilot_id, data=data, saved_at=tx.now)
                return
            # A batch system's copy may lag behind what the pilot has sent, or be only its beginning.
            if not (len(known := _text(row)) > len(text) and last_line in known):
                tx.change_in(_REPLACE, [pilot_id], data=data, saved_at=tx.now)

        self._db.write(write)

    def read(self, caller: Caller, pilot_id: int) -> LogRecord:
        row = self._db.read(lambda tx: _find(tx, caller, pilot_id))
        if row.data is None:
            days = KEPT_SECONDS // (24 * 3600)
            gone = f"it left none, or that is over {days} days old"
            why = gone if row.state == PilotState.ENDED else f"it is {row.state}, and has sent none yet"
            raise NotFound(f"there is no log of pilot {pilot_id}: {why}")
        return {"PilotID": pilot_id, "Saved": iso_time(row.saved_at), "Text": _text(row)}

    def collect(self) -> bool:
        old = [row[0] for row in self._db.read(lambda tx: tx.rows(_OLD, before=tx.now - KEPT_SECONDS))]
        if old:
            self._db.write(
                lambda tx: tx.change_in(pilot_logs.delete().where(pilot_logs.c.pilot_id.in_(KEYS)), old)
            )
        return len(old) == _IN_A_PASS


def _find(tx: Transaction, caller: Caller, pilot_id: int) -> Any:
    if not (row := tx.row(_LOG, pilot=pilot_id)):
        raise NotFound(f"there is no pilot {pilot_id}")
    caller.require_site(row.site)
    return row


def _text(row: Any) -> str:
    return zlib.decompress(row.data).decode()
