"""The reasons that a job can't start on a resource, and those of them that are plain comparisons."""

from collections.abc import Iterator, Sequence
from enum import StrEnum

from dirac_wms.core.spec import Needs, NodeGroup
from dirac_wms.services.matching.platforms import platform_objection
from dirac_wms.services.matching.resources import CeShape, Resource, Room


class RefusalKind(StrEnum):
    CLOSED = "closed"  # the site is banned or draining
    QUARANTINE = "quarantine"
    AVOIDED = "avoided"  # the node has just failed this job
    URL = "url"  # the CE couldn't fetch one that is in the job's InputSandbox
    ACCOUNT = "account"
    BATCH = "batch"  # the batch system refuses such jobs
    NODES = "nodes"
    DATA = "data"
    CORES = "cores"
    MEMORY = "memory"
    DISK = "disk"
    GPUS = "gpus"
    TIME = "time"
    BAN = "ban"  # of the owner
    ISOLATION = "isolation"
    CREDENTIAL = "credential"  # nobody has said that the owner's may go to the site
    CONTAINER = "container"
    FILE_SYSTEM = "file_system"
    CHECKPOINTS = "checkpoints"
    OLD_PILOT = "old_pilot"
    SITE = "site"
    BANNED_SITE = "banned_site"
    CE = "ce"
    TAG = "tag"
    PLATFORM = "platform"
    SORTING = "sorting"  # a new policy reads attributes that the job's queue doesn't tell apart yet
    SLOW = "slow"
    EVALUATING = "evaluating"  # a worker has yet to answer
    PARSING = "parsing"  # a large JDL that this server has yet to read
    REQUIREMENTS = "requirements"
    START = "start"
    PREEMPT = "preempt"


class Refusal(str):
    """Its text is the reason. `uncertain`: a pilot might find there what would lift it."""

    kind: RefusalKind
    uncertain: bool

    def __new__(cls, kind: RefusalKind, text: str, uncertain: bool = False) -> "Refusal":
        made = super().__new__(cls, text)
        made.kind, made.uncertain = kind, uncertain
        return made


def required_seconds(needs: Needs) -> int:
    """A CPUTime that the JDL gives is only a hint, which `cpu_time` weighs."""
    if needs.checkpoints:
        return 0
    return needs.wall_seconds or needs.expected_seconds * needs.time_is_computed


def shortages(needs: Needs, room: Room) -> Iterator[Refusal]:
    if needs.cores > room.cores and not needs.node_groups:
        yield Refusal(RefusalKind.CORES, f"needs {needs.cores} cores, and there are {room.cores}")
    if needs.memory_mb > room.memory_mb:
        yield Refusal(
            RefusalKind.MEMORY, f"needs {needs.memory_mb} MB of memory, and there are {room.memory_mb:.0f}"
        )
    if needs.disk_mb > room.disk_mb:
        yield Refusal(RefusalKind.DISK, f"needs {needs.disk_mb} MB of disk, and there are {room.disk_mb:.0f}")
    if needs.gpus > room.gpus:
        yield Refusal(RefusalKind.GPUS, f"needs {needs.gpus} GPUs, and there are {room.gpus}")
    if (seconds := required_seconds(needs)) > room.seconds:
        yield Refusal(RefusalKind.TIME, f"needs {seconds} s, and {room.seconds:.0f} are left")


def misplacements(needs: Needs, resource: Resource) -> Iterator[Refusal]:
    if needs.file_system:
        declared = [each["name"] for each in resource.shape.file_systems]
        if needs.file_system not in declared:
            has = ", ".join(declared) or "none"
            yield Refusal(
                RefusalKind.FILE_SYSTEM, f"needs the shared file system {needs.file_system}, and has {has}"
            )
    if needs.sites and resource.site not in needs.sites:
        yield Refusal(RefusalKind.SITE, f"Site allows only {_some(needs.sites)}")
    if resource.site in needs.banned_sites:
        yield Refusal(RefusalKind.BANNED_SITE, "the site is in BannedSites")
    if needs.ce_name and needs.ce_name not in (resource.ce_name, resource.site):
        yield Refusal(RefusalKind.CE, f"CEName is {needs.ce_name}")
    if needs.tags and not resource.tags.issuperset(needs.tags):
        yield Refusal(RefusalKind.TAG, f"needs the tag {min(set(needs.tags) - resource.tags)}")
    if needs.platform and (objection := platform_objection(needs, resource)):
        yield Refusal(RefusalKind.PLATFORM, *objection)


def _some(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def lack_of_nodes(groups: Sequence[NodeGroup], shape: CeShape) -> str:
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
