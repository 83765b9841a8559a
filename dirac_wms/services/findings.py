"""What a CE's pilots have found, which its agent can't know."""

import msgspec
import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.services.resources import CeShape, PilotState, resource

_RUNNING = (
    sa.select(pilots.c.shape, pilots.c.node)
    .where(pilots.c.state == PilotState.RUNNING.value, pilots.c.node != "")
    .where(pilots.c.site == sa.bindparam("at"), pilots.c.ce == sa.bindparam("name"))
    .order_by(pilots.c.id.desc())
    .limit(200)
)


def as_found(tx: Transaction, site: str, shape: CeShape) -> CeShape:
    """Memory and disk that the CE leaves open become the most that its running pilots have found.

    Otherwise a job that no worker fits would call for one idle pilot after another.
    """
    if shape.memory_mb and shape.disk_mb:
        return shape
    found = [resource(site, *row).total for row in tx.rows(_RUNNING, at=site, name=shape.name)]
    return msgspec.structs.replace(
        shape,
        memory_mb=shape.memory_mb or int(max([0, *(room.memory_mb for room in found)])),
        disk_mb=shape.disk_mb or int(max([0, *(room.disk_mb for room in found)])),
    )
