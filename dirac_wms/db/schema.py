"""What the Job DB's tables are declared with."""

from typing import Any

import sqlalchemy as sa

from dirac_wms.db.types import TABLE_OPTIONS

metadata = sa.MetaData()


def table(name: str, *parts: sa.schema.SchemaItem, **options: Any) -> sa.Table:
    return sa.Table(name, metadata, *parts, **TABLE_OPTIONS, **options)


def key(name: str, kind: sa.types.TypeEngine[Any], serial: bool = False) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=serial)


def column(name: str, kind: sa.types.TypeEngine[Any]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def optional(name: str, kind: sa.types.TypeEngine[Any]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=True)
