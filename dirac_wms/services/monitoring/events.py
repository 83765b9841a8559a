"""The history as one stream. Its ids follow the order of commits with none left out, so a cursor is an id.

An id that the Job DB lacks has been archived, which is how a reader knows to ask the Provenance DB.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict, NotPermitted
from dirac_wms.core.identity import Caller
from dirac_wms.core.records import EventRecord
from dirac_wms.core.states import FINAL
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import history, jobs
from dirac_wms.db.tables.audit_tables import audit
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.jobdb.selection import Selection

# A job's or a parent's id, or an owner or a group.
Key = int | tuple[str, str]


# The most ids that one query covers: of rows that are all read, and of rows that the database sifts.
TAIL_IDS = 2000
SCAN_IDS = 50_000
# Up to this many jobs' rows are found by their index, however long the history is.
FEW_JOBS = 500

_CURSOR = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_RESTORE = sa.select(sa.func.max(audit.c.id)).where(audit.c.action == "db restore")
# An outer join, so that no planner starts from the jobs.
_JOINED = history.outerjoin(jobs, jobs.c.id == history.c.job_id)
_SPAN = sa.and_(history.c.id > sa.bindparam("after"), history.c.id <= sa.bindparam("last"))
_EVENTS = sa.select(
    *history.c["id", "job_id", "attempt", "state", "minor_status", "source", "time"],
    *jobs.c["parent_id", "owner", "job_group"],
).select_from(_JOINED)
_IN_ORDER = _EVENTS.where(_SPAN).order_by(history.c.id)
# `+ 0` keeps planners on the index by job.
_OF_JOBS = _EVENTS.where(
    history.c.job_id.in_(KEYS), (history.c.id + 0).between(sa.bindparam("after") + 1, sa.bindparam("last"))
)
_COUNT = sa.select(sa.func.count()).select_from(history).where(_SPAN)
_FIRST = sa.select(sa.func.min(history.c.id)).where(history.c.job_id == sa.bindparam("job"))
_ROOT = sa.func.coalesce(sa.func.nullif(jobs.c.parent_id, 0), history.c.job_id)
_IS_END = sa.and_(jobs.c.parent_id == 0, history.c.state.in_([state.value for state in FINAL]))
_OUTLINE = (
    sa.select(_ROOT.label("root"), sa.func.max(sa.case((_IS_END, 1), else_=0)), sa.func.count())
    .select_from(_JOINED)
    .where(_SPAN)
    .group_by(sa.literal_column("root"))
)


class Event(NamedTuple):
    id: int
    job_id: int
    attempt: int
    state: str
    minor_status: str
    source: str
    time: float
    parent_id: int
    owner: str
    group: str


@dataclass(frozen=True)
class Topic:
    """What a subscriber follows: the selected jobs of an owner. Either may be empty, and then means all."""

    owner: str
    selection: Selection
    subjobs: bool

    @classmethod
    def parse(
        cls, caller: Caller, ids: Sequence[int | str], group: str, owner: str, subjobs: bool
    ) -> "Topic":
        if not caller.is_operator:
            if owner not in ("", caller.owner):
                raise NotPermitted("only an operator can follow another user's jobs")
            owner = caller.owner
        selection = Selection.parse(caller, ids, group) if ids or group else Selection(caller, (), (), "")
        return cls(owner, selection, subjobs)

    @cached_property
    def keys(self) -> set[Key]:
        """A stretch that has none of these has nothing for this topic."""
        selection = self.selection
        if selection.ranges or not selection:
            return {("owner", self.owner)}
        return {*selection.ids, *([("group", selection.group)] if selection.group else [])}

    def pick(self, events: Iterable[Event]) -> list[Event]:
        return [e for e in events if self.owner in ("", e.owner) and self._is_selected(e)]

    def _is_selected(self, event: Event) -> bool:
        selection = self.selection
        if self._is_named(event.job_id):
            return True
        if event.parent_id and not self.subjobs:
            return False
        in_group = bool(selection.group) and event.group == selection.group
        return in_group or not selection or (bool(event.parent_id) and self._is_named(event.parent_id))

    def _is_named(self, job_id: int) -> bool:
        ids, starts, ends = self._names
        return job_id in ids or job_id <= ends[bisect_right(starts, job_id)]

    @cached_property
    def _names(self) -> tuple[frozenset[int], list[int], list[int]]:
        """The ids, where each range starts, and how far the ranges before each reach."""
        ranges = self.selection.ranges
        ends = accumulate((last for _, last in ranges), max, initial=0)
        return frozenset(self.selection.ids), [first for first, _ in ranges], list(ends)

    def sieve(self) -> list[sa.ColumnElement[bool]]:
        """Conditions that pass all that `pick` does. With `coalesce` the join stays an outer one."""
        selection, parent_id = self.selection, sa.func.coalesce(jobs.c.parent_id, 0)
        alternatives: list[sa.ColumnElement[bool]] = []
        if ends := [*selection.ids, *(end for pair in selection.ranges for end in pair)]:
            alternatives.append((history.c.job_id + 0).between(min(ends), max(ends)))
            if self.subjobs:
                alternatives.append(parent_id.between(min(ends), max(ends)))
        if selection.group:
            alternatives.append(sa.func.coalesce(jobs.c.job_group, "") == selection.group)
        if not (selection or self.subjobs):
            alternatives.append(parent_id == 0)
        owned = [sa.func.coalesce(jobs.c.owner, "") == self.owner] if self.owner else []
        return [*owned, *([sa.or_(*alternatives)] if alternatives else [])]


class Stretch(NamedTuple):
    """The part of the history up to `last`. It has its events, or only the families that ended."""

    last: int
    more: bool  # the history goes on
    whole: bool  # none of it had been archived
    keys: set[Key]  # whom it concerns
    events: Sequence[Event] = ()
    ended: frozenset[int] = frozenset()


class Events:
    def __init__(self, db: JobDb, reader: JobReader) -> None:
        self._db = db
        self._reader = reader
        self._checked: Cache[Selection, bool] = Cache(100_000)

    def head(self) -> int:
        return self._db.read(lambda tx: counter(tx, "history"))

    def admit(self, topic: Topic, cursor: str) -> int:
        """The id to go on after. A subscriber that comes back with its cursor costs no query."""
        selection = topic.selection
        if selection and not self._checked.get(selection):
            self._reader.check(selection)
            self._checked.put(selection, True, 20 + len(selection.ids) + 3 * len(selection.ranges))
        era, match = self._era, _CURSOR.fullmatch(cursor)
        if not cursor:
            return self.head()
        if not match:
            raise BadInput(f"{cursor[:100]!r} is not a cursor: give one that came with an event, or 0")
        if int(match[1]) and int(match[2] or 0) != era:
            raise Conflict(
                f"the database was restored from a backup after the cursor {cursor} was given out, "
                "so events have been lost: start again from the cursor 0, or with none"
            )
        return int(match[1])

    def cursor(self, after: int) -> str:
        return f"{after}-{self._era}" if self._era else str(after)

    @cached_property
    def _era(self) -> int:
        """A restored database gives ids out a second time. No server runs across a restore."""
        return int(self._db.read(lambda tx: tx.scalar(_RESTORE)) or 0)

    def record(self, event: Event) -> EventRecord:
        return {
            "JobID": event.job_id,
            "ParentID": event.parent_id or None,
            "Owner": event.owner,
            "Attempt": event.attempt,
            "Status": event.state,
            "MinorStatus": event.minor_status,
            "Source": event.source,
            "Time": iso_time(event.time),
            "Cursor": self.cursor(event.id),
        }

    def tail(self, after: int) -> Stretch:
        """Everyone's next events."""
        last, more, rows = self._next(_IN_ORDER, after, TAIL_IDS)
        events = list(map(Event._make, rows))
        keys: set[Key] = {("owner", ""), *(e.job_id for e in events)}
        for parent_id, owner, group in {event[-3:] for event in events}:
            keys.update((parent_id, ("owner", owner), ("group", group)))
        return Stretch(last, more, len(events) == last - after, keys, events)

    def outline(self, after: int) -> Stretch:
        """Only which families changed and which ended, so a campaign's steps never leave the database."""
        last, more, rows = self._next(_OUTLINE, after, SCAN_IDS)
        whole = sum(count for _, _, count in rows) == last - after
        ended = frozenset(int(root) for root, has_ended, _ in rows if has_ended)
        return Stretch(last, more, whole, {int(row[0]) for row in rows}, ended=ended)

    def _next(self, query: sa.Executable, after: int, ids: int) -> tuple[int, bool, Sequence[Any]]:
        def read(tx: Transaction) -> tuple[int, bool, Sequence[Any]]:
            head = max(counter(tx, "history"), after)
            last = min(head, after + ids)
            return last, last < head, tx.rows(query, after=after, last=last) if last > after else ()

        return self._db.read(read)

    def catch_up(self, topic: Topic, after: int, limit: int) -> Stretch:
        """One bounded step through a topic's events, in whichever database they are."""
        head = self.head()
        if after > head:
            raise Conflict(f"the cursor {self.cursor(after)} lies ahead of this server's history")
        events: list[Event] = []
        last = head
        if after < head:
            few, start = self._of_few_jobs(topic, after, head) if topic.selection else (None, after)
            events, last = self._scan(topic, start, head, limit) if few is None else (few, head)
        events = topic.pick(events)
        if len(events) > limit:
            events, last = events[:limit], events[limit - 1].id
        return Stretch(last, last < head, True, set(), events)

    def _of_few_jobs(self, topic: Topic, after: int, head: int) -> tuple[list[Event] | None, int]:
        """All their events. If the jobs are many, it gives the id before which they have none."""

        def read(tx: Transaction, page: list[Job]) -> dict[int, list[Event]]:
            found: dict[int, list[Event]] = {}
            if len(page) <= FEW_JOBS:
                for row in tx.rows_in(_OF_JOBS, [job.id for job in page], after=after, last=head):
                    found.setdefault(row.job_id, []).append(Event._make(row))
            return found

        reader, selection = self._reader, topic.selection
        if topic.subjobs:
            selection = reader.with_subjobs(selection, reader.parents(selection))
        page = reader.page(selection, 0, FEW_JOBS + 1, read)
        if len(page) <= FEW_JOBS:
            return sorted(event for found in page for event in found.details or ()), after
        # Ids are given out in the order of commits too, so no later job has an earlier event.
        first = reader.job(
            selection.caller, page[0].job.root_id, lambda tx, job: tx.scalar(_FIRST, job=job.id)
        )
        return None, min(head, max(after, first - 1))

    def _scan(self, topic: Topic, after: int, head: int, limit: int) -> tuple[list[Event], int]:
        query = _IN_ORDER.where(*topic.sieve()).limit(limit)

        def read(tx: Transaction, last: int) -> tuple[list[Event], int]:
            events = list(map(Event._make, tx.rows(query, after=after, last=last)))
            return events, events[-1].id if len(events) == limit else last

        def here(tx: Transaction) -> tuple[list[Event], int, bool]:
            events, last = read(tx, min(head, after + SCAN_IDS))
            return events, last, tx.scalar(_COUNT, after=after, last=last) == last - after

        events, last, whole = self._reader.live(here)
        if not whole:
            archived, last = self._reader.archived(lambda tx: read(tx, last))
            # A family that is on its way is in both.
            events = sorted({e.id: e for e in (*archived, *events) if e.id <= last}.values())
        return events, last
