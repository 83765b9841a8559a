"""Refuses a MySQL or MariaDB server whose settings can't work, and names the setting."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import MB

log = logging.getLogger(__name__)


class _Need(NamedTuple):
    is_met: Callable[[str], bool]
    advice: str


_NEEDS = {
    "binlog_format": _Need(
        lambda value: value != "STATEMENT",
        "set it to ROW or MIXED, since statements can't be logged at the isolation level READ COMMITTED",
    ),
    "innodb_default_row_format": _Need(
        lambda value: value.lower() == "dynamic", "set it to DYNAMIC, since the indexes of names are too long"
    ),
    "innodb_page_size": _Need(
        lambda value: int(value) >= 16384, "it must be 16k or more, since the indexes of names are too long"
    ),
    "innodb_force_recovery": _Need(
        lambda value: int(value) < 4, "start it without that, so that it can write"
    ),
    # A row holds up to 1 MB, and escaping may double that.
    "max_allowed_packet": _Need(lambda value: int(value) >= 4 * MB, "set it to 4M or more"),
}
_FLUSH = "innodb_flush_log_at_trx_commit"
_SHOW = sa.text("SHOW VARIABLES WHERE Variable_name IN :names").bindparams(
    sa.bindparam("names", [*_NEEDS, "log_bin", _FLUSH], expanding=True)
)
# The error of a write, if binlog_format is changed under a running server.
STATEMENT_LOG_ERROR = 1665


def require_usable(connection: sa.Connection) -> None:
    found = {row[0]: row[1] for row in connection.execute(_SHOW)}
    if found.get("log_bin") != "ON":
        found.pop("binlog_format", None)
    for name, need in _NEEDS.items():
        if name in found and not need.is_met(found[name]):
            raise BadInput(complaint(name, found[name]))
    if found.get(_FLUSH) in ("0", "2"):
        log.warning(
            "the database server has %s=%s, so a power cut can lose jobs: set it to 1", _FLUSH, found[_FLUSH]
        )


def complaint(name: str, value: str) -> str:
    return f"the database server has {name}={value}: {_NEEDS[name].advice}"
