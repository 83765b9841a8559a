"""Runs jobs that read and write catalogue files on a World, with no real payload."""

import hashlib
import zlib
from pathlib import Path
from unittest import mock

from tests.support.services import ANA, OPERATOR


def listed(world, pattern="/"):
    names, after = [], ""
    while True:
        page = world.wms.catalogue.records(OPERATOR, pattern, after)
        names += [record["Name"] for record in page["items"]]
        if not (after := page["next"]):
            return names


def content(world, name):
    return b"".join(world.wms.catalogue.read(ANA, name))


def register_unread(world, name, data, element="disk-A"):
    """As on WebDAV, but on a folder element. Returns where the file lies."""
    store, path = world.wms.catalogue._stores[element], f"users/user/ana{name}"
    file = Path(store.place(path, write=False)["address"])
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    stated = {"size": len(data), "adler32": f"{zlib.adler32(data):08x}"}
    with mock.patch.multiple(store, registers_unread=True, stated=lambda _: stated):
        world.wms.catalogue.register(ANA, name, element, path, "")
    return file


def store(pilot, job, files):
    """Sends files, by their names in the job's folder, and returns what the report says of them."""
    wms, claim = pilot.world.wms, pilot.claim(job)
    new = [{"name": n, "size": len(d), "sha256": hashlib.sha256(d).hexdigest()} for n, d in files.items()]
    for data, places in zip(files.values(), wms.stage_out.places(claim, new), strict=True):
        ticket = wms.stage_out.redeem(claim, places[-1]["address"].rpartition("/")[2])
        pilot.world.upload(data, lambda upload: wms.stage_out.keep(ticket, upload))  # noqa: B023
    return [{"name": name, "element": "server"} for name in files]


class Worker:
    """Its jobs write their id to each name in OutputData, with `x` for a wildcard."""

    def __init__(self, world):
        self.world, self.pilot = world, world.pilot()
        self.read = {}  # by job, the names of its input

    def start(self):
        """The next job, or None."""
        self.world.settle()
        for job in self.pilot.take():
            self.read[job] = [item["name"] for item in self.pilot.inputs(job) if item["name"].startswith("/")]
            return job
        return None

    def finish(self, job, files=None):
        if files is None:
            entries = self.pilot.attempt(job).get("output_data", ())
            files = {entry.rpartition("/")[2].replace("*", "x"): str(job).encode() for entry in entries}
        self.pilot.end(job, stored=store(self.pilot, job, files) if files else [])

    def run(self, most=None, failing=()):
        ran = []
        while len(ran) != most and (job := self.start()):
            ran.append(job)
            if job in failing:
                self.pilot.end(job, "failed")
            else:
                self.finish(job)
        return ran
