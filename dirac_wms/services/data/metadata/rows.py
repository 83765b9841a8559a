"""Reads and writes the table of metadata."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.metadata import Metadata, Value, require_few_keys
from dirac_wms.db.database import KEYS, Transaction, chunks
from dirac_wms.db.tables.data_tables import file_metadata

KINDS: dict[type, str] = {bool: "boolean", int: "integer", float: "real", str: "text"}
_THESE = file_metadata.c.file_id.in_(KEYS)
_VALUES = (
    sa.select(*file_metadata.c["file_id", "spelling", "kind", "whole", "number", "text"])
    .where(_THESE)
    .order_by(*file_metadata.primary_key)
)
_COUNTS = sa.select(file_metadata.c.file_id, sa.func.count()).where(_THESE).group_by(file_metadata.c.file_id)
_DROP_KEYS = file_metadata.delete().where(
    _THESE, file_metadata.c.name.in_(sa.bindparam("names", expanding=True))
)


def folded(text: str) -> str:
    """ClassAds ignore the case of ASCII letters only."""
    return text.encode().lower().decode()


def metadata_of(tx: Transaction, file_ids: Sequence[int]) -> dict[int, Metadata]:
    """It gives an empty one for any other id."""
    found = defaultdict[int, Metadata](dict)
    for file_id, key, kind, whole, number, text in tx.rows_in(_VALUES, file_ids):
        found[file_id][key] = {"boolean": bool(whole), "integer": whole, "real": number, "text": text}[kind]
    return found


def add_metadata(tx: Transaction, file_ids: Sequence[int], metadata: Mapping[str, Value]) -> None:
    """For files that have none of these keys."""
    columns = [columns_of(key, value) for key, value in metadata.items()]
    for some in chunks(file_ids) if columns else ():
        tx.insert(file_metadata, [{"file_id": file_id, **each} for file_id in some for each in columns])


def change_metadata(
    tx: Transaction, files: Mapping[int, str], metadata: Mapping[str, Value], unset: Sequence[str] = ()
) -> None:
    """`files` has their names by id, and they must be locked. Raises TooLarge after changing them."""
    file_ids = list(files)
    if names := [key.lower() for key in (*metadata, *unset)]:
        tx.change_in(_DROP_KEYS, file_ids, names=names)
    add_metadata(tx, file_ids, metadata)
    for file_id, count in tx.rows_in(_COUNTS, file_ids) if metadata else ():
        require_few_keys(count, files[file_id])


def drop_metadata(tx: Transaction, file_ids: Sequence[int]) -> None:
    tx.change_in(file_metadata.delete().where(_THESE), file_ids)


def columns_of(key: str, value: Value) -> dict[str, Any]:
    row = {"name": key.lower(), "spelling": key, "kind": KINDS[type(value)]}
    if isinstance(value, str):
        return {**row, "text": value, "folded": folded(value)}
    return {**row, "number": float(value), "whole": None if isinstance(value, float) else int(value)}
