"""Points out a group, owner or site that nobody knows, but that is spelt much like a known one.

It is a warning and no refusal, since a weight or a ban may well come before the first token.
"""

from collections.abc import Callable, Iterable
from string import digits

import sqlalchemy as sa

from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.core.spelling import near_name
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import ces, queues, tokens, users
from dirac_wms.db.tables.share_tables import core_use
from dirac_wms.services.data.groups import known_groups, strays_warning
from dirac_wms.services.jobdb.ledger import JobDb

# Looking for the nearest name is slow, and a longer list of unknown ones wasn't typed.
_MOST_SEARCHES = 20
_ALIKE = 0.75  # one wrong letter in four
_OWNERS = sa.union(*(sa.select(c) for c in (tokens.c.owner, users.c.name, core_use.c.owner, queues.c.owner)))


def near_names(
    db: JobDb, caller: Caller, group: str = "", owners: Iterable[str] = (), sites: Iterable[str] = ()
) -> list[str]:
    """Ask before the change that makes a name known. Only an operator is told of other owners."""

    def look(tx: Transaction) -> list[str]:
        return [
            *_doubts("group", [group], lambda: known_groups(tx)),
            *_doubts("owner", owners if caller.is_operator else (), lambda: _column(tx, _OWNERS)),
            *_doubts("site", sites, lambda: _column(tx, sa.select(ces.c.site))),
        ]

    return db.read(look)


def membership_warnings(db: JobDb, caller: Caller, owner: str, group: str) -> list[str]:
    """For a token or a move, either of which may make a new group."""
    strays = db.read(lambda tx: "" if group in known_groups(tx) else strays_warning(tx, group))
    return [*near_names(db, caller, group, [owner]), *filter(None, [strays])]


def _column(tx: Transaction, query: sa.Executable) -> set[str]:
    return {row[0] for row in tx.rows(query)}


def _doubts(what: str, names: Iterable[str], load: Callable[[], set[str]]) -> list[str]:
    if not (given := sorted({name[:NAME_CHARACTERS] for name in names} - {""})):
        return []
    known, doubts = load(), []
    spellings = {each.lower(): each for each in sorted(known)}
    for name in [name for name in given if name not in known][:_MOST_SEARCHES]:
        near = spellings.get(name.lower()) or spellings.get(near_name(name.lower(), spellings, _ALIKE), "")
        # Numbered names, such as student7 and student8, are alike on purpose.
        if near and near.rstrip(digits) != name.rstrip(digits):
            doubts.append(f"the {what} {name!r} is not a known one; did you mean {near!r}?")
    return doubts
