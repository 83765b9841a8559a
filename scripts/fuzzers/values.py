"""Puts every odd value in every field of every operation and of `sync`, one at a time."""

import json
import reprlib
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import msgspec

from dirac_wms.api.operations import OPERATIONS
from dirac_wms.core.errors import BadInput
from dirac_wms.services.matchmaker.calls import Call
from scripts.fuzzers.examples import example, furnished, server_log
from scripts.fuzzers.odd_values import ODD, full_sync, odd_sync, places, with_value
from tests.api.conftest import Server
from tests.support.services import World

_LAST = ("killJob", "killJobs", "deleteJobs", "removeData")


def operations(database_url: str | None) -> Iterator[str]:
    """What went wrong."""
    with furnished(database_url) as cluster:
        server = Server(cluster)
        for operation in sorted(OPERATIONS.operations.values(), key=lambda one: one.name in _LAST):
            request = example(operation)
            if operation.name in ("revokeToken", "rotateToken", "suspendUser", "removeUser"):
                continue
            print(operation.name, server.post(server.operator, operation.name, **request)[0], flush=True)
            for place in places(request):
                for value in (
                    ODD if place[0] not in ("timeoutSeconds", "waitSeconds") else (0, -1, 1e-320, 1e308)
                ):
                    body = json.dumps(with_value(request, place, value))
                    try:
                        operation.from_json(body.encode())
                    except BadInput:
                        continue
                    status, _ = server.request("POST", f"/api/v1/{operation.name}", body, server.operator)
                    if status >= 500:
                        yield f"{operation.name} {place} = {reprlib.repr(value)}: {status}"
        if "Traceback" in (log := server_log(cluster)):
            yield log


def syncs(database_url: str | None) -> Iterator[str]:
    request = full_sync({"job": 1, "attempt": 1, "key": "k"})
    with tempfile.TemporaryDirectory() as top:
        world = World(database_url or f"sqlite:///{top}/jobs.db", Path(top), quarantine_failures=0)
        for place in places(request):
            print("sync", *place, flush=True)
            for value in ODD:
                try:
                    Call.decode(1, msgspec.json.encode(with_value(request, place, value)))
                except BadInput:
                    continue
                try:
                    odd_sync(
                        world,
                        place,
                        value,
                        "direct" if "node" in place[1:] or "batch" in str(place) else "pilot",
                    )
                except Exception:
                    yield f"sync {place} = {reprlib.repr(value)}\n{traceback.format_exc(-3)[-1500:]}"
