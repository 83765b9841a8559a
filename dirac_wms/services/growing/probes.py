"""Reads what a campaign's probes used, and what the CEs that would take its subjobs offer."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.campaigns.sizing import Probe
from dirac_wms.core.errors import NotFound
from dirac_wms.core.retry import Outcome
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, catalogue, files, pilots, results
from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.node_forecast import pilot_for, recent_ces
from dirac_wms.services.matching.resources import PilotState, Resource, resource
from dirac_wms.storage.sandboxes import SandboxStore

_GZIP_SIZE_BYTES = 4
_RUNS = (
    sa.select(*attempts.c["job_id", "number", "node"], *results.c["wall_seconds", "memory_mb"])
    .add_columns(attempts.c.resumed_seconds, pilots.c.site, pilots.c.shape, pilots.c.node.label("pilot_node"))
    .select_from(attempts)
    .join(results, sa.and_(results.c.job_id == attempts.c.job_id, results.c.number == attempts.c.number))
    .join(pilots, pilots.c.id == attempts.c.pilot_id)
    .where(attempts.c.job_id.in_(KEYS), attempts.c.outcome == Outcome.SUCCEEDED.value)
    .order_by(attempts.c.job_id, attempts.c.number)
)
_FILES = sa.select(files).where(files.c.job_id.in_(KEYS))
_DATA_BYTES = (
    sa.select(catalogue.c.job_id, sa.func.sum(catalogue.c.size))
    .where(catalogue.c.job_id.in_(KEYS))
    .group_by(catalogue.c.job_id)
)
_RUNNING = (
    sa.select(pilots.c.site, pilots.c.shape, pilots.c.node)
    .where(pilots.c.state == PilotState.RUNNING.value)
    .limit(2000)
)


class Usage(NamedTuple):
    """Of a job's last successful attempt."""

    seconds: float  # with the work in the checkpoint that it started from
    memory_mb: float
    place: Resource
    machine: str
    files: list[Any]
    data_bytes: int

    def probe(self, events: int, store: SandboxStore) -> Probe:
        sizes = [_unpacked(row, store) if row.kind == "output" else row.size for row in self.files]
        output_bytes = sum(sizes) + self.data_bytes
        return Probe(events, self.seconds, self.machine, self.memory_mb, max(sizes, default=0), output_bytes)


def read_usage(tx: Transaction, job_ids: Sequence[int]) -> dict[int, Usage]:
    """For those that have succeeded."""
    rows, data_bytes = tx.rows_in(_FILES, job_ids), dict(tx.rows_in(_DATA_BYTES, job_ids))
    found = {}
    for run in tx.rows_in(_RUNS, job_ids):
        place = resource(run.site, run.shape, run.pilot_node)
        own = [row for row in rows if (row.job_id, row.number) == (run.job_id, run.number)]
        machine = f"{place.ce_name}/{resource(run.site, run.shape, run.node or run.pilot_node).host}"
        seconds, made = run.wall_seconds + (run.resumed_seconds or 0), int(data_bytes.get(run.job_id, 0))
        found[run.job_id] = Usage(seconds, run.memory_mb, place, machine, own, made)
    return found


def _unpacked(row: Any, store: SandboxStore) -> int:
    """The sandbox limit holds for an archive's content, whose size, modulo 4 GiB, gzip puts at the end."""
    end = row.data or b""
    if row.data is None and not row.element:
        with suppress(NotFound), store.open(row.sha256) as file:
            file.seek(max(row.size - _GZIP_SIZE_BYTES, 0), os.SEEK_SET)
            end = file.read()
    return int(max(int.from_bytes(end[-_GZIP_SIZE_BYTES:], "little"), row.size))


class Offer(NamedTuple):
    """0 is unknown or unlimited."""

    seconds: int  # the most that any CE gives a job, as is the next
    memory_mb: int
    slots: int
    has_more_slots: bool


def read_offer(tx: Transaction, match: Filter, queue: Queue, used: Sequence[Resource]) -> Offer:
    """The pilots that ran the probes, which are `used`, stand in if no CE is known to fit just now."""
    needs = queue.needs

    def slots_of(place: Resource) -> int:
        by_memory = place.total.memory_mb / needs.memory_mb if needs.memory_mb else math.inf
        by_gpus = place.total.gpus / needs.gpus if needs.gpus else math.inf
        return int(min(place.total.cores / needs.cores, by_memory, by_gpus))

    ces = [ce for ce in recent_ces(tx) if not match.refusal(queue, ce, ce.total)]
    slots = Counter[str]()
    for pilot in (resource(*row) for row in tx.rows(_RUNNING)):
        if pilot.shape.mode == "pilot" and not match.refusal(queue, pilot, pilot.total):
            slots[pilot.ce_name] += slots_of(pilot)
    slots |= Counter({ce.ce_name: slots_of(ce) for ce in ces if ce.shape.type == "local"})
    lives = [pilot_for(needs, ce).total.seconds for ce in ces] or [each.longest_job_seconds for each in used]
    seconds, memory_mb = max(lives), max(each.total.memory_mb for each in ces or used)
    return Offer(
        int(seconds) if seconds < math.inf else 0,
        int(memory_mb) if memory_mb < math.inf else 0,
        slots.total(),
        any(each.shape.type != "local" for each in ces or used),
    )
