"""Waits out what keeps a server from starting, if that passes by itself."""

import errno
import logging
import math
import socket
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable, WmsError

log = logging.getLogger(__name__)

T = TypeVar("T")

# Enough for the last process to let go of it. After that it is some other program's.
PORT_SECONDS = 10
_PAUSE_SECONDS = 0.5
_REMINDER_SECONDS = 60
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NO_PORT = (errno.EADDRINUSE, errno.EADDRNOTAVAIL, socket.EAI_AGAIN)
_SQLITE_OUTAGES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
# The account, its password, its host or its rights are wrong, or the database doesn't exist.
_MYSQL_REFUSALS = (1044, 1045, 1049, 1130, 1142, 1698)


def wait_out(attempt: Callable[[], T], is_wanted: Callable[[], bool]) -> T:
    """Repeats `attempt` through an outage. Whatever needs a person to mend it is raised."""
    complaint, since, remind_at = "", 0.0, 0.0
    while True:
        try:
            return attempt()
        except (WmsError, OSError) as error:
            now = time.monotonic()
            if str(error) != complaint:
                complaint, since, remind_at = str(error), now, now
            if not is_wanted() or now >= since + _patience_seconds(error):
                raise
            if now >= remind_at:
                log.warning("Waiting to start: %s", complaint)
                remind_at = now + _REMINDER_SECONDS
        time.sleep(_PAUSE_SECONDS)


def _patience_seconds(error: BaseException) -> float:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, sa.exc.DBAPIError):
            return math.inf if isinstance(error, Unavailable) and _is_outage(cause.orig) else 0
        if isinstance(cause, OSError):
            return math.inf if cause.errno in _NO_ROOM else PORT_SECONDS if cause.errno in _NO_PORT else 0
        cause = cause.__cause__ or cause.__context__
    return math.inf if isinstance(error, Unavailable) else 0


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, sqlite3.Error):
        return error.sqlite_errorcode & 0xFF in _SQLITE_OUTAGES
    return not (error and error.args and error.args[0] in _MYSQL_REFUSALS)
