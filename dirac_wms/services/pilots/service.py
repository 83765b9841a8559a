"""Pilots as their agents see them: how many are wanted, and when one begins and ends."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound, TooLarge
from dirac_wms.core.identity import Caller, check_name
from dirac_wms.core.limits import MB, MESSAGE_CHARACTERS, NAME_CHARACTERS
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.db.database import KEYS, Transaction, chunks
from dirac_wms.db.tables import attempts, ces, pilots
from dirac_wms.services.auth.tokens import PILOT_PREFIX, new_token, token_hash
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.jobdb.attempts import OPEN_ATTEMPTS, lose_attempts
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.queues import GridQueues
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.node_forecast import expected
from dirac_wms.services.matching.policies import register_policy
from dirac_wms.services.matching.resources import (
    OVERDUE_PREFIX,
    STUCK_PREFIX,
    WAITS_PREFIX,
    CeShape,
    PilotState,
    RefusedSize,
    resource,
    shape_json,
)
from dirac_wms.services.pilots.making_way import idle_pilots, in_the_way, mark
from dirac_wms.services.scheduling.demand import Order, pilots_wanted
from dirac_wms.services.scheduling.limit_reservations import LimitReservations
from dirac_wms.services.scheduling.reservations import DROP_RESERVATIONS
from dirac_wms.services.scheduling.share_state import ShareState, ShareStateReader

LOCK_PILOTS = sa.select(pilots).where(pilots.c.id.in_(KEYS)).order_by(pilots.c.id).with_for_update()
UPDATE_PILOTS = pilots.update().where(pilots.c.id.in_(KEYS))
_THIS_CE = sa.and_(ces.c.site == sa.bindparam("at"), ces.c.name == sa.bindparam("ce"))
_JOBS_HELD = sa.select(attempts.c.holder_id, sa.func.count()).where(attempts.c.holder_id.in_(KEYS))
# A pilot whose agent never got the reply, or died, stops counting against the demand after this.
_UNSUBMITTED_SECONDS = 30


class NewPilot(TypedDict):
    id: int
    token: str


class SizeDemand(TypedDict):
    size: Size | None  # None for queued pilots from before the CE had `sizing`
    pilots: int


Demand = dict[str, int | list[SizeDemand]]


class PilotUpdate(msgspec.Struct, frozen=True, rename="camel"):
    id: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    batch_id: Annotated[str, msgspec.Meta(max_length=NAME_CHARACTERS)] = ""
    ended: str = ""
    sure: bool = True
    unneeded: bool = False
    waits: str = ""
    stuck: bool = False
    overdue: bool = False


class PilotRecord(TypedDict):
    PilotID: int
    Site: str
    CE: str
    State: str
    BatchID: str
    WorkerNode: str
    Cores: int
    Jobs: int
    Created: str
    Started: str | None
    Ended: str | None
    Reason: str
    Isolation: str  # the method that works on its node, `none`, or empty until it has called
    IsolationFault: str


def mark_ended(ledger: Ledger, pilot_id: int, reason: str) -> None:
    values = {"state": PilotState.ENDED.value, "lease_expires_at": None, "reason": reason}
    ledger.tx.change_in(UPDATE_PILOTS, [pilot_id], ended_at=ledger.tx.now, **values)
    ledger.tx.change_in(DROP_RESERVATIONS, [pilot_id])
    ledger.notification.capacity = True


def lose_jobs_of(ledger: Ledger, messages: dict[int, str], source: Source, settings: ServerSettings) -> None:
    """By pilot, why it is gone. The pilots must be locked."""
    held = ledger.tx.rows_in(OPEN_ATTEMPTS, list(messages))
    locked = ledger.lock(row.job_id for row in held)
    for row in held:
        lose_attempts(ledger, [(locked[row.job_id], row.number)], messages[row.holder_id], source, settings)
    ledger.notification.pilots.update(messages)


class Pilots:
    def __init__(
        self, db: JobDb, queues: GridQueues, match: Filter, stores: Stores, settings: ServerSettings
    ) -> None:
        self._db = db
        self._share_state = ShareStateReader(db, queues, settings)
        self._limit_reservations = LimitReservations(match, self._share_state.share_state)
        self._match = match
        self._stores = stores
        self._settings = settings

    def register_ces(self, caller: Caller, site: str, shapes: Sequence[CeShape]) -> None:
        caller.require_site(check_name("the site", site))
        texts = {check_name("the CE", shape.name): self._describe(site, shape) for shape in shapes}

        def save(tx: Transaction) -> None:
            for shape in shapes:
                register_policy(tx, site, shape)
            for name, text in sorted(texts.items()):
                if not tx.execute(
                    ces.update().where(_THIS_CE), at=site, ce=name, shape=text, seen_at=tx.now
                ).rowcount:
                    tx.insert_row(ces, site=site, name=name, shape=text, seen_at=tx.now)

        self._db.write(save)

    def demand(self, site: str, shapes: Sequence[CeShape]) -> Demand:
        """How many more pilots each CE could fill or, below 0, how many of its queued ones have no job.

        A CE with `sizing` gets a list, with each size whose count isn't 0.
        """
        wanted = self._wanted(site, shapes, [shape for shape in shapes if shape.available])
        return {shape.name: _demand_of(shape, f"{site}/{shape.name}", wanted) for shape in shapes}

    def make_way(self, site: str, shapes: Sequence[CeShape]) -> None:
        """Asks idle pilots to leave where they keep back a larger one that waiting jobs need."""
        if not any(shape.sizing for shape in shapes):
            return
        if not (idle := self._db.read(lambda tx: idle_pilots(tx, site))):
            return
        # The full ones come last, so they count only the jobs that the others leave.
        takers = [shape for shape in shapes if shape.available or shape.full_at]
        wanted = self._wanted(site, shapes, sorted(takers, key=lambda shape: not shape.available))

        def choose(tx: Transaction) -> dict[int, Size]:
            return dict(each for ce in shapes for each in in_the_way(tx, site, ce, idle, wanted).items())

        if chosen := self._db.read(choose):
            self._db.change(lambda ledger: mark(ledger, chosen))

    def _wanted(self, site: str, shapes: Sequence[CeShape], takers: Sequence[CeShape]) -> Counter[Order]:
        refused = {Order(f"{site}/{ce.name}", each.size) for ce in shapes for each in ce.refused_sizes}
        full = {Order(f"{site}/{ce.name}", size) for ce in shapes for size in ce.full_sizes}
        spares = {Order(f"{site}/{ce.name}", each.size): each.pilots for ce in shapes for each in ce.spares}
        open_shapes = [shape for shape in takers if shape.mode == "pilot"]

        def count(tx: Transaction, share_state: ShareState) -> Counter[Order]:
            offered = [expected(tx, site, self._describe(site, shape)) for shape in open_shapes]
            self._match.refresh(tx)
            return pilots_wanted(
                tx, self._match, share_state, self._limit_reservations, site, offered, refused, full, spares
            )

        # Or a CE would be told to cancel the pilots of jobs whose verdict is a moment away.
        return self._match.evaluator.settled(lambda: self._share_state.look(count), 1, prompt_only=True)

    def create(
        self, caller: Caller, site: str, ce: str, lease_seconds: float = 0, size: Size | None = None
    ) -> NewPilot:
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
                shape=_with_size(resource(site, shape).shape, size) or shape,
                state=PilotState.SUBMITTED.value,
                batch_id="",
                node="",
                sequence=0,
                created_at=tx.now,
                lease_seconds=lease_seconds,
                lease_expires_at=tx.now + _UNSUBMITTED_SECONDS,
                reason="",
            )
            return int(result.lastrowid)

        return {"id": self._db.write(insert), "token": token}

    def update(self, caller: Caller, updates: Sequence[PilotUpdate]) -> list[bool]:
        """Whether each pilot has ever called."""
        return [
            called
            for some in chunks(updates, 200)
            for called in self._db.change(lambda ledger: self._update(ledger, caller, some))  # noqa: B023
        ]

    def records(
        self,
        caller: Caller,
        site: str,
        state: PilotState | None,
        ids: Sequence[int],
        limit: int,
        before: int = 0,
    ) -> list[PilotRecord]:
        query = sa.select(pilots).order_by(pilots.c.id.desc()).limit(limit)
        if site:
            caller.require_site(site)
        if site or not caller.is_operator:
            query = query.where(pilots.c.site.in_([site] if site else caller.sites))
        if state:
            query = query.where(pilots.c.state == state.value)
        if ids:
            query = query.where(pilots.c.id.in_(ids))
        if before:
            query = query.where(pilots.c.id < before)

        def read(tx: Transaction) -> list[PilotRecord]:
            rows = tx.rows(query)
            held = tx.rows_in(_JOBS_HELD.group_by(attempts.c.holder_id), [row.id for row in rows])
            jobs = {row[0]: row[1] for row in held}
            return [_record(row, jobs.get(row.id, 0)) for row in rows]

        return self._db.read(read)

    def _update(self, ledger: Ledger, caller: Caller, updates: Sequence[PilotUpdate]) -> list[bool]:
        tx, gone = ledger.tx, {}
        rows = {row.id: row for row in tx.rows_in(LOCK_PILOTS, sorted({update.id for update in updates}))}
        for update in updates:
            if not (row := rows.get(update.id)):
                raise NotFound(f"there is no pilot {update.id}")
            caller.require_site(row.site)
            is_queued = row.started_at is None and row.state != PilotState.ENDED
            prefix = STUCK_PREFIX if update.stuck else OVERDUE_PREFIX if update.overdue else WAITS_PREFIX
            reason = update.waits and (prefix + update.waits)[:MESSAGE_CHARACTERS]
            if update.batch_id and (update.batch_id != row.batch_id or (is_queued and reason != row.reason)):
                # It may wait in the local queue for days, and its agent will say if it leaves that.
                queued = {"state": PilotState.SUBMITTED.value, "lease_expires_at": None, "reason": reason}
                tx.change_in(UPDATE_PILOTS, [row.id], batch_id=update.batch_id, **queued if is_queued else {})
            if (
                update.ended
                and row.state != PilotState.ENDED
                and (update.sure or row.state != PilotState.RUNNING)
            ):
                mark_ended(ledger, row.id, update.ended[:MESSAGE_CHARACTERS])
                if update.unneeded:
                    tx.change_in(UPDATE_PILOTS, [row.id], unneeded=True)
                gone[row.id] = f"The pilot was lost: {update.ended[:MESSAGE_CHARACTERS]}"
        lose_jobs_of(ledger, gone, Source.AGENT, self._settings)
        return [rows[update.id].started_at is not None for update in updates]

    def _describe(self, site: str, shape: CeShape) -> str:
        """As JSON, with the storage elements that the server's settings put close to the site."""
        close = [*map(self._stores.check, shape.storage_elements), *self._stores.close_to(site)]
        shape = msgspec.structs.replace(
            shape, storage_elements=list(dict.fromkeys(close)), full_sizes=[], spares=[], full_at=0
        )
        text = shape_json(shape)
        try:
            msgspec.json.decode(text, type=CeShape)
        except msgspec.ValidationError as error:
            raise BadInput(
                f"the CE {shape.name} has a value that can't be stored, such as NaN: {error}"
            ) from None
        if len(text) > MB:
            raise TooLarge(f"the description of the CE {shape.name} is larger than 1 MB")
        return text


