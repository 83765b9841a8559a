"""Runs stages on a World whose output depends on all that they read, so that results can be compared."""

from dirac_wms.core.errors import StaleAttempt
from dirac_wms.db import tables
from tests.support.catalogue import content, store
from tests.support.services import ANA, OPERATOR, TRUE

MERGE = 'Merge = true; MergeOutputData = "o";'
_DUTIES = {"splitter", "optimizer", "dependency checker", "redo", "mender", "file intake", "unarchiver"}


def stage(reads, path, each=0, more="", writes="o"):
    split = f"FilesPerJob = {each};" if each else ""
    return TRUE + f'InputData = "{reads}"; {split} OutputData = "{writes}"; OutputPath = "{path}"; {more}'


def redo(world, *names, caller=ANA, dry_run=False, withdraw=False):
    return world.wms.redo.files(caller, names, dry_run, withdraw)


def subjobs(world, parent):
    return [job.id for job in world.rows(tables.jobs) if job.parent_id == parent]


def outdated(world):
    return [each["Name"] for each in world.wms.catalogue.records(ANA, "/")["items"] if "OutdatedBy" in each]


def cause(world, job):
    return f"{world.state(job)}: {world.status(job)['MinorStatus']}"


class Farm:
    """Each job joins its catalogue input. For the glob `*.part`, it writes a file for each word of that."""

    def __init__(self, world, cores=1):
        self.world, self.pilot = world, world.pilot(cores)
        self.text = {}  # by job, what its last attempt read

    def settle(self):
        """Only the duties that move jobs on, since a pass of them all takes ten times as long."""
        news, duties = self.world.news, [duty for duty in self.world.wms.duties if duty.name in _DUTIES]
        while True:
            news.clear()
            if not any([duty.run_once() for duty in duties]) and not news:  # noqa: C419
                return

    def end(self, job, outcome="succeeded", **fields):
        self.pilot.end(job, outcome, send=False, **fields)
        self.pilot.sync(free=False)
        self.settle()

    def start(self):
        """The next job, which has fetched its input, or None."""
        while True:
            self.settle()
            if not (jobs := self.pilot.take()):
                return None
            if self.fetch(jobs[0]):
                return jobs[0]

    def fetch(self, job):
        try:
            items = [item for item in self.pilot.inputs(job) if item["name"].startswith("/")]
        except StaleAttempt:
            self.end(job, "lost")
            return False
        if not all(item["places"] for item in items):
            self.end(job, "lost")
            return False
        read = self.world.wms.catalogue.read
        self.text[job] = b"".join(b"".join(read(OPERATOR, item["name"])) for item in items)
        return True

    def files(self, job):
        text, files = self.text[job], {}
        for entry in self.pilot.attempt(job).get("output_data", ()):
            words = text.decode().split() if "*" in entry else ()
            files |= {f"{w}.part": f"{w} ".encode() for w in words} if "*" in entry else {entry: text}
        return files

    def store(self, job):
        files = self.files(job)
        return store(self.pilot, job, files) if files else []

    def finish(self, job):
        self.end(job, stored=self.store(job))

    def run(self, most=None, failing=()):
        ran = []
        while len(ran) != most and (job := self.start()):
            ran.append(job)
            self.end(job, "failed") if job in failing else self.finish(job)
        return ran

    def result(self, name):
        return content(self.world, name).decode()
