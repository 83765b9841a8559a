"""What a CE or a pilot offers, as matching sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

import msgspec

from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import NAME_CHARACTERS, QUANTITY
from dirac_wms.core.pilot_sizes import Size, Sizing, lifetime_seconds, longest_job_seconds, wall_within
from dirac_wms.wire.messages import Attribute, Node
from dirac_wms.wire.shared import FileSystem
from dirac_wms.wire.startup import MAX_WALLTIME
from dirac_wms.wire.trust import EVERYBODY, is_trusted

Quantity = Annotated[int, msgspec.Meta(ge=0, le=QUANTITY)]
# What the Glue names say of a CE that has no time limit.
_UNLIMITED_MINUTES = 999_999_999
_MEASURED = frozenset({"model", "cpu", "platform", "system", "hasapptainer"})
# These start the reason of a pilot that is in a batch system's queue.
WAITS_PREFIX, OVERDUE_PREFIX, STUCK_PREFIX = "It waits: ", "It is overdue: ", "It can't start: "


class PilotState(StrEnum):
    SUBMITTED = "submitted"  # it hasn't called yet
    RUNNING = "running"
    SILENT = "silent"  # its lease ran out; it may still come back
    ENDED = "ended"


class NodeType(msgspec.Struct, frozen=True):
    nodes: Quantity
    cores: Quantity  # on each


class RefusedRequest(msgspec.Struct, frozen=True):
    """What a direct CE's batch system refuses just now."""

    owner: str
    cores: int
    memory_mb: int
    disk_mb: int
    gpus: int
    wall_seconds: int
    reason: str


class RefusedSize(msgspec.Struct, frozen=True):
    """A size of pilot that a CE's batch system refuses just now, or leaves stuck in its queue."""

    size: Size
    reason: str


class Spares(msgspec.Struct, frozen=True):
    """So many pilots are to queue beyond what the jobs fill, since earlier ones of that size are overdue."""

    size: Size | None
    pilots: Quantity


class CeShape(msgspec.Struct, frozen=True):
    """A CE as its agent describes it. The resources are one pilot's most, or in direct mode one job's."""

    name: str
    type: str = "local"
    available: bool = True
    cores: Annotated[int, msgspec.Meta(ge=1, le=QUANTITY)] = 1
    memory_mb: Quantity = 0
    disk_mb: Quantity = 0
    gpus: Quantity = 0
    seconds: Annotated[float, msgspec.Meta(ge=0, le=QUANTITY)] = 0
    tags: list[str] = []
    platform: str = ""
    attributes: dict[str, Attribute] = {}
    storage_elements: list[str] = []  # those that are close to it
    reason: str = ""  # why it isn't available
    mode: Literal["pilot", "direct"] = "pilot"
    node_types: dict[str, NodeType] = {}
    max_node_groups: Quantity = 0
    owners: list[str] | None = None
    refusals: Annotated[list[RefusedRequest], msgspec.Meta(max_length=100)] = []
    sizing: Sizing | None = None  # with none, every pilot has all of the resources above
    refused_sizes: Annotated[list[RefusedSize], msgspec.Meta(max_length=100)] = []
    # Only the demand goes by these three, so they aren't stored.
    full_sizes: Annotated[list[Size], msgspec.Meta(max_length=100)] = []  # it takes no more of them for now
    spares: Annotated[list[Spares], msgspec.Meta(max_length=100)] = []
    full_at: Quantity = 0  # its max_pilots, while nothing else keeps it from taking a pilot
    size: Size | None = None  # in the server's copy for one pilot: what that asks for
    # The site's policy. A change to the first three reaches pilots that already run.
    start: str = ""
    preempt: str = ""
    banned_users: list[str] = []
    isolation: Literal["auto", "namespaces", "bubblewrap", "landlock", "sudo", "none"] = "none"
    require_isolation: bool = False
    trusted_owners: Annotated[list[str], msgspec.Meta(max_length=10_000)] | None = None
    isolation_fault: str = ""  # in direct mode: why a worker has just failed to confine a job
    file_systems: list[FileSystem] = []
    pilot_level: int = 0  # of the pilots that its agent sends
    agent_started_at: float = 0
    started_by: str = ""  # the person whose own login started its agent

    def as_offered_by(self, caller: Caller) -> "CeShape":
        """With what the token decides. A CE that names no trusted owners trusts an operator who offers it."""
        trusted = self.trusted_owners
        if trusted is None:
            trusted = sorted({caller.person} - {"", EVERYBODY})
        return msgspec.structs.replace(self, trusted_owners=trusted, started_by=caller.person, size=None)

    @property
    def asked(self) -> Size:
        return self.size or Size(self.cores, self.memory_mb, self.disk_mb, self.gpus)

    @property
    def is_doctors(self) -> bool:
        """`doctor` registers a CE of its own for its trial pilot, which admits nobody."""
        return self.mode == "pilot" and self.owners == []

    def seconds_of(self, size: Size) -> float:
        """The longest job of such a pilot, which the batch system may allow less time than a small one."""
        if self.sizing and (wall := wall_within(self.sizing.resource_minutes, size, 0)):
            return min(self.seconds or QUANTITY, longest_job_seconds(lifetime_seconds(wall)))
        return self.seconds

    def follows(self, resource_name: str) -> bool:
        """Whether its pilots ask for as much of that as the waiting jobs need."""
        return self.sizing is not None and resource_name in dict(self.sizing.follows)

    def trusts(self, owner: str) -> bool:
        return not self.require_isolation and is_trusted(owner, self.trusted_owners or ())