def _demand_of(ce: CeShape, ce_name: str, wanted: Counter[Order]) -> int | list[SizeDemand]:
    counts = {order.size: count for order, count in wanted.items() if count and order.ce_name == ce_name}
    if ce.sizing:
        return [{"size": size, "pilots": count} for size, count in counts.items()]
    return sum(count for count in counts.values() if count > 0) or sum(counts.values())


def _with_size(ce: CeShape, size: Size | None) -> str:
    """A pilot's copy of a CE that has `sizing`. The refused sizes show which jobs it was sent for."""
    if not ce.sizing:
        return ""
    size = size or ce.sizing.default
    refused = [RefusedSize(each.size, "refused") for each in ce.refused_sizes if each.size != size]
    return shape_json(msgspec.structs.replace(ce, size=size, refused_sizes=refused))


def _record(row: Any, jobs: int) -> PilotRecord:
    offered = resource(row.site, row.shape, row.node)
    return {
        "PilotID": row.id,
        "Site": row.site,
        "CE": row.ce,
        "State": row.state,
        "BatchID": row.batch_id,
        "WorkerNode": offered.host,
        "Cores": offered.total.cores,
        "Jobs": jobs,
        "Created": iso_time(row.created_at),
        "Started": iso_time(row.started_at) if row.started_at else None,
        "Ended": iso_time(row.ended_at) if row.ended_at else None,
        "Reason": row.reason or str(offered.attributes.get("PilotFault", "")),
        "Isolation": str(offered.attributes.get("Isolation", "")),
        "IsolationFault": offered.isolation_fault,
    }
