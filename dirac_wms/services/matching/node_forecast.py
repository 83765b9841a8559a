"""A CE's next pilot: the size that a job calls for, and what it is likely to find, which no agent knows."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import msgspec
import sqlalchemy as sa

from dirac_wms.core.limits import QUANTITY
from dirac_wms.core.pilot_sizes import ResourceName, Size, longest_job_seconds, sizes_for
from dirac_wms.core.spec import Needs
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import ces, pilots
from dirac_wms.db.tables.startup_tables import pilot_sets
from dirac_wms.services.matching.refusals import required_seconds, shortages
from dirac_wms.services.matching.resources import (
    CeShape,
    PilotState,
    Resource,
    Sighting,
    resource,
    shape_json,
)
from dirac_wms.wire.messages import Attribute, Node
from dirac_wms.wire.startup import FAULT_ATTRIBUTE, MAX_WALLTIME

# Workers change, so after this long with no pilot another is worth sending.
_MEMORY_SECONDS = 6 * 3600
_NODES = 20
_RECENT_CE_SECONDS = 3600
# In Requirements, where MinRAM ends up too.
_LEAST_MEMORY = re.compile(
    r"\b(?:other|target)\.(?:Memory|GlueHostMainMemoryRAMSize|GLIDEIN_MaxMemMBs) >(=?) (?:my\.)?(\w+)", re.I
)
# A pilot from before the latest start-up files says nothing of what those will advertise.
_PUBLISHED = (
    sa.select(sa.func.coalesce(sa.func.max(pilot_sets.c.published_at), 0))
    .where(sa.or_(pilot_sets.c.site == "", pilot_sets.c.site == sa.bindparam("at")))
    .scalar_subquery()
)
_NEWEST = (
    sa.select(
        pilots.c.node,
        pilots.c.shape,
        pilots.c.ended_at,
        (pilots.c.created_at >= _PUBLISHED).label("is_current"),
    )
    .where(pilots.c.state == sa.bindparam("in_state"), pilots.c.site == sa.bindparam("at"))
    .where(pilots.c.ce == sa.bindparam("name"))
    .order_by(pilots.c.id.desc())
    .limit(_NODES)
)


def expected(tx: Transaction, site: str, shape_text: str) -> Resource:
    """A CE's next pilot, on the best of the nodes that its running or latest pilots have described.

    Otherwise a job that no worker fits would call for one idle pilot after another, and a job that needs
    what only a script can advertise would call for none.
    """
    bare = resource(site, shape_text)
    if bare.shape.mode != "pilot":
        return bare
    seen = _sightings(tx, bare, PilotState.RUNNING, True)
    # The last pilot of some size may have left, while others run.
    if not seen or (bare.sizing and bare.sizing.follows):
        seen += _sightings(tx, bare, PilotState.ENDED, not seen)
    return _forecast(bare, tuple(dict.fromkeys(seen))) if seen else bare


def recent_ces(tx: Transaction) -> list[Resource]:
    """The next pilot of each CE whose agent calls, or may only be restarting."""
    rows = tx.rows(sa.select(ces).where(ces.c.seen_at > tx.now - _RECENT_CE_SECONDS))
    return [expected(tx, row.site, row.shape) for row in rows]


def pilot_for(needs: Needs, ce: Resource) -> Resource:
    """The pilot that this CE would send for such a job, which may still not fit it."""
    if not ce.sizing:
        return ce
    seconds = required_seconds(needs) if ce.sizing.resource_minutes else 0
    return _pilot_for(ce, needs.cores, memory_wanted_mb(needs), needs.disk_mb, needs.gpus, seconds)


def memory_wanted_mb(needs: Needs) -> int:
    """Its Memory, or more if its Requirements ask for a resource that has more."""
    return max(needs.memory_mb, _required_mb(needs.requirements, needs.attributes))


@lru_cache(maxsize=2000)
def _required_mb(requirements: str, attributes: tuple[tuple[str, str], ...]) -> int:
    own, least_mb = {name.lower(): text for name, text in attributes}, 0
    for or_equal, word in _LEAST_MEMORY.findall(requirements):
        if re.fullmatch(r"[0-9]{1,9}", amount := own.get(word.lower(), word)):
            least_mb = max(least_mb, int(amount) + (not or_equal))
    return least_mb


@lru_cache(maxsize=20_000)
def _pilot_for(ce: Resource, cores: int, memory_mb: int, disk_mb: int, gpus: int, seconds: int) -> Resource:
    def serves(pilot: Resource) -> bool:
        return not pilot.size_refusal and not any(shortages(needs, pilot.total))

    assert ce.sizing
    needs = Needs(cores, memory_mb, disk_mb, gpus, seconds)
    choices = sizes_for(ce.sizing, Size(cores, memory_mb, disk_mb, gpus))
    if serves(usual := of_size(ce, choices.usual)):
        return usual
    # A smaller pilot may also be allowed more time.
    is_too_large = usual.size_refusal or seconds > usual.total.seconds
    others = choices.if_refused if is_too_large else (choices.if_granted_less,)
    return next(filter(serves, (of_size(ce, size) for size in others)), usual)


@lru_cache(maxsize=2000)
def of_size(ce: Resource, size: Size) -> Resource:
    refused = [each for each in ce.shape.refused_sizes if each.size == size]
    bare = resource(ce.site, shape_json(msgspec.structs.replace(ce.shape, size=size, refused_sizes=refused)))
    # Nodes with GPUs advertise what others don't.
    is_mixed = ce.shape.follows("gpus")
    alike = [each for each in ce.sightings if not is_mixed or bool(each.asked.gpus) == bool(size.gpus)]
    return _on_the_best_of(bare, alike) if alike else bare


def _sightings(tx: Transaction, ce: Resource, state: PilotState, is_latest: bool) -> list[Sighting]:
    found = []
    for row in tx.rows(_NEWEST, in_state=state.value, at=ce.site, name=ce.shape.name):
        is_fresh = row.is_current and tx.now - (row.ended_at or tx.now) < _MEMORY_SECONDS
        # One that failed validation lacks what the scripts would have advertised.
        if is_fresh and row.node and f'"{FAULT_ATTRIBUTE}":' not in row.node:
            pilot = resource(ce.site, row.shape, row.node)
            # A site that has mended its isolation or its grants starts its agent again, and must not wait.
            same_agent = pilot.shape.agent_started_at == ce.shape.agent_started_at
            if same_agent or not pilot.isolation_fault:
                same_life = pilot.shape.seconds == ce.shape.seconds_of(pilot.shape.asked)
                found.append(Sighting(row.node, pilot.shape.asked, is_latest, same_life, same_agent))
    return found


@lru_cache(maxsize=2000)
def _forecast(bare: Resource, seen: tuple[Sighting, ...]) -> Resource:
    likely = _on_the_best_of(bare, seen)
    if not bare.sizing:
        return likely
    return replace(likely, total=replace(bare.total, seconds=likely.total.seconds), sightings=seen)


@lru_cache(maxsize=2000)
def _node(text: str) -> Node:
    return msgspec.json.decode(text, type=Node)


def _granted(shape: CeShape, seen: Sequence[Sighting], name: ResourceName) -> int:
    """The most that pilots which asked for as much have had. Batch systems may grant less than is asked."""
    asked: int = getattr(shape.asked, name)
    if asked or name == "gpus":
        alike = [each for each in seen if getattr(each.asked, name) == asked and each.same_agent]
        return min(asked, max((_node(each.node)["total"][name] for each in alike), default=asked))
    alike = [each for each in seen if not (shape.follows(name) and getattr(each.asked, name))]
    return max((_node(each.node)["total"][name] for each in alike), default=getattr(shape, name) or QUANTITY)


def _on_the_best_of(bare: Resource, seen: Sequence[Sighting]) -> Resource:
    shape, latest = bare.shape, [each for each in seen if each.is_latest] or seen
    nodes = [_node(text) for text in dict.fromkeys(each.node for each in latest)]
    # A pilot that had to ask for less time says nothing of this one's.
    as_long = [each for each in latest if shape.seconds_of(each.asked) == shape.seconds]
    lives = [_node(each.node)["attributes"].get(MAX_WALLTIME) for each in as_long] or [None]
    longest = max(life if isinstance(life, int | float) and life > 0 else math.inf for life in lives)
    if latest[0].same_life and longest < QUANTITY and longest_job_seconds(longest) < bare.total.seconds:
        # A script or the batch system has shortened it.
        shape = msgspec.structs.replace(shape, seconds=longest_job_seconds(longest))
    attributes: dict[str, Attribute] = {}
    for node in reversed(nodes):
        attributes |= {
            name: value for name, value in node["attributes"].items() if attributes.get(name) is not True
        }
    for name in _of_one_pilot(shape):
        attributes.pop(name, None)
    best: Node = {
        **nodes[0],
        "host": "",
        "attributes": attributes,
        "total": {
            "cores": _granted(shape, seen, "cores"),
            "memory_mb": _granted(shape, seen, "memory_mb"),
            "disk_mb": _granted(shape, seen, "disk_mb"),
            "gpus": _granted(shape, seen, "gpus"),
        },
    }
    # These differ a little on nodes that are alike.
    kept = {*_of_one_pilot(shape), "CPU", MAX_WALLTIME}
    common = {name: value for name, value in attributes.items() if name in kept}
    variants = [best]
    for node in nodes:
        own = {name: value for name, value in node["attributes"].items() if name not in kept}
        variants.append({**node, "host": "", "attributes": {**own, **common}, "total": best["total"]})
    encoded = [msgspec.json.encode(part, order="sorted").decode() for part in (shape, *variants)]
    return _any_of(*dict.fromkeys(resource(bare.site, encoded[0], text) for text in encoded[1:]))


@lru_cache(maxsize=2000)
def _any_of(first: Resource, *others: Resource) -> Resource:
    return replace(first, alternatives=others) if others else first


def _of_one_pilot(shape: CeShape) -> list[str]:
    """What says nothing of the next pilot, or what the CE's settings may have changed since."""
    return [
        "GLIDEIN_ToDie",
        "GLIDEIN_ToRetire",
        *shape.attributes,
        *(["GLIDEIN_MaxMemMBs"] if shape.memory_mb or shape.sizing else []),
    ]
