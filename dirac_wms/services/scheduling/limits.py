"""Limits on the jobs and cores that are leased at once. Matching, demand and `why` all ask an Allowance."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from typing import NamedTuple

from dirac_wms.services.jobdb.queues import Queue

UNLIMITED = sys.maxsize


class Limit(NamedTuple):
    """It covers the jobs that agree with all of its names that aren't empty."""

    group: str = ""
    owner: str = ""
    site: str = ""
    job_type: str = ""
    max_jobs: int | None = None
    max_cores: int | None = None
    parent_id: int = 0  # for a parent's own MaxRunning

    def holds(self, load: "Load") -> bool:
        return (self.max_jobs is None or load.jobs <= self.max_jobs) and (
            self.max_cores is None or load.cores <= self.max_cores
        )

    def __str__(self) -> str:
        if self.parent_id:
            return f"the MaxRunning of job {self.parent_id}"
        names = zip(("group", "owner", "site", "job type"), self[:4], strict=True)
        return "the limit for " + " and ".join(f"{what} {name}" for what, name in names if name)


class Load(NamedTuple):
    jobs: int = 0
    cores: int = 0

    def plus(self, jobs: int, cores_each: int) -> "Load":
        return Load(self.jobs + jobs, self.cores + jobs * cores_each)


_IDLE = Load()


class Limits:
    """The limits in force, and what counts against each."""

    def __init__(self, limits: Iterable[Limit]) -> None:
        self.all = list(limits)
        self.names_sites = any(limit.site for limit in self.all)
        self.loads: dict[Limit, Load] = {}
        self._by_scope: dict[tuple[str, ...], list[Limit]] = defaultdict(list)
        self._by_queue: dict[Queue, dict[str, list[Limit]]] = {}
        for limit in self.all:
            self._by_scope[limit.group, limit.owner, limit.job_type.lower()].append(limit)

    def by_site(self, queue: Queue) -> dict[str, list[Limit]]:
        """Those that cover this queue. The empty name has those that hold everywhere."""
        found = self._by_queue.get(queue)
        if found is None:
            found, needs = {}, queue.needs
            for scope in sorted(
                set(product(("", queue.group), ("", queue.owner), ("", needs.job_type.lower())))
            ):
                for limit in self._by_scope.get(scope, ()):
                    found.setdefault(limit.site, []).append(limit)
            if needs.max_running:
                found.setdefault("", []).append(Limit(max_jobs=needs.max_running, parent_id=needs.parent_id))
            self._by_queue[queue] = found
        return found

    def covering(self, queue: Queue, site: str) -> list[Limit]:
        by_site = self.by_site(queue)
        if not by_site:
            return []
        return by_site.get("", []) + (by_site.get(site, []) if site else [])

    def count(self, queue: Queue, site: str, jobs: int) -> None:
        """Against the limits that name just this site."""
        for limit in self.by_site(queue).get(site, ()):
            self.loads[limit] = self.loads.get(limit, _IDLE).plus(jobs, queue.needs.cores)


class Allowance:
    """What the limits leave, as jobs are counted off. It changes nothing outside itself."""

    def __init__(self, limits: Limits, pending: Mapping[tuple[Queue, str], int]) -> None:
        """`pending` is, by queue and site, how many more jobs are leased than `limits` has counted."""
        self._limits = limits
        self.covering = limits.covering
        self._loads: dict[Limit, Load] = {}
        for (queue, site), jobs in pending.items():
            self.take(queue, site, jobs)

    def load(self, limit: Limit) -> Load:
        return self._loads.get(limit) or self._limits.loads.get(limit, _IDLE)

    def jobs_left(self, queue: Queue, site: str) -> int:
        covering = self.covering(queue, site)
        return min([self._left(limit, queue) for limit in covering]) if covering else UNLIMITED

    def in_the_way(self, queue: Queue, site: str) -> list[Limit]:
        return [limit for limit in self.covering(queue, site) if not self._left(limit, queue)]

    def take(self, queue: Queue, site: str, jobs: int = 1) -> None:
        for limit in self.covering(queue, site):
            self._loads[limit] = self.load(limit).plus(jobs, queue.needs.cores)

    def kept(self, limit: Limit) -> Load:
        """What has been counted off here, beyond what is leased."""
        now, leased = self.load(limit), self._limits.loads.get(limit, _IDLE)
        return Load(now.jobs - leased.jobs, now.cores - leased.cores)

    def is_worth_a_wait(self, queue: Queue, site: str) -> bool:
        """Not if a limit is too low for the job, or has been set below what runs and so frees nothing yet."""
        return all(
            limit.holds(Load(1, queue.needs.cores)) and limit.holds(self._limits.loads.get(limit, _IDLE))
            for limit in self.covering(queue, site)
        )

    def must_wait(self, queue: Queue, site: str) -> bool:
        """Whether it has no room now, and will have when other jobs end."""
        return not self.jobs_left(queue, site) and self.is_worth_a_wait(queue, site)

    def could_follow(self, leased: Queue, queue: Queue, site: str) -> bool:
        """Whether the end of one job of `leased` there is enough for the limits to admit one of `queue`."""
        freed, is_wider = self.covering(leased, site), queue.needs.cores > leased.needs.cores
        return all(
            limit in freed and not (is_wider and limit.max_cores is not None)
            for limit in self.in_the_way(queue, site)
        )

    def save_up(self, queue: Queue, site: str) -> None:
        """Keeps narrower jobs from taking the cores that come free under a limit, until there are enough."""
        for limit in self.saving_up(queue, site):
            self._loads[limit] = self.load(limit).plus(1, queue.needs.cores)

    def saving_up(self, queue: Queue, site: str) -> list[Limit]:
        """The limits in its way, if it lacks nothing but cores that will come free under them."""
        blocking = self.in_the_way(queue, site)
        return blocking if all(self._lacks_only_cores(limit, queue) for limit in blocking) else []

    def goes_before(self, rival: Queue, queue: Queue, site: str) -> bool:
        """Whether the limits let `rival` keep `queue` waiting there, when it is the rival's turn."""
        if self.jobs_left(rival, site):
            return True
        return not set(self.saving_up(rival, site)).isdisjoint(self.covering(queue, site))

    def _lacks_only_cores(self, limit: Limit, queue: Queue) -> bool:
        has_jobs = limit.max_jobs is None or self.load(limit).jobs < limit.max_jobs
        return has_jobs and queue.needs.cores <= (limit.max_cores or 0)

    def _left(self, limit: Limit, queue: Queue) -> int:
        jobs, cores = self.load(limit)
        left = UNLIMITED if limit.max_jobs is None else limit.max_jobs - jobs
        if limit.max_cores is not None:
            left = min(left, (limit.max_cores - cores) // queue.needs.cores)
        return max(left, 0)
