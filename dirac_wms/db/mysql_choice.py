"""Chooses between PyMySQL and its quicker variant, which leans on private parts that a release may change."""

import logging
from typing import Any

import pymysql

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 10
# Every kind of value and of length, in enough rows that the packets' numbers wrap round.
_TRIAL = (
    "WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 299)"
    " SELECT i, -i / 8, i * 1e-1, NULLIF(i MOD 3, 0), REPEAT('x', IF(i = 7, 70000, i)), %s, %s, %s, %s FROM n"
)
_VALUES = (-(2**62), "ren\N{LATIN SMALL LETTER E WITH ACUTE} '\\", b"text", None)

_chosen: Any = None


def connect(options: dict[str, Any]) -> Any:
    """The first connection of a process shows whether the two give the same answers."""
    global _chosen
    _chosen = _chosen or _choose({**options, "read_timeout": _TRIAL_SECONDS})
    return _chosen(**options)


def _choose(options: dict[str, Any]) -> Any:
    """An outage is raised by the plain connection, before or after the trial, and leaves the choice open."""
    with pymysql.Connection(**options) as plain:
        expected, reason = _answers(plain), "its answers differ"
        try:
            from dirac_wms.db.mysql_driver import Connection

            with Connection(**options) as quick:
                if _answers(quick) == expected:
                    return Connection
        except Exception as error:
            reason = repr(error)
        _answers(plain)
    log.warning("Results are read more slowly, since this PyMySQL doesn't fit the quick way: %s", reason)
    return pymysql.Connection


def _answers(connection: Any) -> list[Any]:
    answers = []
    with connection.cursor() as cursor:
        for statement, values in ((_TRIAL, _VALUES), ("DO 1", None), ("SELECT 1 FROM DUAL WHERE 0", None)):
            count = cursor.execute(statement, values)
            answers.append((count, cursor.description, cursor.fetchall(), connection.server_status))
    return answers
