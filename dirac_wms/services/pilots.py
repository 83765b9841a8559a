"""Pilots as their agents see them: how many are wanted, and when one begins and ends."""

import math
from collections.abc import Sequence
from typing import TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import NotFound, TooLarge
from dirac_wms.core.identity import Caller, check_name
from dirac_wms.core.limits import MB
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import ces, pilots
from dirac_wms.services.attempts import OPEN_ATTEMPTS, lose_attempts
from dirac_wms.services.ledger import JobDb, Ledger, Source
from dirac_wms.services.matching import Filter, jobs_that_fit
from dirac_wms.services.queues import Backlog, GridQueues
from dirac_wms.services.reports import MESSAGE_CHARACTERS
from dirac_wms.services.resources import CeShape, PilotState, resource
from dirac_wms.services.settings import ServerSettings
from dirac_wms.services.stores import Stores
from dirac_wms.services.tokens import PILOT_PREFIX, new_token, token_hash

LOCK_PILOTS = sa.select(pilots).where(pilots.c.id.in_(KEYS)).order_by(pilots.c.id).with_for_update()
UPDATE_PILOTS = pilots.update().where(pilots.c.id.in_(KEYS))
_THIS_CE = sa.and_(ces.c.site == sa.bindparam("at"), ces.c.name == sa.bindparam("ce"))
_SUBMITTED = (
    sa.select(pilots.c.ce, sa.func.count())
    .where(pilots.c.state == PilotState.SUBMITTED.value, pilots.c.site == sa.bindparam("at"))
    .group_by(pilots.c.ce)
)


class NewPilot(TypedDict):
    id: int
    token: str


def mark_ended(ledger: Ledger, pilot_id: int, reason: str) -> None:
    values = {"state": PilotState.ENDED.value, "lease_expires_at": None, "reason": reason}
    ledger.tx.change_in(UPDATE_PILOTS, [pilot_id], ended_at=ledger.tx.now, **values)
    ledger.news.capacity = True


def lose_jobs_of(
    ledger: Ledger, pilot_ids: list[int], message: str, source: Source, settings: ServerSettings
) -> None:
    """The pilots must be locked."""
    held = ledger.tx.rows_in(OPEN_ATTEMPTS, pilot_ids)
    locked = ledger.lock(row.job_id for row in held)
    lose_attempts(ledger, [(locked[row.job_id], row.number) for row in held], message, source, settings)
    ledger.news.pilots.update(pilot_ids)


class Pilots:
    def __init__(
        self, db: JobDb, queues: GridQueues, match: Filter, stores: Stores, settings: ServerSettings
    ) -> None:
        self._db = db
        self._queues = queues
        self._match = match
        self._stores = stores
        self._settings = settings

    def register_ces(self, caller: Caller, site: str, shapes: Sequence[CeShape]) -> None:
        caller.require_site(check_name("the site", site))
        texts = {check_name("the CE", shape.name): self._describe(site, shape) for shape in shapes}

        def save(tx: Transaction) -> None:
            for name, text in sorted(texts.items()):
                if not tx.execute(
                    ces.update().where(_THIS_CE), at=site, ce=name, shape=text, seen_at=tx.now
                ).rowcount:
                    tx.insert(ces, [(site, name, text, tx.now)])

        self._db.write(save)

    def demand(self, site: str, shapes: Sequence[CeShape]) -> dict[str, int]:
        """How many more pilots each CE could fill. A job that fits several counts for the first."""

        def read(tx: Transaction) -> tuple[list[Backlog], dict[str, int]]:
            self._match.refresh(tx)
            return self._queues.runnable(tx), {row[0]: row[1] for row in tx.rows(_SUBMITTED, at=site)}

        backlogs, submitted = self._db.read(read)
        wanted = {}
        for shape in shapes:
            pilot, filled = resource(site, self._describe(site, shape)), 0.0
            for backlog in backlogs if shape.available else ():
                if backlog.waiting and not self._match.refusal(backlog.queue, pilot, pilot.total):
                    filled += backlog.waiting / jobs_that_fit(backlog.queue.needs, pilot.total)
                    backlog.waiting = 0
            wanted[shape.name] = max(math.ceil(round(filled, 9)) - submitted.get(shape.name, 0), 0)
        return wanted

    def create(self, caller: Caller, site: str, ce: str) -> NewPilot:
        caller.require_site(site)
        token = new_token(PILOT_PREFIX)

        def insert(tx: Transaction) -> int:
            shape = tx.scalar(sa.select(ces.c.shape).where(_THIS_CE), at=site, ce=ce)
            if shape is None:
                raise NotFound(f"the site {site} has registered no CE called {ce}")
            result = tx.execute(
                pilots.insert(),
                sha256=token_hash(token),
                token_id=caller.token_id,
                site=site,
                ce=ce,
                shape=shape,
                state=PilotState.SUBMITTED.value,
                batch_id="",
                node="",
                sequence=0,
                created_at=tx.now,
                # If this reply is lost, the pilot never starts, and must not count against demand for ever.
                lease_expires_at=tx.now + min(self._settings.lease_seconds, 30),
                reason="",
            )
            return int(result.lastrowid)

        return {"id": self._db.write(insert), "token": token}

    def update(self, caller: Caller, pilot_id: int, batch_id: str, ended: str) -> None:
        def update(ledger: Ledger) -> None:
            row = ledger.tx.row(LOCK_PILOTS, keys=[pilot_id])
            if not row:
                raise NotFound(f"there is no pilot {pilot_id}")
            caller.require_site(row.site)
            if batch_id:
                ledger.tx.change_in(UPDATE_PILOTS, [pilot_id], batch_id=batch_id)
            if ended and row.state != PilotState.ENDED:
                reason = ended[:MESSAGE_CHARACTERS]
                mark_ended(ledger, pilot_id, reason)
                lose_jobs_of(
                    ledger, [pilot_id], f"The pilot was lost: {reason}", Source.AGENT, self._settings
                )

        self._db.change(update)

    def _describe(self, site: str, shape: CeShape) -> str:
        """As JSON, with the storage elements that the server's settings put close to the site."""
        close = [*map(self._stores.check, shape.storage_elements), *self._stores.close_to(site)]
        shape = msgspec.structs.replace(shape, storage_elements=list(dict.fromkeys(close)))
        text = msgspec.json.encode(shape, order="sorted").decode()
        if len(text) > MB:
            raise TooLarge(f"the description of the CE {shape.name} is larger than 1 MB")
        return text
