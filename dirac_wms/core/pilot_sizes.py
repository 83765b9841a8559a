"""What a pilot asks of a batch system for a job, and how long a job it can take."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

import msgspec

from dirac_wms.core.limits import QUANTITY

# What a batch job asks for if neither its site nor its job says.
DEFAULT_WALL_SECONDS = 24 * 3600
USUAL_CORE_MEMORY_MB = 2048
_LEAST_DISK_MB = 1024
_START_AND_LEAVE_SECONDS = 30

Amount = Annotated[int, msgspec.Meta(ge=0, le=QUANTITY)]
ResourceName = Literal["cores", "memory_mb", "disk_mb", "gpus"]
RESOURCE_NAMES: tuple[ResourceName, ...] = ("cores", "memory_mb", "disk_mb", "gpus")
# Of each resource, the most that a batch job's amount times its minutes of wall time may be.
ResourceMinutes = tuple[tuple[ResourceName, Annotated[int, msgspec.Meta(ge=1)]], ...]


class Size(msgspec.Struct, frozen=True):
    """Memory or disk of 0 isn't asked for."""

    cores: Annotated[int, msgspec.Meta(ge=1, le=QUANTITY)] = 1
    memory_mb: Amount = 0
    disk_mb: Amount = 0
    gpus: Amount = 0

    def __str__(self) -> str:
        parts = [
            f"{self.cores} core{'s' * (self.cores > 1)}",
            self.memory_mb and f"{self.memory_mb} MB of memory",
            self.disk_mb and f"{self.disk_mb} MB of disk",
            self.gpus and f"{self.gpus} GPU{'s' * (self.gpus > 1)}",
        ]
        return ", ".join(part for part in parts if part)

    def replacing(self, amounts: Mapping[ResourceName, int]) -> "Size":
        return Size(*(amounts.get(name, getattr(self, name)) for name in RESOURCE_NAMES))


class Sizing(msgspec.Struct, frozen=True):
    """How a batch CE sizes its pilots."""

    # For a job that states no need. It has what the site has set, which is the same for every pilot.
    default: Size = Size()
    # The resources that follow the waiting jobs, each with the most that a node has, or 0 if that is unknown.
    follows: tuple[tuple[ResourceName, Amount], ...] = ()
    # A pilot that asks for memory has at least this for each core, since jobs that state none run there too.
    core_memory_mb: Amount = USUAL_CORE_MEMORY_MB
    resource_minutes: ResourceMinutes = ()


class Choices(NamedTuple):
    usual: Size
    if_refused: tuple[Size, ...]
    if_granted_less: Size


@lru_cache(maxsize=20_000)
def sizes_for(sizing: Sizing, job: Size) -> Choices:
    """None is larger than the largest node, so a job that needs more fits none of them."""
    most, default = dict(sizing.follows), sizing.default

    def within(**amounts: int) -> Size:
        return default.replacing({name: min(amounts[name], most[name] or QUANTITY) for name in most})

    # Where the site has set the cores or the GPUs, the rest is for as many such jobs as those hold.
    set_by_site = [default.cores // job.cores] * ("cores" not in most)
    if job.gpus:
        set_by_site.append(1 if "gpus" in most else default.gpus // job.gpus)
    jobs = max(min(set_by_site, default=1), 1)
    cores = within(cores=step_up(jobs * job.cores), memory_mb=0, disk_mb=0, gpus=0).cores
    memory_mb = jobs * job.memory_mb
    if not most.get("memory_mb"):
        # It may wait for ever for a node that doesn't exist, so only one job's need goes beyond the usual.
        memory_mb = min(memory_mb, max(job.memory_mb, cores * USUAL_CORE_MEMORY_MB))
    least_mb = cores * sizing.core_memory_mb
    memory_mb = job.memory_mb and (least_mb if memory_mb <= least_mb else step_up(memory_mb))
    disk_mb = job.disk_mb and step_up(max(jobs * job.disk_mb, _LEAST_DISK_MB))
    usual = within(cores=cores, memory_mb=memory_mb, disk_mb=disk_mb, gpus=job.gpus)
    # A limit of the site's may lie between the job's need and the rounded size.
    close = within(
        cores=job.cores, memory_mb=round_up(job.memory_mb), disk_mb=round_up(job.disk_mb), gpus=job.gpus
    )
    # A system that knows of no memory may refuse every request for it.
    plain = [close.replacing({"memory_mb": 0})] if most.get("memory_mb") == 0 else []
    larger = within(cores=cores, memory_mb=step_up(memory_mb + 1), disk_mb=disk_mb, gpus=job.gpus)
    return Choices(usual, (close, *plain), larger)


def step_up(number: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    step = 1 << max(number.bit_length() - 2, 0)
    return math.ceil(number / step) * step


def round_up(number: int) -> int:
    """By under 7%, and never past a round number of either kind, where limits tend to lie."""
    steps = (10 ** max(len(str(number)) - 2, 0), 1 << max(number.bit_length() - 5, 0))
    return min(-(-number // step) * step for step in steps)


def wall_within(limits: ResourceMinutes, size: Size, seconds: int) -> int:
    """As much of that wall time as a batch job of this size may ask for. 0 is no limit, in both."""
    allowed = [60 * max(minutes // amount, 1) for name, minutes in limits if (amount := getattr(size, name))]
    return min(filter(None, (seconds, *allowed)), default=0)


def lifetime_seconds(wall: int) -> int:
    """The batch system's clock starts before the site's set-up script, and the pilot's only after it."""
    return wall - min(120, wall // 10)


def longest_job_seconds(life_seconds: float) -> int:
    """A pilot needs some of its life to start and to leave. A life of 0 has no limit, and gives 0."""
    return math.ceil(life_seconds - min(_START_AND_LEAVE_SECONDS, life_seconds / 5))
