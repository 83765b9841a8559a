"""Column types that mean the same on SQLite and MySQL. Migrations use them, so they never change."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

TABLE_OPTIONS: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}


class _Utf8Bytes(sa.TypeDecorator[str]):
    """Every collation that MySQL and MariaDB share ignores trailing blanks, so names are stored as bytes."""

    impl = mysql.VARBINARY(1020)
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else value.encode()

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else value.decode()


# Only INTEGER makes a primary key SQLite's row id, and it has 64 bits there.
ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
INT = sa.Integer()
FLAG = sa.Boolean()
# Seconds since 1970, and measurements. MySQL's FLOAT would round a time to hours.
REAL: sa.Double[float] = sa.Double(asdecimal=False)
WORD = sa.String(16)
HASH = sa.String(64)
NAME = sa.String(255).with_variant(_Utf8Bytes(), "mysql")
TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql")
BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")
