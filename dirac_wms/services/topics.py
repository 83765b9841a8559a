"""Which events a subscriber gets."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.errors import NotPermitted
from dirac_wms.core.identity import Caller
from dirac_wms.db.tables import history, jobs
from dirac_wms.services.selection import Selection

# A job's or a parent's id, or an owner or a group.
Key = int | tuple[str, str]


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
        ways: list[sa.ColumnElement[bool]] = []
        if ends := [*selection.ids, *(end for pair in selection.ranges for end in pair)]:
            ways.append((history.c.job_id + 0).between(min(ends), max(ends)))
            if self.subjobs:
                ways.append(parent_id.between(min(ends), max(ends)))
        if selection.group:
            ways.append(sa.func.coalesce(jobs.c.job_group, "") == selection.group)
        if not (selection or self.subjobs):
            ways.append(parent_id == 0)
        owned = [sa.func.coalesce(jobs.c.owner, "") == self.owner] if self.owner else []
        return [*owned, *([sa.or_(*ways)] if ways else [])]
