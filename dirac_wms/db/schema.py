"""What the Job DB's tables are declared with."""

from typing import Any

import sqlalchemy as sa

from dirac_wms.db.types import ID, NAME, REAL, TABLE_OPTIONS, WORD

metadata = sa.MetaData()


def table(name: str, *parts: sa.schema.SchemaItem, **options: Any) -> sa.Table:
    return sa.Table(name, metadata, *parts, **TABLE_OPTIONS, **options)


def key(name: str, kind: sa.types.TypeEngine[Any], serial: bool = False) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=serial)


def column(name: str, kind: sa.types.TypeEngine[Any]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def optional(name: str, kind: sa.types.TypeEngine[Any]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=True)


def labels_and_figures() -> list[sa.Column[Any]]:
    return [
        *(column(name, NAME) for name in ("owner", "owner_group", "site", "job_type")),
        column("parent_id", ID),
        column("outcome", WORD),
        column("cause", NAME),
        *(column(f"{name}_seconds", REAL) for name in ("cpu", "core", "measured", "wasted", "busy", "wait")),
        *(column(name, ID) for name in ("jobs", "attempts", "starts", "failures", "losses", "running")),
        column("memory_mb", REAL),
    ]
