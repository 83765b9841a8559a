"""The one filter that decides whether a queue's jobs may run on a resource, and says why not."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from dirac_wms.core.spec import Needs, NodeGroup
from dirac_wms.db.database import Transaction
from dirac_wms.services.cache import Cache
from dirac_wms.services.queues import Queue
from dirac_wms.services.resources import CeShape, Resource, Room
from dirac_wms.services.sites import Closure, closed_sites

if TYPE_CHECKING:
    from dirac_wms.jdl.evaluation import JobAd, ResourceAd

# The library holds the interpreter's lock while it evaluates, so a slower expression stalls everybody.
SLOW_SECONDS = 0.05
TOO_SLOW = f"Requirements and Rank take more than {SLOW_SECONDS} s to evaluate"


def shortage(needs: Needs, room: Room) -> str:
    """What `room` lacks, or nothing."""
    if needs.cores > room.cores and not needs.node_groups:
        return f"needs {needs.cores} cores, and there are {room.cores}"
    if needs.memory_mb > room.memory_mb:
        return f"needs {needs.memory_mb} MB of memory, and there are {room.memory_mb:.0f}"
    if needs.disk_mb > room.disk_mb:
        return f"needs {needs.disk_mb} MB of disk, and there are {room.disk_mb:.0f}"
    if needs.gpus > room.gpus:
        return f"needs {needs.gpus} GPUs, and there are {room.gpus}"
    if (seconds := needs.wall_seconds or needs.expected_seconds) > room.seconds:
        return f"needs {seconds} s, and {room.seconds:.0f} are left"
    return ""


def take(needs: Needs, room: Room, jobs: int = 1) -> None:
    room.cores -= jobs * needs.cores
    room.memory_mb -= jobs * needs.memory_mb
    room.disk_mb -= jobs * needs.disk_mb
    room.gpus -= jobs * needs.gpus


def jobs_that_fit(needs: Needs, room: Room) -> int:
    pairs = (needs.memory_mb, room.memory_mb), (needs.disk_mb, room.disk_mb), (needs.gpus, room.gpus)
    return int(min([room.cores / needs.cores, *(free / wanted for wanted, free in pairs if wanted)])) or 1


class Filter:
    def __init__(self, ignore_placement: bool) -> None:
        self._ignore_placement = ignore_placement
        self._verdicts: Cache[tuple[Queue, Resource], tuple[str, float]] = Cache(200_000)
        # These match nothing until their jobs have been held.
        self.slow_queues: set[int] = set()
        self.closed: dict[str, Closure] = {}

    def refresh(self, tx: Transaction) -> None:
        """Call it before a round of questions."""
        self.closed = closed_sites(tx)

    def refusal(self, queue: Queue, resource: Resource, room: Room, with_data: bool = True) -> str:
        """Empty if a job of this queue may start in `room` on this resource."""
        if resource.site in self.closed:
            return str(self.closed[resource.site])
        if resource.shape.owners is not None and queue.owner not in resource.shape.owners:
            return f"the CE has no local account for {queue.owner}"
        if queue.needs.node_groups and (reason := _lack_of_nodes(queue.needs.node_groups, resource.shape)):
            return reason
        for elements in queue.needs.storage if with_data else ():
            if resource.storage.isdisjoint(elements):
                return f"its input data is on {' and '.join(elements)}, and none is close"
        return shortage(queue.needs, room) or self._verdict(queue, resource)[0]

    def isolates(self, queue: Queue, resource: Resource) -> bool:
        return resource.shape.isolation != "none"

    def is_on_probation(self, resource: Resource) -> bool:
        return False

    def rank(self, queue: Queue, resource: Resource) -> float:
        return self._verdict(queue, resource)[1]

    def _verdict(self, queue: Queue, resource: Resource) -> tuple[str, float]:
        needs = queue.needs
        if self._ignore_placement:
            return "", 0
        if (reason := _misplacement(needs, resource)) or not (needs.requirements or needs.rank):
            return reason, 0
        if queue.id in self.slow_queues:
            return TOO_SLOW, 0
        if verdict := self._verdicts.get((queue, resource)):
            return verdict
        job, machine = _job_ad(queue), _resource_ad(resource)
        # Twice, because one slow run may have been the garbage collector's.
        for _ in range(2):
            started = time.thread_time()
            verdict = ("", job.rank(machine)) if job.accepts(machine) else ("Requirements is not true", 0)
            if time.thread_time() - started <= SLOW_SECONDS:
                return verdict if job.volatile else self._verdicts.put((queue, resource), verdict)
        self.slow_queues.add(queue.id)
        return TOO_SLOW, 0


def _lack_of_nodes(groups: Sequence[NodeGroup], shape: CeShape) -> str:
    most = shape.max_node_groups if shape.mode == "direct" else 0
    if len(groups) > most:
        return f"needs {len(groups)} groups of nodes, and the CE provides {most}"
    left = {name: kind.nodes for name, kind in shape.node_types.items()}
    # Named types first, then the widest, since any node that suits a wide group suits a narrow one.
    for group in sorted(groups, key=lambda group: (not group.type, -group.processes)):
        wanted = group.nodes
        for name, kind in shape.node_types.items():
            if group.type in ("", name) and kind.cores >= group.processes:
                taken = min(wanted, left[name])
                wanted, left[name] = wanted - taken, left[name] - taken
        if wanted:
            return f"the CE lacks {group.nodes} {group.type or 'more'} nodes with {group.processes} cores"
    return ""


def _misplacement(needs: Needs, resource: Resource) -> str:
    if needs.sites and resource.site not in needs.sites:
        return f"Site allows only {', '.join(needs.sites)}"
    if resource.site in needs.banned_sites:
        return "the site is in BannedSites"
    if needs.ce_name and needs.ce_name not in (resource.ce_name, resource.site):
        return f"CEName is {needs.ce_name}"
    if needs.tags and not resource.tags.issuperset(needs.tags):
        return f"needs the tag {min(set(needs.tags) - resource.tags)}"
    if needs.platform and needs.platform.lower() not in ("any", resource.platform.lower()):
        return f"needs the platform {needs.platform}, and this is {resource.platform or 'unknown'}"
    return ""


# The ClassAd library is loaded when the first job has an expression, which keeps the server's start short.
@lru_cache(maxsize=20_000)
def _job_ad(queue: Queue) -> "JobAd":
    from dirac_wms.jdl.evaluation import job_ad

    return job_ad(queue.needs, {"Owner": queue.owner, "OwnerGroup": queue.group})


@lru_cache(maxsize=20_000)
def _resource_ad(resource: Resource) -> "ResourceAd":
    from dirac_wms.jdl.evaluation import resource_ad

    return resource_ad(resource.attributes)
