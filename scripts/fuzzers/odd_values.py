"""Requests that are right but for one odd value, and so get past the decoders to the database."""

import copy
import functools
import operator

import msgspec

from dirac_wms.services.control.commands import Kill
from dirac_wms.services.matchmaker.calls import Call
from tests.support.fuzzing import may_refuse
from tests.support.services import OPERATOR, TRUE, inline

# `...` leaves the field out.
ODD = [
    *[0, -1, 1, 2, 2**31 - 1, 2**31, 2**63 - 1, 2**63, -(2**63) - 1, 10**30, 10**400],
    *[0.5, -0.5, 1e-320, 1e18, 1e308, -1e308, True, None, ...],
    *["", " ", "\0", "a\nb", "%_\\'\"", "\U0001f600" * 255, "x" * 256, "x" * 70_000, "..", "/", "/a/../b"],
    *["0" * 64, "=", "1", "1-9999999999999999999999", "\N{SUPERSCRIPT TWO}", "9" * 5000, "a[", "(" * 500],
    *["submitted", "started", "exited", "ended", "log", "succeeded", "lost", "unfit", "evicted", "returned"],
    *["refused", "stopped", [], [""], ["x" * 70_000], {}, {"": ""}, {"\0": "\0"}, {"x" * 70_000: "1"}],
]


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in [(*path, key), *places(item, (*path, key))]]


def with_value(request, place, value):
    request = copy.deepcopy(request)
    holder = functools.reduce(operator.getitem, place[:-1], request)
    if value is ...:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return request


def full_sync(job):
    """A call with every field that the protocol has."""
    about = {"job": job["job"], "attempt": job["attempt"]}
    size = {"cores": 1, "memory_mb": 100, "disk_mb": 100, "gpus": 0}
    node = {"host": "n", "total": size, "attributes": {"A": 1.5, "B": ["x"]}}
    node |= {"expressions": {"C": "A > 1"}, "withdrawn": ["D"]}
    usage = {**about, "memory_mb": 1.0, "cpu_seconds": 1.0, "wall_seconds": 1.0}
    started = {**about, "key": job["key"], "event": "started", "batch_id": "7", "node": copy.deepcopy(node)}
    ended = {
        **usage,
        "key": job["key"],
        "event": "ended",
        "outcome": "failed",
        "exit_code": 1,
        "message": "m",
    }
    ended |= {"limit": "memory", "pause_seconds": 1, "files": {"stdout": inline(b"hi")}}
    ended |= {"stored": [], "faults": [{"source": "/a", "element": "e"}]}
    telling = {
        "serial": 1,
        "status": "s",
        "parameters": {"k": "v"},
        "chunks": [{"window": 1, "offset": 0, "data": "aGk="}],
    }
    word = {**about, "suspended": False, "windows": [1], "telling": telling, "credentials": ""}
    word["check_ins"] = [{"ticket": 1, "barrier": "b", "message": "m"}]
    held = [list(about.values())]
    request = {"protocol": 1, "sequence": 100, "holding": held, "reports": [started, ended], "node": node}
    request |= {"free": dict(size), "batch_slots": 1, "seconds_left": 1000, "unstarted": 0, "stopping": []}
    return request | {"wait_seconds": 0, "usage": [usage], "live": {"words": [word], "patient": False}}


def odd_sync(world, place, value, mode="pilot"):
    """A new pilot takes a job and makes a full call with this value. Only a clear refusal may come of it."""
    job_id, pilot = world.submit(TRUE), world.pilot(mode=mode)
    try:
        (job,) = pilot.sync(batch_slots=1)["jobs"]
        request = full_sync(job)
        if place[0] in ("live", "usage"):
            del request["reports"][1]
        with may_refuse():
            call = Call.decode(pilot.id, msgspec.json.encode(with_value(request, place, value)))
            (reply,) = world.wms.match_maker.sync([call])
            if isinstance(reply, Exception):
                raise reply
            msgspec.json.encode(reply)
        msgspec.json.encode([world.status(job_id), world.wms.pilots.records(OPERATOR, "", None, (), 5)])
    finally:
        world.command(Kill, job_id)
    pilot.sync(free=False, sequence=2**63 - 1, leaving="done")