@dataclass(slots=True)
class Room:
    """What is free, or what there is in all."""

    cores: int
    memory_mb: float
    disk_mb: float
    gpus: int
    seconds: float


class Sighting(NamedTuple):
    """What a recent pilot of a CE found."""

    node: str  # as JSON
    asked: Size
    is_latest: bool  # it runs, or none does
    same_life: bool  # the CE advertised as much time then as now
    same_agent: bool  # which hasn't been started again since


@dataclass(frozen=True, slots=True, eq=False)
class Resource:
    """A class of resources. Equal descriptions give the same object, so verdicts are cached by identity."""

    site: str
    ce_name: str  # site/ce
    host: str
    tags: frozenset[str]
    platform: str
    storage: frozenset[str]
    shape: CeShape
    total: Room
    attributes: dict[str, Attribute]
    expressions: dict[str, str]  # as ClassAd text
    node: str  # site/host, or empty unless it is one pilot's
    unseen: bool  # no pilot has said what the workers have
    pilot_level: int = 0
    isolation_fault: str = ""  # why it can't confine a payload, if that is known
    # For a CE's next pilot: what it would be on the known nodes that advertise something else.
    alternatives: tuple["Resource", ...] = ()
    # For a CE whose pilots have no one size. The filter then judges the pilot that a job would be sent.
    sizing: Sizing | None = None
    sightings: tuple[Sighting, ...] = ()
    size_refusal: str = ""  # why the batch system starts no pilot of this size

    @property
    def life_seconds(self) -> float:
        """A pilot's batch system or scripts may have given it less than its CE's settings do."""
        own = self.attributes.get(MAX_WALLTIME) if self.host else None
        if isinstance(own, int | float) and own > 0:
            return min(self.total.seconds, own)
        return self.total.seconds

    @property
    def longest_job_seconds(self) -> float:
        """That it could take as it started."""
        life = self.life_seconds
        return longest_job_seconds(life) if life < self.total.seconds else life


def node_name(site: str, host: str) -> str:
    return f"{site}/{host}"[:NAME_CHARACTERS]


def account_name(node: str, owner: str) -> str:
    """What is quarantined when a node can't start the jobs of one owner, and may start others'."""
    return f"{node}:{owner}"[:NAME_CHARACTERS]


