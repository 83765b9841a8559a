"""Keeps the counts that fair share and limits rest on, in the transaction that changes the jobs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import sqlalchemy as sa

from dirac_wms.core.fair_share import Lengths, Use
from dirac_wms.core.spec import Needs
from dirac_wms.db.database import KEYS, Transaction, as_tuples, chunks
from dirac_wms.db.tables import queues
from dirac_wms.db.tables.share_tables import core_use, job_lengths, limits, queue_changes, site_loads
from dirac_wms.services.common.cache import Cache

RULES = 0  # stands for the weights and limits, among queue ids
# A version is a history id with room below it, for the few changes that add no history.
_VERSION_BITS = 20

LAST_VERSION = sa.select(sa.func.coalesce(sa.func.max(queue_changes.c.version), 0))
SITE_LOADS = sa.select(*site_loads.c["queue_id", "site", "jobs"]).where(site_loads.c.queue_id.in_(KEYS))
_DROP_IDLE = site_loads.delete().where(site_loads.c.queue_id.in_(KEYS), site_loads.c.jobs <= 0)
_LIMITED_SITES = sa.select(limits.c.site).where(limits.c.site.in_(KEYS)).distinct()
ALL_USE = sa.select(*core_use.c["owner_group", "owner", *Use._fields])
_USE = ALL_USE.where(
    core_use.c.owner_group.in_(sa.bindparam("groups", expanding=True)), core_use.c.owner.in_(KEYS)
)
_QUEUES = sa.select(queues.c.id, queues.c.owner_group, queues.c.owner, queues.c.needs).where(
    queues.c.id.in_(KEYS)
)
_LENGTHS = sa.select(*job_lengths.c["queue_id", *Lengths._fields]).where(job_lengths.c.queue_id.in_(KEYS))
_FORGET_LENGTHS = job_lengths.delete().where(
    job_lengths.c.queue_id.in_(sa.select(queues.c.id).where(queues.c.id.in_(KEYS), queues.c.waiting == 0))
)

Who = tuple[str, str]  # a group, and an owner in it


def site_of(ce_name: str) -> str:
    return ce_name.partition("/")[0]


def replace_rows(tx: Transaction, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Inserts or overwrites, in one statement that both databases know."""
    names = ",".join(f"`{column.name}`" for column in table.c)
    slots = ",".join(["%s" if tx.is_mysql else "?"] * len(table.c))
    for chunk in chunks(as_tuples(table, rows)):
        tx.connection.exec_driver_sql(f"REPLACE INTO {table.name} ({names}) VALUES ({slots})", list(chunk))


def mark_rules_changed(tx: Transaction, last_history_id: int) -> None:
    replace_rows(tx, queue_changes, [{"queue_id": RULES, "version": _next_version(tx, last_history_id, 0)}])


def _next_version(tx: Transaction, last_history_id: int, new_history: int) -> int:
    version = (last_history_id + new_history) << _VERSION_BITS
    return version if new_history else max(version, int(tx.scalar(LAST_VERSION))) + 1


@dataclass(slots=True)
class Movement:
    """What one transaction does to the grid queues, by their ids."""

    waiting: Counter[int] = field(default_factory=Counter)
    leased: Counter[tuple[int, str]] = field(default_factory=Counter)  # and by site
    running: Counter[int] = field(default_factory=Counter)
    # What jobs ran for beyond the time between the commits of their starts and ends.
    seconds: dict[int, float] = field(default_factory=dict)
    lengths: dict[int, list[float]] = field(default_factory=dict)  # of the jobs that succeeded


class Bookkeeper:
    def __init__(self, half_life_seconds: float) -> None:
        self.half_life_seconds = half_life_seconds
        self._payers: Cache[int, tuple[Who, int]] = Cache(100_000)

    def record(self, tx: Transaction, moved: Movement, last_history_id: int, new_history: int) -> None:
        """The history counter must be locked, and the queues' counts not yet changed."""
        leased = {key: more for key, more in moved.leased.items() if more}
        using = {queue_id for queue_id, more in moved.running.items() if more} | moved.seconds.keys()
        if using:
            self._charge(tx, moved, using)
        if moved.lengths:
            _add_lengths(tx, moved.lengths)
        # Jobs that come to an empty queue may be of another kind than its last.
        tx.change_in(_FORGET_LENGTHS, [queue_id for queue_id, more in moved.waiting.items() if more > 0])
        if leased:
            _count_at_sites(tx, leased)
        changed = using | moved.waiting.keys() | moved.lengths.keys() | {queue_id for queue_id, _ in leased}
        if changed:
            version = _next_version(tx, last_history_id, new_history)
            rows = [{"queue_id": queue_id, "version": version} for queue_id in sorted(changed)]
            replace_rows(tx, queue_changes, rows)

    def _charge(self, tx: Transaction, moved: Movement, queue_ids: set[int]) -> None:
        payers = {queue_id: payer for queue_id in queue_ids if (payer := self._payers.get(queue_id))}
        for queue_id, group, owner, needs in tx.rows_in(_QUEUES, list(queue_ids - payers.keys())):
            payer = (group, owner), msgspec.json.decode(needs, type=Needs).cores
            payers[queue_id] = self._payers.put(queue_id, payer)
        cores: dict[Who, int] = defaultdict(int)
        seconds: dict[Who, float] = defaultdict(float)
        for queue_id, (who, width) in payers.items():
            cores[who] += width * moved.running.get(queue_id, 0)
            seconds[who] += width * moved.seconds.get(queue_id, 0.0)
        groups, owners = (list({who[part] for who in cores}) for part in (0, 1))
        before = {row[:2]: Use(*row[2:]) for row in tx.rows_in(_USE, owners, groups=groups)}
        now, half_life, unused = tx.now, self.half_life_seconds, Use()
        rows = [
            {"owner_group": who[0], "owner": who[1]}
            | before.get(who, unused).plus(cores[who], seconds[who], now, half_life)._asdict()
            for who in cores
        ]
        replace_rows(tx, core_use, rows)


def _add_lengths(tx: Transaction, new: dict[int, list[float]]) -> None:
    before = {row[0]: Lengths(*row[1:]) for row in tx.rows_in(_LENGTHS, list(new))}
    rows = [
        {"queue_id": queue_id, **before.get(queue_id, Lengths()).plus(new[queue_id])._asdict()}
        for queue_id in sorted(new)
    ]
    replace_rows(tx, job_lengths, rows)


def _count_at_sites(tx: Transaction, leased: dict[tuple[int, str], int]) -> None:
    limited = {row[0] for row in tx.rows_in(_LIMITED_SITES, list({site for _, site in leased}))}
    if changes := {key: more for key, more in leased.items() if key[1] in limited}:
        queue_ids = list({queue_id for queue_id, _ in changes})
        before = {row[:2]: row[2] for row in tx.rows_in(SITE_LOADS, queue_ids)}
        rows = [
            {"queue_id": queue_id, "site": site, "jobs": before.get((queue_id, site), 0) + more}
            for (queue_id, site), more in changes.items()
        ]
        replace_rows(tx, site_loads, rows)
        tx.change_in(_DROP_IDLE, queue_ids)
