"""What a CE's next pilot is likely to find, which its agent can't know."""

import math
from dataclasses import replace
from functools import lru_cache

import msgspec
import sqlalchemy as sa

from dirac_wms.core.limits import QUANTITY
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.db.tables.startup_tables import pilot_sets
from dirac_wms.services.matching.resources import CeShape, PilotState, Resource, resource
from dirac_wms.wire.messages import Attribute, Node
from dirac_wms.wire.startup import FAULT_ATTRIBUTE, MAX_WALLTIME

# Workers change, so after this long with no pilot another is worth sending.
_MEMORY_SECONDS = 6 * 3600
_NODES = 20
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


def expected(tx: Transaction, site: str, shape_json: str) -> Resource:
    """A CE's next pilot, on the best of the nodes that its running or latest pilots have described.

    Otherwise a job that no worker fits would call for one idle pilot after another, and a job that needs
    what only a script can advertise would call for none.
    """
    bare = resource(site, shape_json)
    if bare.shape.mode != "pilot":
        return bare
    for state in (PilotState.RUNNING, PilotState.ENDED):
        rows = tx.rows(_NEWEST, in_state=state.value, at=site, name=bare.shape.name)
        fresh = (
            row for row in rows if row.is_current and tx.now - (row.ended_at or tx.now) < _MEMORY_SECONDS
        )
        # One that failed validation lacks what the scripts would have advertised.
        sound = [row for row in fresh if row.node and f'"{FAULT_ATTRIBUTE}":' not in row.node]
        # A site that has mended its isolation starts its agent again, and must not have to wait.
        sound = [row for row in sound if not _fault_is_outdated(resource(site, row.shape, row.node), bare)]
        if sound:
            same_life = resource(site, sound[0].shape).shape.seconds == bare.shape.seconds
            return _on_the_best_of(bare, tuple(dict.fromkeys(row.node for row in sound)), same_life)
    return bare


def _fault_is_outdated(pilot: Resource, ce: Resource) -> bool:
    return bool(pilot.isolation_fault) and pilot.shape.agent_started_at != ce.shape.agent_started_at


@lru_cache(maxsize=2000)
def _on_the_best_of(bare: Resource, texts: tuple[str, ...], same_life: bool) -> Resource:
    shape = bare.shape
    nodes = [msgspec.json.decode(text, type=Node) for text in texts]
    lives = [node["attributes"].get(MAX_WALLTIME) for node in nodes]
    longest = max(life if isinstance(life, int | float) and life > 0 else math.inf for life in lives)
    if same_life and longest < bare.total.seconds:
        # A script has shortened it, and a pilot needs a little of it to start and to leave.
        shape = msgspec.structs.replace(shape, seconds=min(longest - min(30, longest / 10), QUANTITY))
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
            "cores": shape.cores,
            "memory_mb": shape.memory_mb or max(node["total"]["memory_mb"] for node in nodes),
            "disk_mb": shape.disk_mb or max(node["total"]["disk_mb"] for node in nodes),
            "gpus": shape.gpus,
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
        *(["GLIDEIN_MaxMemMBs"] if shape.memory_mb else []),
    ]
