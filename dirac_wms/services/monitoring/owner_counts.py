"""Counts each owner's jobs by state and their failures by cause, and keeps samples of that over time."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import JobKind
from dirac_wms.core.records import Failure
from dirac_wms.core.states import State
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import causes, jobs, progress
from dirac_wms.db.tables.summary_tables import job_samples
from dirac_wms.services.jobdb.counts import replace_rows
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.parents import progress_from_row
from dirac_wms.services.jobdb.reader import snapshot

EVERYBODY = ""
INTERVAL_SECONDS = 10
# So many submissions are counted in a few milliseconds, whatever their subjobs.
FEW = 2000
# Each owner's are counted apart, so for fewer of them.
_OWNERS_PART = 5
_CAUSES_KEPT = 10
# A count is followed by a rest this many times as long, which bounds its share of the machine.
_REST, _FIRST_REST_SECONDS = 100, 15
_LATEST = 0

PeriodName = Literal["hour", "day", "week"]


class Span(NamedTuple):
    step: int  # in seconds
    steps: int


SPANS: dict[PeriodName, Span] = {"hour": Span(60, 60), "day": Span(900, 96), "week": Span(7200, 84)}
_FINEST = SPANS["hour"].step

_WHY = sa.case((jobs.c.state == State.FAILED.value, jobs.c.minor_status), else_="")
_SINGLES = (
    sa.select(jobs.c.owner, jobs.c.state, _WHY.label("why"), sa.func.count(), sa.func.max(jobs.c.id))
    .where(jobs.c.parent_id == 0, jobs.c.kind != JobKind.PARENT.value)
    .group_by(jobs.c.owner, jobs.c.state, "why")
)
_ROOTS = sa.select(jobs.c.id).where(jobs.c.parent_id == 0)
_OWNERS = sa.select(jobs.c.id, jobs.c.owner).where(jobs.c.id.in_(KEYS))
_CAUSES = sa.select(causes.c.job_id, causes.c.message, causes.c["count"], causes.c.example_id)
_SAMPLES = sa.select(job_samples.c.slot, job_samples.c.owner, job_samples.c.data).where(
    job_samples.c.step == sa.bindparam("of"),
    job_samples.c.slot.in_(KEYS),
    job_samples.c.owner.in_(sa.bindparam("owners", expanding=True)),
)
_DROP = job_samples.delete().where(
    job_samples.c.step == sa.bindparam("of"), job_samples.c.slot <= sa.bindparam("last")
)


class Count(TypedDict):
    """Subjobs stand in their parent's place."""

    time: float
    states: dict[str, int]
    failures: list[Failure]  # the most common first


class _Queries(NamedTuple):
    singles: sa.Executable
    parents: sa.Executable
    causes: sa.Executable
    probes: Sequence[sa.Executable]


def _queries(is_one_owner: bool) -> _Queries:
    index, own = "jobs_by_parent", []
    parents, failures, probe = sa.select(progress), _CAUSES, sa.select(causes.c.job_id)
    if is_one_owner:
        index, own = "jobs_by_owner", [jobs.c.owner == sa.bindparam("owner")]
        parents = parents.where(progress.c.job_id.in_(_ROOTS.where(*own)))
        failures, probe = (
            query.where(causes.c.job_id.in_(_ROOTS.where(*own))) for query in (failures, probe)
        )
    singles, roots = (
        query.where(*own).with_hint(jobs, f"FORCE INDEX ({index})", "mysql") for query in (_SINGLES, _ROOTS)
    )
    probes = [query.offset(sa.bindparam("few")).limit(1) for query in (roots, probe)]
    return _Queries(singles, parents, failures, probes)


_OF_EVERYBODY, _OF_ONE = _queries(False), _queries(True)


