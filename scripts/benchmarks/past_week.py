"""Writes a week of ended jobs straight into a stopped server's database, as running them would take hours."""

import hashlib
import json
import random
import time
from collections import Counter, defaultdict

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Phase, Progress, parent_state
from dirac_wms.core.states import State
from dirac_wms.db import tables
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.tables.summary_tables import job_samples
from dirac_wms.services.jobdb.counts import replace_rows
from dirac_wms.services.jobdb.jobs import Job, as_row
from dirac_wms.services.jobdb.parents import progress_row
from dirac_wms.services.monitoring.owner_counts import SPANS

OWNERS = {"ana": "atlas", "bruno": "atlas", "chen": "cms", "dara": "cms", "emil": "lhcb", "farah": "lhcb"}
SITES = {"cern": 30, "in2p3": 22, "gridka": 18, "ral": 14, "nikhef": 10, "pic": 6}
CAUSES = {
    "Exited with code 1": 50,
    "Stopped for using more than its 2000 MB of memory": 24,
    "Stopped after its wall time of 2 h": 14,
    "Ended by the signal SIGSEGV": 8,
    "The output file histograms.root is missing": 4,
}
CAMPAIGN, JOBS_A_PILOT = 2000, 30
HOUR, WEEK = 3600, 6.7 * 86400
_NODE = {"total": {"cores": 8, "memory_mb": 16000, "disk_mb": 100_000, "gpus": 0}, "attributes": {}}