@lru_cache(maxsize=20_000)
def resource(site: str, shape_text: str, node_json: str = "") -> Resource:
    """A CE's next pilot or, with `node_json`, one that has seen its node."""
    shape = msgspec.json.decode(shape_text, type=CeShape)
    if shape.size:
        shape = msgspec.structs.replace(shape, seconds=shape.seconds_of(shape.size))
    unlimited = float("inf")
    asked = shape.asked
    total = Room(
        asked.cores,
        asked.memory_mb or unlimited,
        asked.disk_mb or unlimited,
        asked.gpus,
        shape.seconds or unlimited,
    )
    host, found, expressions, given = "", {}, {}, shape.attributes
    level = shape.pilot_level
    if node_json:
        node = msgspec.json.decode(node_json, type=Node)
        host, found = node["host"], node["attributes"]
        expressions = node.get("expressions", {})
        # Scripts come after the CE's settings, and what the pilot measures comes before them.
        overruled = {name.lower() for name in (*node.get("withdrawn", ()), *expressions, *found)} - _MEASURED
        given = {name: value for name, value in given.items() if name.lower() not in overruled}
        if shape.mode == "pilot":
            total = Room(**node["total"], seconds=total.seconds)
            # With no host it stands for the next pilot, which is of the agent's release.
            level = node.get("level", 0) if host else level
    platform = shape.platform or str(found.get("Platform", ""))
    ce_name = f"{site}/{shape.name}"
    memory_mb = shape.memory_mb if total.memory_mb == unlimited else int(total.memory_mb)
    minutes = int(shape.seconds // 60) or _UNLIMITED_MINUTES
    attributes: dict[str, Attribute] = {
        "Type": "machine",
        "Platform": platform,
        "Tags": shape.tags,
        "CloseSE": shape.storage_elements,
        "NumberOfProcessors": total.cores,
        "Cpus": total.cores,
        "Memory": memory_mb,
        "Disk": shape.disk_mb if total.disk_mb == unlimited else int(total.disk_mb),
        "GPUs": total.gpus,
        "TTL": int(shape.seconds) or QUANTITY,
        **({"GLIDEIN_MaxMemMBs": memory_mb} if memory_mb else {}),
        "GlueCEStateStatus": "Production",
        "GlueCEStateEstimatedResponseTime": 0,
        "GlueCEStateFreeCPUs": total.cores,
        "GlueCEInfoTotalCPUs": total.cores,
        "GlueCEInfoHostName": site,
        "GlueCEInfoLRMSType": shape.type,
        "GlueCEPolicyMaxWallClockTime": minutes,
        "GlueCEPolicyMaxCPUTime": minutes,
        "GlueHostMainMemoryRAMSize": memory_mb,
        "GlueHostArchitectureSMPSize": total.cores,
        "GlueHostApplicationSoftwareRunTimeEnvironment": shape.tags,
        **({"Machine": host} if host else {}),
        **found,
        **given,
        # The token decides these, so nothing that the site advertises replaces them.
        "Site": site,
        "GLIDEIN_Site": site,
        "CEName": ce_name,
        "CE": ce_name,
        "GlueCEUniqueID": ce_name,
    }
    # ClassAd names ignore case, so the last spelling of each name wins.
    attributes = dict({name.lower(): (name, value) for name, value in attributes.items()}.values())
    tags, storage = frozenset(tag.lower() for tag in shape.tags), frozenset(shape.storage_elements)
    is_pilot = shape.mode == "pilot"
    whereabouts = (node_name(site, host) if host and is_pilot else "", is_pilot and not node_json)
    offer = (tags, platform, storage, shape, total, attributes, expressions)
    return Resource(
        site,
        ce_name,
        host,
        *offer,
        *whereabouts,
        level,
        _isolation_fault(shape, found),
        sizing=shape.sizing if is_pilot and not (shape.size or host) else None,
        size_refusal=next((each.reason for each in shape.refused_sizes if each.size == shape.size), ""),
    )


def shape_json(shape: CeShape) -> str:
    return msgspec.json.encode(shape, order="sorted").decode()


def _isolation_fault(shape: CeShape, found: Mapping[str, Attribute]) -> str:
    if shape.isolation == "none":
        return "The CE's isolation.method is none"
    if found.get("Isolation") == "none":
        return str(found.get("IsolationFault", "No method works there"))
    return shape.isolation_fault


KnownCes = Sequence[tuple[str, CeShape]]
