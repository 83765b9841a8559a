"""Which names in the catalogue a user may write."""

from collections.abc import Collection

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import NotPermitted
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue
from dirac_wms.services.data import groups

_OWN = sa.select(catalogue.c.name, catalogue.c.owner_group).where(catalogue.c.owner == sa.bindparam("owner"))
_OWN_NAMED = _OWN.where(catalogue.c.name.in_(KEYS))
_OWN_WITHIN = _OWN.where(catalogue.c.name.between(sa.bindparam("low"), sa.bindparam("high"))).limit(1)


def require_writable(
    tx: Transaction, owner: str, group: str, names: Collection[str], outlines: Collection[str] = ()
) -> dict[str, str]:
    """Refuses names and patterns in another user's home or another group's folder.

    A file in another's home that was handed over to `owner` is the exception. Returns those names, each with
    the group that reads it. Outlines are wider than what they stand for, so homes don't count against them.
    """
    homes = {name: holder for name in (*names, *outlines) if (holder := _other_holder(name, owner))}
    inherited = _inherited(tx, owner, homes)
    for name in names:
        if name.split("/")[2:] == ["user"]:
            raise NotPermitted(f"{name} is the folder of users' homes, and can't be a file")
        if name in homes and name not in inherited:
            raise NotPermitted(f"{name} is in the folder of another user, {homes[name]}")
    groups.require_own_folder(tx, group, [name for name in (*names, *outlines) if name not in inherited])
    return inherited


def _other_holder(name: str, owner: str) -> str:
    """Whose home it is in, unless that is `owner`'s: `/GROUP/user/ana`, or `/VO/user/a/ana`."""
    parts = name.split("/")
    if len(parts) <= 3 or parts[2] != "user" or parts[3] == owner:
        return ""
    holder = parts[4] if len(parts) > 5 and parts[3] == parts[4][:1] else parts[3]
    return "" if holder == owner else holder


def _inherited(tx: Transaction, owner: str, names: Collection[str]) -> dict[str, str]:
    """A pattern counts if a file of the owner's begins as it does. Its files are checked when they come."""
    starts = {name: logical_names.fixed_start(name) for name in names if logical_names.is_pattern(name)}
    found: dict[str, str] = dict(tx.rows_in(_OWN_NAMED, [n for n in names if n not in starts], owner=owner))
    first = {
        start: tx.row(_OWN_WITHIN, owner=owner, low=start, high=f"{start}\U0010ffff")
        for start in set(starts.values())
        if _other_holder(logical_names.folder(start), owner)
    }
    return found | {name: row.owner_group for name, start in starts.items() if (row := first.get(start))}
