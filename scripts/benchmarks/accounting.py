"""A month's report over a million archived attempts."""

import os
import random
import tempfile
import time
from collections.abc import Iterator
from statistics import median

from dirac_wms.client.accounting import report
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.provenance.database import ProvenanceDb
from dirac_wms.db.provenance.usage_tables import usage_facts
from dirac_wms.db.tables import counters
from dirac_wms.services.accounting.recording import FOLDED, LENGTHS
from scripts.benchmarks.harness import databases, seconds, serving, show

ATTEMPTS = int(os.environ.get("ATTEMPTS", 1_000_000))
BATCH, CAMPAIGN = 500, 2000
# Neither end is a whole hour, which is the slow case.
MONTH = {"since": "2026-01-01T00:17", "until": "2026-01-31T23:43"}
JANUARY, DAY = 1767225600, 86400


def facts(dice: random.Random, first: int) -> Iterator[tuple]:
    """A campaign's, as the archiver records them: of one of 50 owners, over 6 hours at 5 of 20 sites."""
    owner, sites = dice.randrange(50), dice.sample(range(20), 5)
    start = JANUARY + 3600 + 30 * DAY * first / ATTEMPTS
    for job in range(first, first + CAMPAIGN):
        wall, began, failed = dice.uniform(60, 7200), start + dice.uniform(0, DAY / 4), dice.random() < 0.05
        labels = (f"user{owner}", f"group{owner % 5}", f"site{dice.choice(sites)}", "Simulation", first + 1)
        ending = ("failed", f"Exited with code {dice.randrange(1, 4)}") if failed else ("succeeded", "")
        yield (
            *(job + 1, 1, job // BATCH + 1, next(n for n in LENGTHS if wall < n), began, began + wall),
            *(*labels, *ending, 0.9 * wall, wall, wall, wall * failed, wall, began - start),
            *(1, 1, 1, int(failed), 0, 0, 1500),
        )


def fill(tx: Transaction) -> None:
    dice = random.Random(1)
    for first in range(0, ATTEMPTS, CAMPAIGN):
        tx.insert_tuples(usage_facts, list(facts(dice, first)))


def measure(database_url: str, archive_url: str) -> None:
    archive, last = ProvenanceDb(archive_url), ATTEMPTS // BATCH
    archive.write(fill)
    with serving(database_url, f"provenance_url={archive_url}", "poll_seconds=0.2") as cluster:
        jobs, began = Database(database_url), time.perf_counter()
        jobs.write(lambda tx: tx.execute(counters.update().where(counters.c.name == "archived"), value=last))
        while archive.read(lambda tx: tx.scalar(FOLDED)) < last:
            time.sleep(0.2)
        show("  attempts added to the sums", f"{ATTEMPTS / (time.perf_counter() - began):,.0f} a second")
        session = cluster.client.session
        if (found := report(session, **MONTH)["Total"]["Attempts"]) != ATTEMPTS:
            raise SystemExit(f"the report has {found:,} of {ATTEMPTS:,} attempts")
        for by in ("owner", "parent", "outcome,cause", "day,site", "hour,group"):
            taken = median(seconds(lambda by=by: report(session, by.split(","), **MONTH)) for _ in range(3))
            show(f"  a month of {ATTEMPTS:,} attempts, by {by}", f"{taken:.2f} s", "2 s", taken < 2)
        jobs.close()
    archive.close()


def run() -> None:
    for name, new_database in databases():
        show(name, "")
        with tempfile.TemporaryDirectory(prefix="wms-benchmark-") as folder:
            measure(*(new_database() or f"sqlite:///{folder}/{file}.db" for file in ("jobs", "provenance")))
