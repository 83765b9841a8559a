"""Which groups there are, and the folder `/GROUP/` that each has in the catalogue.

A name in no group's folder is free for anybody.
"""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from dirac_wms.core.errors import NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import catalogue, tokens, users
from dirac_wms.db.tables.share_tables import core_use, sign_on_groups
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.counts import replace_rows
from dirac_wms.services.jobdb.ledger import JobDb

# Revoked tokens count too, so that a folder outlasts the group's last member.
_GROUPS = sa.union(
    sa.select(tokens.c.owner_group).where(tokens.c.role != Role.AGENT.value),
    sa.select(users.c.owner_group),
    sa.select(core_use.c.owner_group),
    sa.select(sign_on_groups.c.name),
)
# `0` follows `/`.
_STRAYS = sa.select(sa.func.count(), sa.func.min(catalogue.c.name)).where(
    (catalogue.c.name == sa.bindparam("top"))
    | ((catalogue.c.name > sa.bindparam("low")) & (catalogue.c.name < sa.bindparam("high"))),
    catalogue.c.owner_group != sa.bindparam("group"),
)


def known_groups(tx: Transaction) -> set[str]:
    """Those that have or had a member, and those that sign-on can give."""
    return {row[0] for row in tx.rows(_GROUPS)} - {""}


def note_sign_on_groups(db: JobDb, settings: ServerSettings) -> None:
    named = {group for issuer in settings.issuers for group in issuer.local_groups}
    if new := named - {row.name for row in db.read(lambda tx: tx.rows(sa.select(sign_on_groups)))}:
        db.write(lambda tx: replace_rows(tx, sign_on_groups, [{"name": group} for group in sorted(new)]))


def foreign_names(tx: Transaction, group: str, names: Iterable[str]) -> dict[str, str]:
    """Those of the names and patterns that lie in another group's folder, each with that group."""
    tops = {name: top for name in names if (top := name.split("/", 2)[1]) != group}
    known = known_groups(tx) if tops else ()
    return {name: top for name, top in tops.items() if top in known}


def require_own_folder(tx: Transaction, group: str, names: Collection[str]) -> None:
    """Call it before any look at these names, so that no refusal tells what another group has."""
    for name in names:
        require_not_top(name, group)
    for name, other in foreign_names(tx, group, names).items():
        raise NotPermitted(
            f"{name} is in the folder of the group {other}, and you are in {group}: use a name in /{group}/"
        )


def require_not_top(name: str, group: str) -> None:
    if name == f"/{group}":
        raise NotPermitted(f"{name} is the folder of the group {group}, and can't be a file")


def taken_by_another(name: str, group: str) -> str:
    """It says no more of the other group's file or job than that it is in the way."""
    if name.startswith(f"/{group}/"):
        way = f"It took the name before /{group}/ was your group's: ask an operator, or use another"
    else:
        way = f"Names in /{group}/ are for your group alone"
    return f"{name} is taken by another group. {way}"


def require_not_foreign(tx: Transaction, caller: Caller, names: Iterable[str]) -> None:
    """For names that have no file that the caller can read: refuses those in another group's folder."""
    for name in () if caller.is_operator else foreign_names(tx, caller.group, names):
        raise NotPermitted(in_foreign_folder(name))


def in_foreign_folder(name: str) -> str:
    """The same whether or not there is such a file."""
    return f"{name} is in the folder of another group"


def strays_warning(tx: Transaction, group: str) -> str:
    """For a group that is about to be made, if others have stored files in what becomes its folder."""
    count, first = tx.row(_STRAYS, top=f"/{group}", low=f"/{group}/", high=f"/{group}0", group=group)
    if not count:
        return ""
    return (
        f"/{group}/ now belongs to the new group {group}, but other groups have {count:,} of its names, "
        f"such as {first}. They can still read and remove those files, but add none. "
        f"{group} can neither read them nor use their names: `dirac-wms data ls -l /{group}` lists them"
    )