def are_few(tx: Transaction, owner: str = EVERYBODY) -> bool:
    queries, few = (_OF_ONE, FEW // _OWNERS_PART) if owner else (_OF_EVERYBODY, FEW)
    return not any(tx.row(probe, owner=owner, few=few) for probe in queries.probes)


def count_jobs(tx: Transaction, only: str = EVERYBODY) -> dict[str, Count]:
    """By owner, and for all of them. It reads lone jobs and parents, but no subjob."""
    queries = _OF_ONE if only else _OF_EVERYBODY
    states: dict[str, Counter[str]] = defaultdict(Counter, {EVERYBODY: Counter()})
    failures: dict[str, Counter[str]] = defaultdict(Counter)
    examples: dict[tuple[str, str], int] = {}

    def fail(owner: str, cause: str, number: int, job_id: int) -> None:
        for who in (owner, EVERYBODY):
            failures[who][cause] += number
            examples[who, cause] = max(job_id, examples.get((who, cause), 0))

    for owner, state, cause, number, job_id in tx.rows(queries.singles, owner=only):
        states[owner][state] += number
        if state == State.FAILED:
            fail(owner, cause, number, job_id)
    parents = [progress_from_row(row) for row in tx.rows(queries.parents, owner=only)]
    owners = {row.id: row.owner for row in tx.rows_in(_OWNERS, [parent.job_id for parent in parents])}
    for parent in parents:
        states[owners[parent.job_id]].update(parent.shown_counts())
    for parent_id, cause, number, job_id in tx.rows(queries.causes, owner=only):
        fail(owners[parent_id], cause, number, job_id)
    states[EVERYBODY] = sum(states.values(), Counter[str]())
    return {
        who: {
            "time": tx.now,
            "states": {state.value: counts[state] for state in State if counts[state]},
            "failures": [
                {"Cause": cause, "Count": number, "JobID": examples[who, cause]}
                for cause, number in failures[who].most_common(_CAUSES_KEPT)
            ],
        }
        for who, counts in states.items()
    }


def own_count(counts: dict[str, Count], owner: str) -> Count:
    return counts.get(owner) or {"time": counts[EVERYBODY]["time"], "states": {}, "failures": []}


def last_counts(tx: Transaction, owner: str) -> dict[str, Count]:
    """This owner's and everybody's, as the duty last saved them."""
    rows = tx.rows(_SAMPLES, of=_LATEST, keys=[0], owners=[owner, EVERYBODY])
    return {row.owner: msgspec.json.decode(row.data, type=Count) for row in rows}


def samples(tx: Transaction, owner: str, span: Span) -> list[tuple[int, dict[str, int]]]:
    """By the start of each step, oldest first. A step in which no server ran is left out."""
    newest = int(tx.now // span.step)
    slots = list(range(newest - span.steps + 1, newest + 1))
    found: dict[int, str] = {}
    for slot, who, data in tx.rows(_SAMPLES, of=span.step, keys=slots, owners=[owner, EVERYBODY]):
        found[slot] = data if who == owner else found.get(slot, "{}")
    return [(slot * span.step, msgspec.json.decode(found[slot])) for slot in sorted(found)]


class Sampler:
    """A background duty. A step's sample is the first count that was saved in it."""

    def __init__(self, db: JobDb) -> None:
        self._db = db
        self._counts: dict[str, Count] = {}
        self._counted: list[int] = []  # the counters then
        self._saved_at = 0.0
        # A large server that has just started delays its first count, since the last one is still there.
        self._rest_until = time.monotonic() + _FIRST_REST_SECONDS

    def run_once(self) -> bool:
        def read(tx: Transaction) -> float | None:
            snapshot(tx)
            counters, began = [counter(tx, "history"), counter(tx, "archived")], time.monotonic()
            is_new_step = tx.now // _FINEST != self._saved_at // _FINEST
            if counters == self._counted:
                self._counts = {who: {**count, "time": tx.now} for who, count in self._counts.items()}
            elif counters[0] and (is_new_step if are_few(tx) else began >= self._rest_until):
                self._counts, self._counted = count_jobs(tx), counters
                self._rest_until = began + _REST * (time.monotonic() - began)
                return tx.now
            return tx.now if is_new_step and self._counts else None

        if (now := self._db.read(read)) is not None:
            self._db.write(lambda tx: self._save(tx, now))
            self._saved_at = now
        return False

    def _save(self, tx: Transaction, now: float) -> None:
        counts = sorted(self._counts.items())
        tx.execute(_DROP, of=_LATEST, last=0)
        rows = [
            {"step": _LATEST, "slot": 0, "owner": who, "data": msgspec.json.encode(count).decode()}
            for who, count in counts
        ]
        for step, steps in SPANS.values():
            slot = int(now // step)
            if slot != self._saved_at // step and not tx.row(
                _SAMPLES, of=step, keys=[slot], owners=[EVERYBODY]
            ):
                tx.execute(_DROP, of=step, last=slot - steps)
                rows += (
                    {
                        "step": step,
                        "slot": slot,
                        "owner": who,
                        "data": msgspec.json.encode(c["states"]).decode(),
                    }
                    for who, c in counts
                )
        replace_rows(tx, job_samples, rows)
