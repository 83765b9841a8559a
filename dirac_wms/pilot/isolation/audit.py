"""Tells the site whose payloads run under its pilot's name."""

from __future__ import annotations

import errno
import json
import os
import time

from dirac_wms.pilot.host import node
from dirac_wms.wire.messages import Assignment


class AuditLog:
    """A line of JSON for each event. Its methods raise OSError."""

    def __init__(self, path: str) -> None:
        self._host = node.name()
        self.path = path.replace("{host}", self._host)

    def check(self) -> None:
        os.close(self._open())

    def write(self, event: str, job: Assignment, **facts: object) -> None:
        record = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "event": event,
            "owner": job.get("owner", ""),
            "group": job.get("group", ""),
            "job": job["job"],
            "attempt": job["attempt"],
            "host": self._host,
            **facts,
        }
        line = json.dumps(record).encode() + b"\n"
        # One write keeps pilots' lines apart, and opening it each time lets the site rotate it.
        with open(self._open(), "wb", buffering=0) as file:
            if file.write(line) != len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _open(self) -> int:
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)
