"""Finds the jobs that pass some filters, at a cost that hardly depends on how many don't."""

import math
import re
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput
from dirac_wms.core.settings import unknown_name
from dirac_wms.core.states import LEASED, State
from dirac_wms.db.counters import counter
from dirac_wms.db.database import FORCE_PRIMARY, Transaction
from dirac_wms.db.tables import history, jobs
from dirac_wms.db.tables.summary_tables import block_labels, job_blocks
from dirac_wms.services.accounting.periods import DAY, parse_time
from dirac_wms.services.jobdb.causes import ERROR_ID
from dirac_wms.services.jobdb.families import load_families
from dirac_wms.services.jobdb.reader import in_archive
from dirac_wms.services.monitoring.search_index import BITS, Traits, id_ranges

_NO_LIMIT = 2**63 - 1
# With more history than this unmarked, as just after an upgrade, reading the jobs themselves is quicker.
_LONGEST_BACKLOG = 500_000
# A count gives up after this many ids, if it has found anything.
_COUNTED_IDS = 50_000
_STATES = {state.lower(): state for state in State}
_IN_NO_QUEUE = set(State) - LEASED - {State.WAITING}
_BETWEEN = jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last"))


class Filters(NamedTuple):
    """As people write them. Subjobs pass only with a parent, a status, a site, a cause or an error."""

    parent: int = 0
    status: str = ""  # several, by commas
    site: str = ""  # or SITE/CE
    owner: str = ""
    group: str = ""
    archived: bool = False
    name: str = ""  # a part of it, in any letter case
    since: str = ""
    until: str = ""
    cause: str = ""  # the MinorStatus of a Failed job
    job_type: str = ""
    error_id: str = ""  # that of a Failed job's error line


