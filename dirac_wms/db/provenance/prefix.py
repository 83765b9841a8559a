"""Lets the Provenance DB lie in the Job DB's own MySQL database, with `provenance_` before its tables' names.

Many tables have one name in both, so that one query reads either. So the names are changed in the SQL
itself, which also covers migrations and reflection. A table that is written always follows a keyword, and
a column that is read is qualified, so a statement that is beyond the pattern fails: it can't reach the Job
DB's table of that name.
"""

import re
from typing import Any

import sqlalchemy as sa

from dirac_wms.db.provenance.all_tables import metadata

PREFIX = "provenance_"
# In a URL's query, and among a connection's execution options.
OPTION = "table_prefix"

_TABLE = rf"\b(?:{'|'.join(metadata.tables)})\b"
_NAME = re.compile(_TABLE)
_PLACES = re.compile(
    # Passed over: a text, and a database's name, which may well be `jobs`.
    r"'(?:[^'\\]|\\.)*'|^SHOW FULL TABLES .*"
    rf"|(?P<lead>^DESCRIBE (?:`[^`]+`\.)?|\b(?:FROM|JOIN|INTO|UPDATE|TABLE|ON)\s+|(?={_TABLE}`?\.))"
    rf"(?P<tables>`?{_TABLE}(?:,\s+{_TABLE})*)?"
)


def add_prefix(statement: str) -> str:
    # A plain INSERT may carry megabytes of literal rows.
    is_plain = statement.startswith("INSERT") and " ON DUPLICATE " not in statement
    head, keyword, rows = statement.partition(" VALUES ") if is_plain else (statement, "", "")
    return _PLACES.sub(_renamed, head) + keyword + rows


def _renamed(place: re.Match[str]) -> str:
    return place["lead"] + _NAME.sub(rf"{PREFIX}\g<0>", place["tables"]) if place["tables"] else place[0]


def use_prefix(engine: sa.Engine) -> None:
    engine.update_execution_options(**{OPTION: PREFIX})

    @sa.event.listens_for(engine, "before_cursor_execute", retval=True)
    def rename(
        _connection: object, _cursor: object, statement: str, values: Any, *_: object
    ) -> tuple[str, Any]:
        return add_prefix(statement), values


def prefix_of(connection: sa.Connection) -> str:
    return str(connection.get_execution_options().get(OPTION, ""))


def table_names(connection: sa.Connection) -> set[str]:
    """As this connection's statements name them, without those of the other database in the same place."""
    names = sa.inspect(connection).get_table_names()
    prefixed = {name for name in names if name.startswith(PREFIX)}
    if prefix_of(connection):
        return {name.removeprefix(PREFIX) for name in prefixed} & metadata.tables.keys()
    return set(names) - prefixed
