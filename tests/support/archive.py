"""What the tests of the Job Monitor share."""

import sqlalchemy as sa

from dirac_wms.db import tables
from tests.support.services import ANA, select

DAY = 24 * 3600


def delete(world, *ids, caller=ANA, group="", **options):
    return world.wms.job_monitor.delete(select(*ids, caller=caller, group=group), **options)


def fetch(world, *ids, caller=ANA, subjobs=False):
    """As `dirac-wms output` does."""
    items = world.wms.outputs.records(select(*ids, caller=caller), subjobs).items
    marks = [{**item, "Kinds": [file["kind"] for file in item["Files"]]} for item in items]
    world.wms.job_monitor.fetches.note(caller, marks)


def live_ids(world):
    return [job.id for job in world.rows(tables.jobs)]


def archived_rows(world, table):
    return world.archive.read(lambda tx: tx.rows(sa.select(table).order_by(*table.primary_key)))


def jump(world, seconds):
    """Time passes at once, which the server takes for an outage."""
    world.now += seconds
    world.settle()


def stored_files(world):
    return sorted(path.read_bytes() for path in (world.folder / "sandboxes").glob("??/*"))


class Crash(Exception):
    pass


class Commits:
    """Calls `hook` after every commit in either database, and restarts the server to take effect."""

    def __init__(self, world, hook):
        self.hook, self._inside = hook, False
        world.archive.read(lambda tx: None)
        for database in (world.database, world.archive):
            database.write = self._watched(database.write)
        world.restart()

    def _watched(self, write):
        def watched(work):
            result = write(work)
            if self.hook and not self._inside:
                self._inside = True
                try:
                    self.hook()
                finally:
                    self._inside = False
            return result

        return watched
