"""Writes each change of a job to the server's log, when that is JSON."""

import logging
import threading
from typing import Any

import sqlalchemy as sa

from dirac_wms.db.counters import counter
from dirac_wms.db.tables import history
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.ledger import JobDb

# The manual shows this name.
log = logging.getLogger("dirac_wms.services.job_log")

_BATCH = 500
_NEWER = sa.select(history).where(history.c.id > sa.bindparam("after")).order_by(history.c.id).limit(_BATCH)


class JobLog:
    """Follows the history, whose ids are in the order of commits, so no transaction waits for the log."""

    def __init__(self, db: JobDb, settings: ServerSettings) -> None:
        self._db = db
        self._lock = threading.Lock()
        self._after = 0
        self.duties: list[Duty] = []
        if settings.log_format == "json":
            self._after = db.read(lambda tx: counter(tx, "history"))
            self.duties.append(Duty("job log", self.run_once, min(settings.poll_seconds, 1), everywhere=True))

    def catch_up(self) -> None:
        """Logs all that is committed. Call it before deleting history, outside a transaction."""
        if self.duties:
            last = self._db.read(lambda tx: counter(tx, "history"))
            while self._after < last and self.run_once():
                pass

    def run_once(self) -> bool:
        with self._lock:
            rows = self._db.read(lambda tx: tx.rows(_NEWER, after=self._after))
            for row in rows:
                _write(row)
                self._after = row.id
        return len(rows) == _BATCH


def _write(row: Any) -> None:
    fields = {
        "job_id": row.job_id,
        "attempt": row.attempt,
        "state": row.state,
        "source": row.source,
        "happened_at": row.time,
    }
    log.info("job %d is %s: %s", row.job_id, row.state, row.minor_status, extra=fields)