class Search:
    """Its transaction must be a snapshot."""

    def __init__(self, tx: Transaction, filters: Filters) -> None:
        self._tx = tx
        self._filters = filters
        self._only_failed = bool(filters.cause or filters.error_id)
        self._states = _parse_states(filters.status) or ([State.FAILED] if self._only_failed else [])
        self._only_roots = not (filters.parent or self._states or filters.site)
        self._since = parse_time("since", filters.since, tx.now) if filters.since.strip() else 0
        self._until = _parse_end(filters.until, tx.now) if filters.until.strip() else None
        if self._until is not None and self._since >= self._until:
            raise BadInput(f"no time is between since ({filters.since or 1970}) and until ({filters.until})")
        self._unread = False

    def nearest(self, limit: int, after: int, before: int) -> list[int]:
        """The highest ids below `before` or, with `after`, the lowest above that."""
        return self._find(limit, after + 1, before - 1 if before else _NO_LIMIT, bool(after), math.inf)

    def some(self, limit: int) -> tuple[list[int], bool]:
        """As many as can be found quickly, and whether they are all."""
        ids = self._find(limit + 1, 1, _NO_LIMIT, False, _COUNTED_IDS)
        return ids[:limit], len(ids) <= limit and not self._unread

    def _find(self, limit: int, first: int, last: int, upwards: bool, budget: float) -> list[int]:
        tx, filters = self._tx, self._filters
        if filters.parent:
            subjobs = load_families(tx, [filters.parent])[0].subjobs
            first, last = max(first, subjobs.start), min(last, subjobs.stop - 1)
        if first > last:
            return []
        query = sa.select(jobs.c.id).where(_BETWEEN, *self._conditions())
        query = query.order_by(jobs.c.id if upwards else jobs.c.id.desc()).limit(sa.bindparam("room"))
        if not self._needs_marks():
            return [row[0] for row in tx.rows(self._by_index(query), first=first, last=last, room=limit)]
        ids: list[int] = []
        query, ranges = self._within_blocks(query), id_ranges(self._blocks(first, last))
        for low, high in ranges if upwards else reversed(ranges):
            if budget <= 0 and ids:
                self._unread = True
                break
            found = tx.rows(query, first=max(low, first), last=min(high, last), room=limit - len(ids))
            ids += (row[0] for row in found)
            budget -= high - low
            if len(ids) == limit:
                first, last = (first, ids[-1]) if upwards else (ids[-1], last)
                break
        return sorted({*ids, *self._changed(limit, first, last, upwards)}, reverse=not upwards)[:limit]

    def _needs_marks(self) -> bool:
        tx, filters = self._tx, self._filters
        is_indexed = self._only_roots and not (
            filters.name
            or filters.job_type
            or self._since
            or self._until
            or (filters.owner and filters.group)
        )
        if is_indexed or in_archive(tx):
            return False
        return counter(tx, "history") - counter(tx, "marked") <= _LONGEST_BACKLOG

    def _conditions(self) -> list[Any]:
        """None of these leads a database to an index, which `|| ''` and `+ 0` see to."""
        filters = self._filters
        exact = (
            (jobs.c.owner, filters.owner),
            (jobs.c.job_group, filters.group),
            (jobs.c.job_type, filters.job_type),
            (jobs.c.minor_status, filters.cause),
            (ERROR_ID, filters.error_id),
        )
        conditions: list[Any] = [column == value for column, value in exact if value]
        if self._states:
            states = [state.value for state in self._states if state is State.FAILED or not self._only_failed]
            conditions.append(jobs.c.state.concat("").in_(states))
        if self._only_roots:
            conditions.append(jobs.c.parent_id + 0 == 0)
        if site := filters.site:
            # `0` follows `/`, so this range holds every CE of the site.
            conditions.append(
                (jobs.c.site == site) | ((jobs.c.site > f"{site}/") & (jobs.c.site < f"{site}0"))
            )
        if filters.name:
            # MySQL keeps names as bytes, which have no case. Its text would take `e` for `é`.
            folded = (sa.func.lower(text) for text in (sa.cast(jobs.c.name, sa.Text), filters.name))
            conditions.append(_holds(*folded))
        if self._since:
            conditions.append(jobs.c.submitted_at >= self._since)
        if self._until:
            conditions.append(jobs.c.submitted_at < self._until)
        return conditions

    def _by_index(self, query: sa.Select[Any]) -> sa.Select[Any]:
        """The one that has these jobs in order."""
        if not self._only_roots:
            return query.with_hint(jobs, FORCE_PRIMARY, "mysql")
        if group := self._filters.group:
            query, index = query.where(jobs.c.listed_group == group), "jobs_by_group"
        else:
            query = query.where(jobs.c.parent_id == 0)
            index = "jobs_by_owner" if self._filters.owner else "jobs_by_parent"
        return query.with_hint(jobs, f"FORCE INDEX ({index})", "mysql")

    def _within_blocks(self, query: sa.Select[Any]) -> sa.Select[Any]:
        if len(self._states) == 1 and self._states[0] in _IN_NO_QUEUE:
            query = query.where(jobs.c.state == self._states[0].value, jobs.c.queue_id == 0)
            return query.with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
        return query.with_hint(jobs, FORCE_PRIMARY, "mysql")

    def _blocks(self, first: int, last: int) -> set[int]:
        """They hold every such job that hasn't changed since the marks were made."""
        filters = self._filters

        def having(table: sa.Table, *conditions: Any) -> set[int]:
            query = sa.select(table.c.block).where(table.c.block.between(first >> BITS, last >> BITS))
            return {row[0] for row in self._tx.rows(query.where(*conditions))}

        traits = Traits("", filters.site, filters.owner, filters.group, filters.job_type, filters.cause)
        states = [state.value for state in self._states] or [""]
        marks = [traits._replace(state=state, roots=self._only_roots).mark() for state in states]
        blocks = having(job_blocks, sa.or_(*(job_blocks.c.marks.like(f"%{mark}%") for mark in marks)))
        labels: list[Any] = [block_labels.c.latest >= self._since] if self._since else []
        if self._until:
            labels.append(block_labels.c.earliest < self._until)
        if filters.name:
            labels.append(_holds(block_labels.c.names, filters.name.casefold().replace("\0", "")))
        return blocks & having(block_labels, *labels) if labels and blocks else blocks

    def _changed(self, limit: int, first: int, last: int, upwards: bool) -> list[int]:
        """Those among the jobs that have changed since."""
        # `+ 0` keeps the history off its index of jobs, and a subquery for a value keeps it the outer table.
        job_id = (history.c.job_id + 0).label("job_id")
        recent = [history.c.id > counter(self._tx, "marked"), job_id.between(first, last)]
        if self._states:  # a job's last row has its state
            recent.append(history.c.state.in_([state.value for state in self._states]))
        changed = sa.select(job_id).where(*recent).distinct().subquery()
        passes = sa.select(jobs.c.id).where(jobs.c.id == changed.c.job_id, *self._conditions())
        query = sa.select(changed).where(passes.scalar_subquery().is_not(None)).limit(limit)
        order = changed.c.job_id if upwards else changed.c.job_id.desc()
        return [row[0] for row in self._tx.rows(query.order_by(order))]


def _holds(text: Any, part: Any) -> sa.ColumnElement[bool]:
    """As bytes, which is exact and several times as fast."""
    part = sa.literal(part) if isinstance(part, str) else part
    return sa.func.instr(sa.cast(text, sa.LargeBinary), sa.cast(part, sa.LargeBinary)) > 0


def _parse_states(text: str) -> list[State]:
    words = [word.strip().lower() for word in text.split(",") if word.strip()]
    for word in words:
        if word not in _STATES:
            raise BadInput(unknown_name("status", word.capitalize(), (state.value for state in State)))
    return sorted({_STATES[word] for word in words})


def _parse_end(text: str, now: float) -> float:
    """A day without a time is taken in whole."""
    is_day = re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}|today|yesterday", text.strip().lower())
    return parse_time("until", text, now) + (DAY if is_day else 0)