class PastWeek:
    """Job 1 must be a lone job and job 2 a campaign of CAMPAIGN, whose descriptions the others share."""

    def __init__(self, database: Database) -> None:
        self._database, self._dice, self._now = database, random.Random(1), time.time()
        self._rows: dict[sa.Table, list[tuple]] = defaultdict(list)
        self._ended: list[tuple[float, str, str]] = []
        self._pilots: dict[str, int] = {}
        database.read(self._read)

    def _read(self, tx: Transaction) -> None:
        self._job, self._step = counter(tx, "job"), counter(tx, "history")
        self._pilot = tx.scalar(sa.select(sa.func.max(tables.pilots.c.id))) or 0
        self._shape = tx.scalar(sa.select(tables.ces.c.shape))
        self._descriptions = tx.rows(sa.select(tables.descriptions))

    def write(self, jobs: int, waiting: int) -> None:
        """A quarter are lone jobs, which come between the campaigns."""
        rounds = max(1, jobs * 3 // 4 // CAMPAIGN)
        for number in range(rounds):
            start = self._now - 9 * HOUR - (WEEK - 9 * HOUR) * (1 - (number + 1) / rounds)
            self._campaign(start, number)
            for _ in range(jobs // rounds - CAMPAIGN):
                owner = self._dice.choice(list(OWNERS))
                name, group = f"fit-{self._job % 9973}", f"scan-{owner}-{number // 10}"
                self._run(self._new(owner, name, start, "Analysis", group), list(SITES), model=1)
            self._database.write(self._save)
            self._rows.clear()
        self._database.write(lambda tx: replace_rows(tx, job_samples, list(self._samples(waiting))))

    def _save(self, tx: Transaction) -> None:
        for table, rows in self._rows.items():
            tx.insert_tuples(table, [row + (None,) * (len(table.c) - len(row)) for row in rows])
        for name, value in (("job", self._job), ("history", self._step), ("noted", self._step)):
            set_counter(tx, name, value)

    def _new(self, owner: str, name: str, at: float, job_type: str, group: str, parent: int = 0) -> Job:
        self._job += 1
        place, listed = (self._job - parent - 1, None) if parent else (0, group)
        return Job(self._job, "job", parent, place, owner, OWNERS[owner], name, job_type, group, listed, at)

    def _campaign(self, start: float, number: int) -> None:
        owner, group = list(OWNERS)[int(6 * self._dice.random() ** 1.6)], f"production-{number // 20}"
        parent = self._new(owner, f"sim-{number}", start, "Simulation", group)
        sites, ended = self._dice.sample(list(SITES), 4), []
        for place in range(CAMPAIGN):
            ended.append(self._new(owner, f"sim-{number}-{place}", start, "Simulation", group, parent.id))
            self._run(ended[-1], sites)
        progress = Progress(parent.id, parent.id + 1, CAMPAIGN, CAMPAIGN, created=CAMPAIGN, phase=Phase.SPLIT)
        progress.counts = Counter(job.state for job in ended)
        self._rows[tables.progress].append(progress_row(progress))
        failed = {job.minor_status: job.id for job in ended if job.state is State.FAILED}
        for cause, job_id in failed.items():
            count, sha256 = sum(job.minor_status == cause for job in ended), hashlib.sha256(cause.encode())
            self._rows[tables.causes].append((parent.id, sha256.hexdigest(), count, cause, job_id))
        parent.kind, (parent.state, parent.minor_status) = "parent", parent_state(progress)
        self._add(parent, start + 8 * HOUR, model=2)

    def _run(self, job: Job, sites: list[str], model: int = 0) -> None:
        dice = self._dice
        (site,) = dice.choices(sites, [SITES[name] for name in sites])
        began, wall = job.submitted_at + dice.uniform(10, 6 * HOUR), dice.uniform(60, 2 * HOUR)
        cause = dice.choices(list(CAUSES), CAUSES.values())[0] if dice.random() < 0.06 else ""
        job.state, job.minor_status = (State.FAILED, cause) if cause else (State.OUTPUTREADY, "Succeeded")
        job.site, job.attempts, job.exit_code = f"{site}/batch", 1, int(bool(cause))
        if site not in self._pilots or dice.random() < 1 / JOBS_A_PILOT:
            self._new_pilot(site, began)
        outcome, times = "failed" if cause else "succeeded", (began, began, began + wall)
        attempt = (job.id, 1, "", self._pilots[site], None, 1, 1, False, *times, outcome, cause)
        self._rows[tables.attempts].append(attempt)
        self._rows[tables.results].append((job.id, 1, job.exit_code, wall, wall * dice.uniform(0.8, 1), 1500))
        self._ended.append((began + wall, job.owner, job.state.value))
        self._add(job, began + wall, model)

    def _add(self, job: Job, ended_at: float, model: int) -> None:
        job.updated_at = ended_at
        self._rows[tables.jobs].append(as_row(job))
        self._rows[tables.descriptions] += (
            (job.id, *row[1:]) for row in self._descriptions if row[0] == model
        )
        for attempt, state, why, at in (
            (0, "Ready", "Accepted", job.submitted_at),
            (0, "Waiting", "In a queue", job.submitted_at),
            (job.attempts, job.state.value, job.minor_status, ended_at),
        ):
            self._step += 1
            self._rows[tables.history].append((self._step, job.id, attempt, state, why, "Pilot", at))

    def _new_pilot(self, site: str, at: float) -> None:
        self._pilot = self._pilots[site] = number = self._pilot + 1
        node = json.dumps({"host": f"wn{number % 400:03}.{site}.example", **_NODE})
        values = {"id": number, "sha256": f"{number:064x}", "token_id": 1, "site": site, "ce": "batch"}
        values |= {"shape": self._shape, "state": "ended", "batch_id": str(4_100_000 + number), "node": node}
        values |= {"sequence": 1, "created_at": at - 60, "started_at": at, "lease_seconds": 0}
        values |= {"ended_at": min(at + 4.5 * HOUR, self._now), "reason": "It had no more work"}
        self._rows[tables.pilots].append(tuple(map(values.get, tables.pilots.c.keys())))

    def _samples(self, waiting: int):
        """What the sampler would have saved: the jobs that had ended, and those about to."""
        for step, steps in SPANS.values():
            newest, by_slot = int(self._now // step), defaultdict(Counter)
            for at, owner, state in self._ended:
                for who in ("", owner):
                    by_slot[max(int(at // step), newest - steps), who][state] += 1
            for who in ("", *OWNERS):
                so_far = Counter()
                for slot in range(newest - steps + 1, newest):
                    so_far += by_slot[slot - 1, who]
                    soon = sum(by_slot[slot + n, who].total() for n in range(max(1, HOUR // step)))
                    states = {**so_far, "Running": soon, "Waiting": waiting // (6 if who else 1) + 5 * soon}
                    yield {"step": step, "slot": slot, "owner": who, "data": json.dumps(states)}
